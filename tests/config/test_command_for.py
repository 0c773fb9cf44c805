"""The command that makes a stored run again."""

import shlex

import pytest
from helpers import ROOT, config

from stability_gap.config.identity import identity
from stability_gap.config.overrides import command_for
from stability_gap.runs import store


@pytest.mark.parametrize(
    "overrides",
    [
        (),
        ("optimizer=nag", "optimizer.momentum=0.3", "seed=4", "init_seed=1", "model=mlp3"),
        ("optimizer=adam", "optimizer.betas=[0,0.9]", "+optimizer.eps=1e-6", "eval.samples=all"),
        ("~optimizer.momentum", "scenario.angles=[0,12.5]", "scenario.control=true", "device=auto"),
        (r"""optimizer.name='a "b" \'c\', $(d) \${e} ü\\'""",),
        ("optimizer.name='1e3'",),
        ("probe=[path,loss]", "probe.loss.every=3", "method=gem", "scenario=split_task"),
        ("branch.task=2", "optimizer@branch.optimizer=adam", "data=npz", "data.path='a b.npz'"),
    ],
)
def test_the_command_composes_its_run_again(overrides):
    wanted = config(*overrides)
    words = shlex.split(command_for({"config": wanted, "training_threads": 1}))
    assert config(*words[3:]) == wanted


def test_the_command_of_a_run_from_an_earlier_release():
    (folder,) = store.find_runs([ROOT / "tests" / "samples" / "format_1"])
    run = store.read_run(folder)
    assert identity(config(*shlex.split(command_for(run.record))[3:])) == identity(run.config)
