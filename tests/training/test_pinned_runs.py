"""Short runs on MNIST give the numbers that release 0.2.0 gave.

samples/pinned_runs.json holds what `observe` returned under that release. The losses are
continuous, so they show a change of training that is too small to move an accuracy. The tolerances
allow for another CPU's rounding.

The entries of `optimizer=muon` and `method=gem` are later, since that release gave Muon the head
and GEM no ridge. They were pinned once optimizers/test_muon.py and methods/test_methods.py had
checked both against independent calculations.
"""

import json

import numpy as np
import pytest
from helpers import SAMPLES, config, options

from stability_gap.training.run import Job

PINNED = SAMPLES / "pinned_runs.json"
SHORT = (
    "scenario.steps_per_task=4 scenario.batch_size=32 eval.samples=200 threads=1"
    " eval.resample=true probe=loss probe.loss.every=2 probe.loss.samples=100"
)
TWO = "scenario.angles=[0,50]"
NARROW = f"{TWO} model.hidden=[96]"
CASES = [
    *(f"optimizer={name} {NARROW}" for name in options("optimizer") if name != "adamw_pretrained"),
    *(f"method={name} {NARROW}" for name in ("finetune", "replay", "lwf")),
    # On rotations, so short a run has no conflict to project.
    *(
        f"method={n} scenario=split_class scenario.tasks=3 model.hidden=[96]"
        for n in ("gem", "agem")
    ),
    f"method=ewc method.samples=20 {NARROW}",
    f"model=mlp {TWO}",
    f"model=mlp3 {TWO}",
    f"model=cnn {TWO}",
    f"model=resnet18 model.width=4 optimizer.lr=0.01 {TWO}",
    *(
        f"scenario={name} scenario.tasks=3 model.hidden=[96]"
        for name in ("rotated", "permuted", "split_class", "split_task")
    ),
    f"normalise=true clip=0.5 schedule.warmup=2 schedule.decay=cosine {NARROW}",
    f"optimizer=adam switch=reset_second eval.average=0.5 eval.split=validation {NARROW}",
    f"seed=3 init_seed=1 eval.every=3 eval.resample=false scenario.control=true {NARROW}",
    f"branch.task=2 optimizer@branch.optimizer=rmsprop scenario.growing=false {NARROW}",
]


def observe(run):
    losses = [value for series in run.probes["loss"].values() for value in series.values()]
    accuracy = run.curves.values[np.isfinite(run.curves.values)]
    return {
        "name": run.folder.name,
        "losses": np.round(losses, 6).tolist(),
        "accuracy": list(accuracy),
    }


@pytest.mark.parametrize("case", CASES)
def test_a_short_run_gives_the_released_numbers(tmp_path, case):
    job = Job(config(*SHORT.split(), *case.split()), tmp_path)
    found = observe(job.run(job.prepare()))
    pinned = json.loads(PINNED.read_text())[case]
    assert found["name"] == pinned["name"]
    # SOAP takes the eigenvectors of a matrix of low rank, and rounding decides most of those.
    slack = 10 if "optimizer=soap" in case else 1
    np.testing.assert_allclose(found["losses"], pinned["losses"], rtol=1e-3 * slack)
    np.testing.assert_allclose(found["accuracy"], pinned["accuracy"], atol=1.01 * slack)
