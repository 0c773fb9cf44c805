"""SOAP's first step changes no weight, which docs/components.md tells its users."""

import pytest

from stability_gap import train
from stability_gap.runs import store

SETTINGS = (
    "optimizer=soap model.hidden=[8] scenario.angles=[0,50,100] scenario.steps_per_task=3"
    " eval.samples=50 probe=update threads=1"
)


@pytest.mark.parametrize(("switch", "expected"), [("keep", [1]), ("reset", [1, 4, 7])])
def test_each_new_soap_starts_with_an_empty_step(call, tmp_path, switch, expected):
    done = call(train.main, "-m", "hydra/launcher=basic", *SETTINGS.split(), f"switch={switch}")
    assert done.status == 0, done.err
    (folder,) = store.find_runs([tmp_path])
    lengths = store.read_run(folder).probes["update"]["all layers"]
    assert list(lengths) == list(range(1, 10))
    assert [step for step, length in lengths.items() if length == 0] == expected
