import os
import signal
from contextlib import suppress

import numpy as np
import psutil
import pytest
import torch
from helpers import TINY, experiment, mnist, start_training, trained, wait_until

from stability_gap import train
from stability_gap.config.composer import Composer
from stability_gap.config.schema import parse_settings
from stability_gap.runs import store
from stability_gap.runs.writer import RunWriter
from stability_gap.sweeps import launchers
from stability_gap.sweeps.worker import Outcome

IN_PROCESS = ("-m", *TINY, "hydra.launcher.n_jobs=1")
TROUBLED = ("-m", *TINY, "optimizer._target_=targets.Troubled")
TWO = "hydra.launcher.n_jobs=2"


def records(folder):
    return {path: path.read_bytes() for path in folder.rglob(store.RECORD)}


def test_failures_stop_nothing_and_are_all_listed(call, tmp_path):
    result = call(train.main, *TROUBLED, "hydra.launcher.n_jobs=1", "optimizer.lr=-1,0.7,0.1,-2")
    assert result.status == 1
    assert "1 of 4 runs finished" in result.out
    failures = [line for line in result.err.splitlines() if line.startswith("failed:")]
    assert [line.split()[-1] for line in failures] == ["-1.", "-2.", "luck"]
    (broken,) = tmp_path.glob("outputs/sgd_lr0.7*")
    with pytest.raises(store.UnreadableRun, match="it failed: RuntimeError: out of luck"):
        store.read_run(broken)


def test_finished_runs_are_skipped_and_changed_ones_are_not(call, tmp_path):
    assert "2 new" in call(train.main, *IN_PROCESS, "seed=range(2)", "optimizer.lr=1e-3,0.001").out
    before = records(tmp_path)
    assert (
        "1 new, 2 skipped" in call(train.main, *IN_PROCESS, "seed=0,1,2", "optimizer.lr=1e-3").out
    )
    assert (
        "1 new, 0 skipped" in call(train.main, *IN_PROCESS, "eval.every=2", "optimizer.lr=1e-3").out
    )
    assert before.items() < records(tmp_path).items()


def test_a_diverged_run_is_named(call):
    result = call(train.main, *IN_PROCESS, "optimizer.lr=1e9")
    assert result.status == 0
    assert "diverged: " in result.out


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer=adam optimizer.betas=0.9,0.99", "'optimizer.betas=[0.9,0.99]'"),
        ("scenario.angles=0,50", "in brackets"),
        ("optimizer=sgd,adam optimizer.momentum=0.5", "optimizer=adam has no setting"),
        ("optimizer=adam,sgd optimizer.momentum=0.5", "optimizer=adam has no setting"),
        ("optimizer=sgd,adm", "Did you mean 'adam'"),
        ("sead=0,1", "Did you mean 'seed'"),
        ("seed=range(0)", "empty"),
        ("seed=range(1000000000)", "at most 100,000 runs"),
        ("seed=shuffle(range(1000000000)) init_seed=range(0)", "at most 100,000 runs"),
        ("seed=range(1000) optimizer.lr=range(0,1,0.001)", "at most 100,000 runs"),
        ("seed=range(0,5,0)", "a step other than 0"),
        ("optimizer.lr=interval(0,1)", "does not support"),
        ("experiment=benchmrk", "Did you mean 'benchmark'"),
        ("seed=0,1 output_dir=file", "Cannot write to file"),
    ],
)
def test_a_wrong_command_is_refused_before_any_run(call, tmp_path, overrides, message):
    (tmp_path / "file").touch()
    result = call(train.main, "-m", *overrides.split())
    assert result.status == 2
    assert message in result.err
    assert len(result.err.splitlines()) == 1
    assert os.listdir(tmp_path) == ["file"]


def test_a_users_experiment_file_and_the_command_line_combine(call, tmp_path):
    (tmp_path / "mine" / "experiment").mkdir(parents=True)
    (tmp_path / "mine" / "experiment" / "two.yaml").write_text(
        "# @package _global_\n"
        "grid:\n"
        "  - optimizer=sgd optimizer.momentum=0,0.5 seed=range(9)\n"
        "  - optimizer=adam optimizer.betas=[0.5,0.9] seed=range(9)\n"
    )
    arguments = "--config-dir=mine", "experiment=two", "seed=7", "hydra/launcher=basic"
    assert call(train.main, *arguments, *TINY).status == 0
    assert sorted(path.parent.name[:-13] for path in records(tmp_path)) == [
        "adam_lr0.001_betas-0.5-0.9_seed7",
        "sgd_lr0.1_momentum0.5_seed7",
        "sgd_lr0.1_momentum0_seed7",
    ]


@pytest.mark.parametrize(
    ("overrides", "gigabytes", "expected"),
    [
        (["seed=range(9)"], 99, (8, 1)),
        (["seed=0,1"], 99, (8, 4)),
        (["seed=range(9)", "threads=4"], 99, (2, 4)),
        (["seed=range(9)"], 3.1, (2, 4)),
    ],
)
def test_cores_are_shared_out(call, monkeypatch, overrides, gigabytes, expected):
    def launch(self, work, entries):
        asked.append((self.workers, work.keywords["threads"]))
        return [Outcome()] * len(entries)

    asked = []
    monkeypatch.setattr(launchers, "cores", lambda: 8)
    monkeypatch.setattr(launchers, "free_memory", lambda: int(gigabytes * 1e9))
    monkeypatch.setattr(launchers.Launcher, "launch", launch)
    assert "its files did not arrive" in call(train.main, "-m", *overrides).err
    assert asked == [expected]


def test_a_killed_sweep_takes_its_workers_along_and_resumes(call, tmp_path):
    arguments = *TROUBLED, "optimizer.lr=0.1,0.5,0.2"
    process = start_training(tmp_path, *arguments, TWO)
    wait_until(lambda: len(records(tmp_path)) == 2 and list(tmp_path.glob("waiting-*")), process)
    before, workers = records(tmp_path), psutil.Process(process.pid).children()
    process.kill()
    process.communicate()  # Returns once no worker holds the pipes any more.
    assert len(workers) >= 2

    (tmp_path / "go").touch()
    assert "1 new, 2 skipped" in call(train.main, *arguments, "hydra.launcher.n_jobs=1").out
    assert before.items() < records(tmp_path).items()
    (folder,) = tmp_path.glob("outputs/sgd_lr0.2*")
    alone = trained(experiment(TROUBLED[-1], "optimizer.lr=0.2", "threads=1")).curves
    np.testing.assert_array_equal(store.read_run(folder).curves.values, alone.values)


def test_a_sweep_killed_while_its_workers_start_leaves_none(tmp_path):
    def workers():
        # The sweep has short-lived children too. process_iter copes with those that have ended.
        found = [each.info for each in psutil.process_iter(["ppid", "cmdline"], ad_value=[])]
        children = [" ".join(info["cmdline"]) for info in found if info["ppid"] == process.pid]
        return [command for command in children if "LokyProcess" in command]

    process = start_training(tmp_path, *TROUBLED, "optimizer.lr=0.5", "seed=0,1", TWO)
    wait_until(lambda: len(workers()) == 2, process)
    process.kill()
    try:
        process.communicate(timeout=120)  # Returns once no worker holds the pipes any more.
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def test_overwrite_trains_each_run_of_a_sweep_once_more(call, tmp_path):
    call(train.main, *IN_PROCESS, "seed=0,1")
    before = records(tmp_path)
    assert "3 new, 0 skipped" in call(train.main, *IN_PROCESS, "seed=0,1,2", "overwrite=true").out
    assert not before.items() & records(tmp_path).items()


def test_a_method_that_edits_labels_reaches_no_later_run(call, tmp_path):
    methods = "method._target_=targets.Relabelling,stability_gap.methods.Joint"
    assert call(train.main, *IN_PROCESS, methods).status == 0
    assert mnist().train.labels[:5].tolist() == [5, 0, 4, 1, 9]
    assert len({store.read_run(p.parent).record["weights_sha256"] for p in records(tmp_path)}) == 2


@pytest.mark.parametrize(
    ("device", "present", "reserved"),
    [("cpu", True, 0), ("auto", True, 1), ("auto", False, 0), ("cuda", False, 1)],
)
def test_a_cluster_reserves_a_gpu_for_a_run_that_takes_one(monkeypatch, device, present, reserved):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: present)
    composer = Composer(["hydra/launcher=submitit_slurm", f"device={device}"])
    launchers.Launcher(composer, [parse_settings(composer.single())])
    assert (composer.hydra_config.launcher.gpus_per_node or 0) == reserved


def test_ctrl_c_ends_a_sweep_quietly(tmp_path):
    process = start_training(tmp_path, *TROUBLED, "optimizer.lr=0.5", "seed=0,1,2", TWO)
    wait_until(lambda: len(list(tmp_path.glob("waiting-*"))) == 2, process)
    os.killpg(process.pid, signal.SIGINT)
    errors = process.communicate()[1]
    assert process.returncode == 130
    assert "Traceback" not in errors
    assert not records(tmp_path)


def test_a_run_that_kills_its_worker_fails_alone(tmp_path):
    process = start_training(tmp_path, *TROUBLED, "optimizer.lr=0.6,0.1,0.2", TWO)
    out, errors = process.communicate()
    assert process.returncode == 1
    assert "2 of 3 runs finished" in out
    assert "optimizer.lr=0.6: its process was killed" in errors


def test_two_sweeps_share_a_folder(call, tmp_path, monkeypatch):
    arguments = *TROUBLED, "optimizer.lr=0.5,0.1", "hydra.launcher.n_jobs=1"
    first = start_training(tmp_path, *arguments)
    wait_until(lambda: list(tmp_path.glob("waiting-*")), first)

    def write_and_release(writer, *rest):
        written.append(writer.folder.name)
        write(writer, *rest)
        (tmp_path / "go").touch()

    written, write = [], RunWriter.finish
    monkeypatch.setattr(RunWriter, "finish", write_and_release)
    second = call(train.main, *arguments)
    assert "2 of 2 runs finished" in second.out
    assert "2 of 2 runs finished" in first.communicate()[0]
    assert [name[:9] for name in written] == ["sgd_lr0.1"]
    assert len(records(tmp_path)) == 2
