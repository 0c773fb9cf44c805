import os
import shutil
import signal

import numpy as np
import pytest
import torch
from helpers import (
    SAMPLES,
    TINY,
    config,
    experiment,
    killed_at,
    small,
    small_run,
    start_training,
    trained,
    wait_until,
)

from stability_gap import InputError, RunWarning, train
from stability_gap.runs import store
from stability_gap.training import checkpoints
from stability_gap.training.run import Job

BASE = ("optimizer=adam", "model.hidden=[80]", "scenario.angles=[0,50,100]")


def stored(root, *overrides):
    job = small(*BASE, f"output_dir={root}", *overrides)
    return job.run(job.prepare(), lambda step: None)


def test_a_killed_run_resumes_to_the_unbroken_one(call, tmp_path):
    arguments = *TINY, "scenario.steps_per_task=150", "optimizer=adam", "threads=2"
    process = start_training(tmp_path, *arguments, "checkpoint_every=7")
    wait_until(lambda: list(tmp_path.rglob(store.CHECKPOINT)), process)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    assert "resumed from its checkpoint" in call(train.main, *arguments).out
    (folder,) = store.find_runs([tmp_path])
    unbroken = trained(experiment(*arguments)).curves
    np.testing.assert_array_equal(store.read_run(folder).curves.values, unbroken.values)


SAMPLE = SAMPLES / "checkpoint_1" / store.CHECKPOINT
SAMPLED = ("model.hidden=[3]", "method=replay", "eval.average=0.9", "probe=path")


def planted(tmp_path):
    folder = small(*BASE, *SAMPLED, f"output_dir={tmp_path}").folder
    folder.mkdir()
    return shutil.copy(SAMPLE, folder / store.CHECKPOINT)


@pytest.mark.parametrize("sample", ["checkpoint_2", "checkpoint_3", "checkpoint_4"])
def test_a_stored_checkpoint_resumes_with_its_gradients(tmp_path, monkeypatch, sample):
    """The samples lie at a switch, and have the digest of the hook's module in checkpoint_2."""
    given = (*TINY, "model.hidden=[3]", "eval.resample=false", "threads=1")
    given += ("hooks.a._target_=sampled_hook.Ascend", f"output_dir={tmp_path}")
    monkeypatch.syspath_prepend(SAMPLES / "checkpoint_2")
    job = Job(config(*given))
    job.folder.mkdir()
    shutil.copy(SAMPLES / sample / store.CHECKPOINT, job.folder)
    run, unbroken = job.run(job.prepare()), trained(job.prepare())
    assert run.record["resumed_at"] == 6
    np.testing.assert_allclose(run.curves.values, unbroken.curves.values, atol=1.01)


@pytest.mark.parametrize(
    ("step", "code_age", "resumed_at"), [(7, 100, 6), (7, -100, None), (5, 100, None)]
)
@pytest.mark.filterwarnings("ignore:cannot resume")
def test_format_1_does_not_resume_under_newer_code_or_where_a_hook_would_miss_gradients(
    tmp_path, step, code_age, resumed_at
):
    given = f"output_dir={tmp_path}", "checkpoint_every=2", "hooks.a._target_=targets.Ascend"
    killed_at(job := small(*BASE, *given), step)
    content = torch.load(path := job.folder / store.CHECKPOINT)
    del content["state"]["origin"], content["state"]["gradients"]
    torch.save(content | {"format_version": 1}, path)
    os.utime(path, (0, job.origin.code.edited_at + code_age))
    assert job.run(job.prepare()).record["resumed_at"] == resumed_at


def test_ewc_resumes_from_format_2_which_does_not_name_its_parameters(tmp_path):
    given = (*TINY, "model.hidden=[2]", "method=ewc", "method.samples=4", "threads=1")
    job = Job(config(*given, f"output_dir={tmp_path}"))
    job.folder.mkdir()
    shutil.copy(SAMPLES / "checkpoint_2_ewc" / store.CHECKPOINT, job.folder)
    assert job.run(job.prepare()).record["resumed_at"] == 8
    unbroken = trained(job.prepare()).model.state_dict()
    torch.testing.assert_close(job.result.model.state_dict(), unbroken, atol=1e-4, rtol=0)


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    planted(tmp_path)
    run, unbroken = stored(tmp_path, *SAMPLED), small_run(*BASE, *SAMPLED)
    assert run.record["resumed_at"] == 6
    np.testing.assert_allclose(run.curves.values, unbroken.curves.values, atol=1.01)


@pytest.mark.parametrize("damage", [lambda b: b[:-99], lambda b: b[:9000] + b"?" * 400 + b[9400:]])
def test_a_damaged_checkpoint_is_set_aside(tmp_path, damage):
    path = planted(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(RunWarning, match="cannot resume"):
        assert stored(tmp_path, *SAMPLED).record["resumed_at"] is None
    assert path.with_name("checkpoint.pt.damaged").exists()


def test_checkpoints_hold_no_code_and_a_newer_one_is_kept(tmp_path):
    with pytest.raises(InputError, match="cannot hold"):
        checkpoints.save(tmp_path / "a.pt", {"method": np.random.default_rng()}, "")
    torch.save({"format_version": checkpoints.FORMAT_VERSION + 1}, path := planted(tmp_path))
    with pytest.raises(InputError, match="Upgrade"):
        stored(tmp_path, *SAMPLED)
    assert path.exists()


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("out of memory"), OSError(5, "I/O")])
def test_an_error_elsewhere_leaves_a_good_checkpoint_in_place(tmp_path, monkeypatch, error):
    def fail(*given, **more):
        raise error

    path = planted(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(torch, "load", fail)
        stored(tmp_path, *SAMPLED)
    assert path.read_bytes() == SAMPLE.read_bytes()
    assert stored(tmp_path, *SAMPLED).record["resumed_at"] == 6


def test_a_checkpoint_from_a_gpu_resumes_on_the_cpu(tmp_path, monkeypatch):
    content = torch.load(path := planted(tmp_path))
    content["state"]["chance"]["cuda:1"] = torch.zeros(16, dtype=torch.uint8)
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
        torch.save(content, path)
    assert b"cuda:1" in path.read_bytes()
    assert stored(tmp_path, *SAMPLED).record["resumed_at"] == 6


def resumed(root, *overrides):
    """The run after two kills, one within a task, and the same run unbroken."""
    job = small(*BASE, f"output_dir={root}", "checkpoint_every=2", *overrides)
    killed_at(job, 5)
    killed_at(job, 7)
    return job.run(job.prepare()).record, small_run(*BASE, *overrides).record


@pytest.mark.parametrize(
    "overrides",
    [
        ["method._target_=targets.Reservoir"],
        ["method._target_=targets.Noisy"],
        ["method._target_=targets.Shuffling"],
        ["method._target_=targets.Decaying"],
        ["model._target_=targets.altered", "+model.how=counter"],
        ["model._target_=targets.altered", "+model.how=pruned"],
        ["optimizer=sgd", "optimizer._target_=targets.Halving"],
        [
            "model._target_=targets.stochastic",
            "+data.size=28",
            "+hooks.a._target_=targets.NoDropout",
        ],
        ["+hooks.a._target_=targets.Shrink", "+hooks.a.factor=0.9"],
        ["+hooks.a._target_=targets.Ascend"],
        ["model=cnn", "optimizer=muon", "branch.task=2", "optimizer@branch.optimizer=adam"],
    ],
)
def test_a_users_own_state_resumes_to_the_unbroken_run(tmp_path, overrides):
    broken, whole = resumed(tmp_path, *overrides)
    assert (broken["resumed_at"], broken["weights_sha256"]) == (6, whole["weights_sha256"])


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("method._target_=targets.Adaptive", "depend on more than"),
        ("+hooks.a._target_=targets.NewHead", "changed the model"),
        ("+hooks.a._target_=targets.Silence", "changed the model"),
        ("model._target_=targets.with_own_generator", "model.4.rng had changed"),
    ],
)
def test_what_a_checkpoint_cannot_bring_back_starts_anew(tmp_path, override, cause):
    with pytest.warns(RunWarning, match=cause):
        broken, whole = resumed(tmp_path, override)
    assert (broken["resumed_at"], broken["weights_sha256"]) == (None, whole["weights_sha256"])


def test_overwrite_resumes_only_from_its_own_commands_checkpoint(tmp_path):
    given = *BASE, f"output_dir={tmp_path}", "checkpoint_every=2"
    killed_at(small(*given), 11)
    job = small(*given, "overwrite=true")
    with pytest.warns(RunWarning, match="overwrite is true"):
        killed_at(job, 7)
    assert job.run(job.prepare()).record["resumed_at"] == 6
