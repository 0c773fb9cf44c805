"""A recording's folder: its lock, the curves so far in `partial.csv`, and at last the stored run.

Each row goes to the system at once, so that a kill loses none, and the file has the layout of
`curves.csv` at all times. Of several attempts at one run, `partial.csv` is the longest, and the
others are `partial.1.csv`, `partial.2.csv`, and so on. What the values do not show, such as the
switches, is beside each in `tasks.partial.json`, `tasks.partial.1.json`, and so on.
"""

import itertools
import json
import os
import time
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from stability_gap.errors import InputError, RunWarning
from stability_gap.metrics.curves import Curves
from stability_gap.recording.settings import RecorderSettings
from stability_gap.recording.state import State
from stability_gap.runs import store
from stability_gap.runs.csv_files import csv_row, curves_to_csv
from stability_gap.runs.record import Record
from stability_gap.runs.writer import Busy, RunWriter
from stability_gap.utils.files import staged, write_atomically

PARTIAL = "partial.csv"
WEIGHTS = "within_budget_step_"  # With the step and ".pt", the name of the weights' file.
TASKS_VERSION = 1  # Of the file beside each attempt's curves.
RETRY_SECONDS = 5.0  # Between attempts to write while the disk refuses.


class RunFolder:
    """Write one attempt at a run.

    Args:
        settings: Name the folder and the run.
        writes: False on the ranks that leave the folder to rank 0.
        reentrant: Whether an earlier attempt in this process may still hold the lock. Hugging Face
            and Avalanche do not tell a callback when its training has failed.
    """

    def __init__(self, settings: RecorderSettings, writes: bool, reentrant: bool = False) -> None:
        self.path = settings.folder
        self._settings = settings
        self._writes = writes
        self._writer = RunWriter(self.path, settings.config, wait=False, reentrant=reentrant)
        self._lock = ExitStack()
        self._file: Path | None = None  # This attempt's curves.
        self._longest = self.path / PARTIAL
        self._steps_to_beat = 0  # Those of the longest earlier attempt.
        self._written: tuple[int, int] | None = None  # The file's last step and number of tasks.
        self._failed_at: float | None = None

    def lock(self) -> None:
        """Take the folder, or raise `InputError`."""
        if not self._writes:
            return
        with ExitStack() as stack:
            try:
                stack.enter_context(self._writer)
            except Busy:
                raise InputError(
                    f"Another recorder is writing to {self.path}. In distributed training, "
                    "record on rank 0 only, or pass distributed=True on every rank."
                ) from None
            if self._writer.has_run() and not self._settings.overwrite:
                raise InputError(
                    f"{self.path} already holds a run with this name, seed and settings. "
                    "Change one of them, or pass overwrite=True."
                )
            self._writer.begin()
            self._lock = stack.pop_all()

    def unlock(self) -> None:
        self._lock.close()

    def add_row(self, state: State, step: int) -> None:
        """Write the row of `step`: by appending it if possible, and else with the whole file."""
        row = state.rows[step] + [None] * (len(state.starts) - len(state.rows[step]))
        if self._file and self._written and not self._overtakes(step):
            last_step, tasks = self._written
            if last_step < step and tasks == len(row):
                with suppress(OSError):  # `_write_curves` tries again, and reports it.
                    _append(self._file, csv_row(step, row) + "\n")
                    self._written = (step, tasks)
                    return
        if self._failed_at is None or time.monotonic() - self._failed_at >= RETRY_SECONDS:
            self._write_curves(state)

    def save(self, state: State, error: BaseException | None = None) -> None:
        """Write all that is known so far, and the `error` that has ended the attempt, if any."""
        if not self._writes:
            return
        cause = None if error is None else f"{type(error).__name__}: {error}"
        with suppress(OSError):
            self._writer.mark_unfinished(cause, **_tasks(state))
        self._write_curves(state)

    def store(self, curves: Curves, record: Record) -> None:
        """Store the finished run. The files of other attempts stay."""
        if self._writes:
            self._writer.finish(curves, record)
            self._delete_curves()

    def save_weights(self, step: int, weights: dict[str, Any]) -> None:
        """Write the last weights within the budget, in place of any earlier ones."""
        if not self._writes:
            return
        path = self.path / f"{WEIGHTS}{step}.pt"
        try:
            with staged(path, b"") as temporary:  # The bytes would be another copy of the model.
                with temporary.open("wb") as file:
                    torch.save(weights, file)
                    os.fsync(file)
                temporary.replace(path)
            for other in set(self.path.glob(f"{WEIGHTS}*.pt")) - {path}:
                other.unlink()
        except (OSError, RuntimeError) as error:  # PyTorch raises either on a full disk.
            message = f"The weights within the budget are only in memory. {error}"
            warnings.warn(message, RunWarning, stacklevel=2)

    def load_weights(self, run: str, first: int, last: int) -> tuple[int, dict[str, Any]] | None:
        """Return the step and the weights in the folder `run`, if it is from `first` to `last`."""
        for path in self.path.with_name(run).glob(f"{WEIGHTS}*.pt"):
            step = path.stem.removeprefix(WEIGHTS)
            if step.isdigit() and first <= int(step) <= last:
                return int(step), torch.load(path, weights_only=True)
        return None

    def discard(self, successor: Path) -> None:
        """Delete this attempt, since the recording goes on in the folder `successor`."""
        self._delete_curves()
        traces = [self.path / store.UNFINISHED, self.path / store.LOCK]
        with suppress(OSError):
            has_other_files = not set(self.path.iterdir()) <= set(traces)
            if self._writes and successor != self.path and not has_other_files:
                for path in traces:
                    path.unlink(missing_ok=True)
                self.path.rmdir()

    def _write_curves(self, state: State) -> None:
        """Write the whole file anew. If the disk refuses, warn: the training goes on."""
        end = max(state.rows, default=0)
        if not (end and self._writes):
            return
        curves = state.curves(self._settings.score, end)
        self._written = None
        try:
            if self._file is None:
                self._steps_to_beat = _last_step(self._longest)
                self._file = self._unused_path()
                _tasks_path(self._file).unlink(missing_ok=True)
            write_atomically(self._file, curves_to_csv(curves))
            if self._overtakes(end):
                with suppress(FileNotFoundError):
                    _rename(self._longest, self._unused_path())
                self._file = _rename(self._file, self._longest)
            tasks = {"format_version": TASKS_VERSION, **_tasks(state)}
            write_atomically(_tasks_path(self._file), json.dumps(tasks))
        except OSError as error:
            is_first_failure = self._failed_at is None
            self._failed_at = time.monotonic()
            if is_first_failure:
                message = f"The recorder's curves are only in memory for now. {error}"
                warnings.warn(message, RunWarning, stacklevel=2)
        else:
            self._written = (end, curves.tasks)
            self._failed_at = None

    def _delete_curves(self) -> None:
        if self._file:
            with suppress(OSError):
                _tasks_path(self._file).unlink(missing_ok=True)
                self._file.unlink()

    def _overtakes(self, step: int) -> bool:
        """Say whether this attempt becomes the longest at `step`."""
        return self._file != self._longest and step >= self._steps_to_beat

    def _unused_path(self) -> Path:
        numbered = (self._longest.with_suffix(f".{number}.csv") for number in itertools.count(1))
        paths = itertools.chain([self._longest], numbered)
        return next(path for path in paths if not path.exists())


def _tasks(state: State) -> dict[str, Any]:
    switches = state.starts[1:]
    return {"switches": switches, "task_names": state.names, "diverged_at": state.diverged_at}


def _tasks_path(curves: Path) -> Path:
    return curves.with_name(f"tasks.{curves.stem}.json")


def _rename(curves: Path, target: Path) -> Path:
    """Rename an attempt's two files. A kill in between never pairs those of two attempts."""
    _tasks_path(target).unlink(missing_ok=True)
    curves.rename(target)
    with suppress(FileNotFoundError):
        _tasks_path(curves).rename(_tasks_path(target))
    return target


def _last_step(path: Path) -> int:
    try:
        return int(path.read_bytes().splitlines()[-1].partition(b",")[0])
    except (OSError, ValueError, IndexError):
        return 0


def _append(path: Path, line: str) -> None:
    """Append all of `line` or nothing: what a full disk leaves of 91.5 would read as 9."""
    with path.open("r+b", buffering=0) as file:
        size = file.seek(0, 2)
        if file.write(line.encode()) < len(line):
            file.truncate(size)
            raise OSError(f"Cannot append to {path}.")
