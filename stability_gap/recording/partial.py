"""The curves of a recording that is under way, in memory and in `partial.csv`."""

import itertools
import json
import time
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np

from stability_gap.errors import RunWarning
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.scores import Score
from stability_gap.runs.csv_files import csv_row, curves_to_csv
from stability_gap.runs.store import without_nan
from stability_gap.utils.files import write_atomically

PARTIAL = "partial.csv"
TASKS_VERSION = 1  # Of the file beside each attempt's curves.
RETRY_SECONDS = 5.0  # Between attempts to write while the disk refuses.


class PartialCurves:
    """Collect values, and hand each row to the system at once, so that a kill loses none.

    The file has the layout of `curves.csv` at all times. Of several attempts at one run,
    `partial.csv` is the longest, and the others are `partial.1.csv`, `partial.2.csv`, and so on.
    What the values do not show, such as the switches, is in `tasks.partial.json` and its like.
    """

    def __init__(self, folder: Path, score: Score) -> None:
        self.starts: list[int] = []  # The step at which each task starts.
        self.names: list[str | None] = []
        self.diverged_at: int | None = None
        self.rows: dict[int, list[float | None]] = {}  # By step, a value for each task so far.
        self._score = score
        self._longest = folder / PARTIAL
        self._path: Path | None = None
        self._earlier_steps = _last_step(self._longest)
        self._written: tuple[int, int] | None = None  # The file's last step and number of tasks.
        self._written_tasks: str | None = None
        self._failed_at: float | None = None

    def start_task(self, step: int, value: float, name: str | None) -> None:
        """Add a task, with its value before its first update."""
        self.rows.setdefault(step, [None] * len(self.starts)).append(without_nan(value))
        self.starts.append(step)
        self.names.append(name)

    def add(self, step: int, values: list[float]) -> None:
        """Add the value of every task so far. One that is not finite is left empty."""
        row = self.rows[step] = without_nan(values)
        if self._path and self._written and self._written_tasks == self._tasks():
            last_step, tasks = self._written
            if last_step < step and tasks == len(row) and not self._overtakes(step):
                with suppress(OSError):  # `save` tries again, and reports it.
                    _append(self._path, csv_row(step, row) + "\n")
                    self._written = step, tasks
                    return
        if self._failed_at is None or time.monotonic() - self._failed_at >= RETRY_SECONDS:
            self.save()

    def curves(self, end: int) -> Curves:
        """Return the curves up to step `end`, without a task that has had no update by then."""
        starts = [start for start in self.starts if start < end]
        steps = sorted({*self.rows, end})
        values = np.full((len(steps), len(starts)), np.nan)
        for index, step in enumerate(steps):
            row = self.rows.get(step, [])[: len(starts)]
            values[index, : len(row)] = np.array(row, float)
        names = tuple(self.names[: len(starts)])
        return Curves(np.array(steps), values, tuple(starts[1:]), self._score, names)

    def save(self) -> None:
        """Write the whole file anew. If the disk refuses, warn: the training goes on."""
        end = max(self.rows, default=0)
        if not end:
            return
        curves = self.curves(end)
        self._written = None
        try:
            if self._path is None:
                self._path = self._unused_path()
                _tasks_path(self._path).unlink(missing_ok=True)
            write_atomically(self._path, curves_to_csv(curves))
            if self._overtakes(end):
                with suppress(FileNotFoundError):
                    _rename(self._longest, self._unused_path())
                self._path = _rename(self._path, self._longest)
            self._written_tasks = self._tasks()
            write_atomically(_tasks_path(self._path), self._written_tasks)
        except OSError as error:
            is_new = self._failed_at is None
            self._failed_at = time.monotonic()
            if is_new:
                message = f"The recorder's curves are only in memory for now. {error}"
                warnings.warn(message, RunWarning, stacklevel=2)
        else:
            self._written = (end, curves.tasks)
            self._failed_at = None

    def remove(self) -> None:
        """Delete this attempt's file, once the run is stored. Those of other attempts stay."""
        if self._path:
            with suppress(OSError):
                _tasks_path(self._path).unlink(missing_ok=True)
                self._path.unlink()

    def _tasks(self) -> str:
        tasks = {"switches": self.starts[1:], "task_names": self.names}
        return json.dumps(
            {"format_version": TASKS_VERSION, **tasks, "diverged_at": self.diverged_at}
        )

    def _overtakes(self, step: int) -> bool:
        return self._path != self._longest and step >= self._earlier_steps

    def _unused_path(self) -> Path:
        if not self._longest.exists():
            return self._longest
        paths = (self._longest.with_suffix(f".{number}.csv") for number in itertools.count(1))
        return next(path for path in paths if not path.exists())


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
