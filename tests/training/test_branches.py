import numpy as np
import pytest
from helpers import SMALL, small, small_run, trained

import stability_gap
from stability_gap import train
from stability_gap.training.state import TrainState

BASE = ("optimizer=adam", "model.hidden=[80]", "scenario.angles=[0,50,100]")


def stored(root, *overrides):
    job = small(*BASE, f"output_dir={root}", *overrides)
    return job.run(job.prepare(), lambda step: None)


@pytest.fixture
def updates(monkeypatch):
    """The steps that are trained."""

    def counting(state, measure):
        steps.append(state.step + 1)
        return real(state, measure)

    steps, real = [], TrainState.update
    monkeypatch.setattr(TrainState, "update", counting)
    return steps


@pytest.mark.parametrize(
    "more",
    [
        (),
        ("method=replay", "eval.average=0.9", "probe=[update,path]"),
        ("model._target_=targets.stochastic", "+data.size=28", "eval.samples=30"),
        ("hooks.a._target_=targets.Ascend",),
    ],
)
def test_an_unchanged_branch_is_the_unbroken_run_and_reuses_the_trunk(tmp_path, updates, more):
    unbroken = stored(tmp_path, *more)
    other = stored(tmp_path, *more, "branch.task=3", "branch.optimizer.lr=0.1")
    updates.clear()
    same = stored(tmp_path, *more, "branch.task=3")
    assert updates == [9, 10, 11, 12]
    assert same.record["weights_sha256"] == unbroken.record["weights_sha256"]
    assert same.curves.values.tobytes() == unbroken.curves.values.tobytes()
    assert same.probes == unbroken.probes
    assert other.record["weights_sha256"] != unbroken.record["weights_sha256"]
    np.testing.assert_array_equal(other.curves.values[:9], unbroken.curves.values[:9])


def test_a_branch_to_a_corrected_optimizer_shares_the_trunk(tmp_path, updates):
    for name in ("sgd", "muon"):
        stored(tmp_path, "branch.task=2", f"optimizer@branch.optimizer={name}")
    assert updates.count(1) == 1


def test_a_users_datasets_from_two_roots_share_no_trunk(tmp_path, updates):
    given = "branch.task=2", "data._target_=targets.blobs_in"
    for root, clip in (("first", 1), ("second", 2)):
        stored(tmp_path, *given, f"+data.root={root}", f"branch.clip={clip}")
    assert updates.count(1) == 2


def test_overwrite_trains_the_trunk_again(tmp_path, updates):
    stored(tmp_path, "branch.task=2")
    stored(tmp_path, "branch.task=2", "overwrite=true")
    assert updates.count(1) == 2


def test_runs_that_differ_before_the_branch_share_nothing(tmp_path, updates):
    for other in ("seed=0", "seed=1", "optimizer.lr=0.01", "eval.samples=9"):
        stored(tmp_path, "branch.task=2", other)
    assert updates.count(1) == 4


@pytest.mark.parametrize(
    ("changes", "settings", "steps"),
    [
        (["branch.optimizer.lr=0.5"], {"lr": 0.5, "eps": 1e-8}, 12),
        (["+branch.optimizer.amsgrad=true"], {"lr": 0.001, "amsgrad": True}, 12),
        (["branch.switch=reset"], {"lr": 0.001}, 4),
        (["optimizer@branch.optimizer=rmsprop"], {"alpha": 0.9}, 8),
    ],
)
def test_a_branch_keeps_the_state_that_it_can(changes, settings, steps):
    run = small(*BASE, "branch.task=2", *changes).prepare()
    trained(run)
    optimizer = run.updater.optimizer
    assert {key: optimizer.param_groups[0][key] for key in settings} == settings
    assert {int(state["step"]) for state in optimizer.state.values()} == {steps}


def test_a_branch_that_regroups_the_parameters_needs_a_reset():
    regrouped = *BASE, "optimizer=muon", "branch.task=2", "+branch.optimizer.adamw_weights=[]"
    with pytest.raises(stability_gap.InputError, match="groups the parameters otherwise"):
        small_run(*regrouped)
    assert small_run(*regrouped, "branch.switch=reset").curves.bounds[-1] == 12


def test_branches_are_ordinary_runs(call, tmp_path):
    sweep = "-m", "branch.task=2", "branch.schedule.warmup=0,3", "seed=0,1"
    assert call(train.main, *SMALL, *BASE, *sweep, "hydra.launcher.n_jobs=1").status == 0
    table = stability_gap.load_summary(tmp_path)
    assert table[["branch.schedule.warmup", "n"]].values.tolist() == [[0, 2], [3, 2]]
