"""An argument of a `_target_` needs no plus."""

import pytest

from stability_gap import train
from stability_gap.config.composer import Composer, compose


@pytest.mark.parametrize(
    "overrides",
    [
        "method=replay +method.summed=true +method.replacement=true",
        "+model.zero_biases=true +model.init_sd=[1,2,3] +model.standardise=[0.1,0.3]",
        "optimizer=muon +optimizer.adamw_weights=[0,-1]",
        "+optimizer.weight_decay=1e-4",
        "branch.task=2 +branch.optimizer.momentum=0",
        "+hooks.a._target_=targets.Shrink +hooks.a.factor=0.9",
        "data._target_=targets.blobs +data.size=5",
    ],
)
def test_a_key_without_a_plus_gives_the_same_config(overrides):
    assert compose(overrides.replace("+", "").split()) == compose(overrides.split())


def test_such_a_key_can_be_swept_and_printed(call):
    entries = Composer(["method=replay", "method.summed=true,false"], multirun=True).sweep()
    assert [compose(entry.overrides)["method"]["summed"] for entry in entries] == [True, False]
    assert [entry.config["method"]["summed"] for entry in entries] == [True, False]
    printed = call(train.main, "method=replay", "method.summed=true", "--cfg", "job").out
    assert "summed: true" in printed
