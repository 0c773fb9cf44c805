"""What a kill, a crash, a rerun or a full disk leaves of a recording."""

import errno
import json
import multiprocessing
import os
import signal
import sys

import numpy as np
import pytest
import torch
from torch import nn

from stability_gap import InputError, Recorder, RunWarning, measure
from stability_gap.runs import store

TEST = torch.arange(100), torch.ones(100, dtype=torch.long)
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")


class Dial(nn.Module):
    """Classifies `percent` of TEST right."""

    def __init__(self):
        super().__init__()
        self.register_buffer("percent", torch.tensor(10))

    def forward(self, inputs):
        return torch.eye(2)[(inputs < self.percent).long()]


def turn(model, recorder, percents):
    for percent in percents:
        model.percent.fill_(percent)
        recorder.step()


def table(path):
    return np.genfromtxt(path, delimiter=",", skip_header=1, ndmin=2)


def measured(call, path, *flags):
    done = call(measure.main, path, "--format", "json", "--no-plot", *flags)
    assert done.status == 0, done.err
    return json.loads(done.out)


@posix
def test_a_killed_recording_can_be_measured(tmp_path, call):
    def record():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        model = Dial()
        with Recorder(model, tmp_path / "out") as recorder:
            for percents in ([90] * 40, [60] * 7 + [90] * 18):
                recorder.start_task(TEST)
                turn(model, recorder, percents)
            os.kill(os.getpid(), signal.SIGKILL)

    process = multiprocessing.get_context("fork").Process(target=record)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    (file,) = tmp_path.glob("out/*/partial.csv")
    assert table(file)[:, 0].tolist() == list(range(66))
    metrics = measured(call, file)
    assert (metrics["switches"], metrics["GD"], metrics["ACC"]) == ([40], 30, 90)


@pytest.mark.parametrize("every", [1, 4])
def test_the_file_holds_the_curves_so_far_after_every_call(tmp_path, every):
    """Step s has the accuracy 10 + s, and the tasks start at 0, 7 and 13."""
    model, starts, due = Dial(), [], {0}

    def check():
        begun = [start for start in starts if start < max(due)]
        rows = [[s, *(10 + s if s >= start else np.nan for start in begun)] for s in sorted(due)]
        if begun:
            header = ",".join(["step", "task_1", "task_2", "task_3"][: len(begun) + 1])
            assert (recorder.folder / "partial.csv").read_text().startswith(f"{header}\n")
            np.testing.assert_array_equal(table(recorder.folder / "partial.csv"), rows)

    with Recorder(model, tmp_path, every=every) as recorder:
        for start, end in [(0, 7), (7, 13), (13, 21)]:
            recorder.start_task(TEST)
            starts.append(start)
            due |= {max(start - 1, 0), start}
            check()
            for step in range(start + 1, end + 1):
                turn(model, recorder, [10 + step])
                due |= {step - step % every}
                check()
    assert not list(recorder.folder.glob("partial*"))


def crash(folder, steps, **options):
    model = Dial()
    with pytest.raises(KeyboardInterrupt), Recorder(model, folder, **options) as recorder:
        recorder.start_task(TEST)
        turn(model, recorder, [50] * steps)
        raise KeyboardInterrupt
    recorder.close()
    assert not (recorder.folder / store.RECORD).exists()
    return recorder.folder


def lengths(folder):
    return {file.name: table(file)[-1, 0] for file in folder.glob("partial*")}


def test_no_attempt_overwrites_another_and_partial_csv_is_the_longest(tmp_path):
    crash(tmp_path, 20)
    assert lengths(crash(tmp_path, 1)) == {"partial.csv": 20, "partial.1.csv": 1}
    folder = crash(tmp_path, 30)
    assert lengths(folder)["partial.csv"] == 30
    assert sorted(lengths(folder).values()) == [1, 20, 30]
    with Recorder(Dial(), tmp_path) as recorder:
        recorder.start_task(TEST)
        recorder.step()
    assert sorted(lengths(folder).values()) == [1, 20, 30]


def test_each_attempt_keeps_its_own_switches_and_names(tmp_path, call):
    for name, percents in [("long", [90] * 40), ("short", [90] * 8), ("longest", [90] * 50)]:
        model = Dial()
        recorder = Recorder(model, tmp_path)
        for task in (percents, [60] * 7 + [90] * 18):
            recorder.start_task(TEST, name=name)
            turn(model, recorder, task)
        recorder.abort(KeyboardInterrupt())
    found = {}
    for file in recorder.folder.glob("partial*"):
        tasks = json.loads(file.with_name(f"tasks.{file.stem}.json").read_text())
        metrics = measured(call, file)
        found[tasks["task_names"][0]] = (tasks["switches"], metrics["switches"], metrics["depth"])
    assert found == {"long": ([40], [40], 30), "short": ([8], [8], 30), "longest": ([50], [50], 30)}


def test_an_interrupted_sparse_recording_keeps_its_last_steps(tmp_path):
    assert table(crash(tmp_path, 13, every=10) / "partial.csv")[:, 0].tolist() == [0, 10, 12, 13]


def fill_disk(patch):
    def refuse(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    patch.setattr(os, "fsync", refuse)


@pytest.mark.filterwarnings("ignore:.*only in memory")
@pytest.mark.parametrize("every", [1, 3])
def test_a_full_disk_at_close_keeps_both_runs_and_close_works_again(tmp_path, monkeypatch, every):
    model = Dial()
    with Recorder(model, tmp_path, every=every) as old:
        old.start_task(TEST)
        turn(model, old, [20, 20])
    new = Recorder(model, tmp_path, every=every, overwrite=True)
    new.start_task(TEST)
    turn(model, new, [30, 40, 50, 60])
    with monkeypatch.context() as patch:
        fill_disk(patch)
        with pytest.raises(OSError, match="No space left"), new:
            pass
    assert store.read_run(old.folder).curves.values[-1] == 20
    with pytest.raises(InputError, match="closed"):
        new.step()
    model.percent.fill_(0)
    new.close()
    assert store.read_run(new.folder).curves.values[-2:, 0].tolist() == [50, 60]


def test_a_full_disk_does_not_hide_the_loops_own_error(tmp_path, monkeypatch):
    with pytest.raises(KeyError), Recorder(Dial(), tmp_path):
        fill_disk(monkeypatch)
        raise KeyError


@posix
def test_training_outlasts_a_full_disk_and_no_number_is_cut(tmp_path, monkeypatch):
    import resource

    monkeypatch.setattr("stability_gap.recording.folder.RETRY_SECONDS", 0)
    model, limits = Dial(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with Recorder(model, tmp_path) as recorder:
        recorder.start_task(TEST)
        turn(model, recorder, [20])
        file = recorder.folder / "partial.csv"
        with pytest.warns(RunWarning, match="only in memory") as caught:
            resource.setrlimit(resource.RLIMIT_FSIZE, (file.stat().st_size + 3, limits[1]))
            try:
                turn(model, recorder, [30, 40])
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert len(caught) == 1
        assert table(file)[:, 1].tolist() == [10, 20]
        turn(model, recorder, [50])
        assert table(file)[:, 1].tolist() == [10, 20, 30, 40, 50]
