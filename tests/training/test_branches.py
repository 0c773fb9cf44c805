"""Branches and checkpoints."""

import shutil
import signal

import numpy as np
import pytest
import torch
from helpers import ROOT, SMALL, TINY, experiment, small, start_training, wait_until

import stability_gap
from stability_gap import InputError, train
from stability_gap.runs import store
from stability_gap.training import checkpoints, loop

BASE = ("optimizer=adam", "model.hidden=[80]", "scenario.angles=[0,50,100]")


def stored(root, *overrides):
    job = small(*BASE, f"output_dir={root}", *overrides)
    return job.run(job.prepare(), lambda step: None)


@pytest.fixture
def updates(monkeypatch):
    """The steps that are trained."""

    def counting(*arguments):
        for update in real(*arguments):
            steps.append(update.step)
            yield update

    steps, real = [], loop.train
    monkeypatch.setattr(loop, "train", counting)
    return steps


@pytest.mark.parametrize(
    "more",
    [
        (),
        ("method=replay", "eval.average=0.9", "probe=[update,path]"),
        ("model._target_=targets.stochastic", "+data.size=28", "eval.samples=30"),
    ],
)
def test_an_unchanged_branch_is_the_unbroken_run_and_reuses_the_trunk(tmp_path, updates, more):
    unbroken = stored(tmp_path, *more)
    other = stored(tmp_path, *more, "branch.task=3", "branch.optimizer.lr=0.1")
    updates.clear()
    same = stored(tmp_path, *more, "branch.task=3")
    assert updates == [9, 10, 11, 12]
    assert same.record["weights_sha256"] == unbroken.record["weights_sha256"]
    assert same.curves.accuracy.tobytes() == unbroken.curves.accuracy.tobytes()
    assert same.probes == unbroken.probes
    assert other.record["weights_sha256"] != unbroken.record["weights_sha256"]
    np.testing.assert_array_equal(other.curves.accuracy[:9], unbroken.curves.accuracy[:9])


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
    run.run()
    optimizer = run.updater.optimizer
    assert {key: optimizer.param_groups[0][key] for key in settings} == settings
    assert {int(state["step"]) for state in optimizer.state.values()} == {steps}


def test_branches_are_ordinary_runs(call, tmp_path):
    sweep = "-m", "branch.task=2", "branch.schedule.warmup=0,3", "seed=0,1"
    assert call(train.main, *SMALL, *BASE, *sweep, "hydra.launcher.n_jobs=1").status == 0
    table = stability_gap.load_summary(tmp_path)
    assert table[["branch.schedule.warmup", "n"]].values.tolist() == [[0, 2], [3, 2]]


def test_a_killed_run_resumes_to_the_unbroken_one(call, tmp_path):
    arguments = *TINY, "scenario.steps_per_task=150", "optimizer=adam", "threads=2"
    process = start_training(tmp_path, *arguments, "checkpoint_every=7")
    wait_until(lambda: list(tmp_path.rglob(store.CHECKPOINT)), process)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    assert "resumed from its checkpoint" in call(train.main, *arguments).out
    (folder,) = store.find_runs([tmp_path])
    unbroken = experiment(*arguments).run().curves
    np.testing.assert_array_equal(store.read_run(folder).curves.accuracy, unbroken.accuracy)


SAMPLE = ROOT / "tests" / "samples" / "checkpoint_1" / store.CHECKPOINT
SAMPLED = ("model.hidden=[3]", "method=replay", "eval.average=0.9", "probe=path")


def planted(tmp_path):
    folder = small(*BASE, *SAMPLED, f"output_dir={tmp_path}").folder
    folder.mkdir()
    return shutil.copy(SAMPLE, folder / store.CHECKPOINT)


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    planted(tmp_path)
    run, unbroken = stored(tmp_path, *SAMPLED), small(*BASE, *SAMPLED).prepare().run()
    assert run.record["resumed_at"] == 6
    np.testing.assert_allclose(run.curves.accuracy, unbroken.curves.accuracy, atol=1.01)


@pytest.mark.parametrize("damage", [lambda b: b[:-99], lambda b: b[:9000] + b"?" * 400 + b[9400:]])
def test_a_damaged_checkpoint_is_set_aside(tmp_path, capsys, damage):
    path = planted(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    assert stored(tmp_path, *SAMPLED).record["resumed_at"] is None
    assert "cannot resume" in capsys.readouterr().err
    assert path.with_name("checkpoint.pt.damaged").exists()


def test_checkpoints_hold_no_code_and_a_newer_one_is_kept(tmp_path):
    with pytest.raises(InputError, match="cannot hold"):
        checkpoints.save(tmp_path / "a.pt", {"method": np.random.default_rng()}, "")
    torch.save({"format_version": 2}, path := planted(tmp_path))
    with pytest.raises(InputError, match="Upgrade"):
        stored(tmp_path, *SAMPLED)
    assert path.exists()
