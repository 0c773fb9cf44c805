"""The curves of a recording that is under way, in memory and in `partial.csv`."""

import itertools
import time
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np

from stability_gap.errors import RunWarning
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.scores import Score
from stability_gap.runs.curves import csv_row, to_csv
from stability_gap.runs.store import without_nan
from stability_gap.utils.files import write_atomically

PARTIAL = "partial.csv"
RETRY_SECONDS = 5.0  # Between attempts to write while the disk refuses.


class PartialCurves:
    """Collect values, and hand each row to the system at once, so that a kill loses none.

    The file has the layout of `curves.csv` at all times. Of several attempts at one run,
    `partial.csv` is the longest, and the others are `partial.1.csv`, `partial.2.csv`, and so on.
    """

    def __init__(self, folder: Path, score: Score) -> None:
        self.starts: list[int] = []  # The step at which each task starts.
        self.rows: dict[int, list[float | None]] = {}  # By step, a value for each task so far.
        self._score = score
        self._longest = folder / PARTIAL
        self._path: Path | None = None
        self._earlier_steps = _last_step(self._longest)
        self._written: tuple[int, int] | None = None  # The file's last step and number of tasks.
        self._failed_at: float | None = None

    def start_task(self, step: int, value: float) -> None:
        """Add a task, with its value before its first update."""
        self.rows.setdefault(step, [None] * len(self.starts)).append(without_nan(value))
        self.starts.append(step)

    def add(self, step: int, values: list[float]) -> None:
        """Add the value of every task so far. One that is not finite is left empty."""
        row = self.rows[step] = without_nan(values)
        if self._path and self._written:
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
        return Curves(np.array(steps), values, tuple(starts[1:]), self._score)

    def save(self) -> None:
        """Write the whole file anew. If the disk refuses, warn: the training goes on."""
        end = max(self.rows, default=0)
        if not end:
            return
        curves, self._written = self.curves(end), None
        try:
            self._path = self._path or self._unused_path()
            write_atomically(self._path, to_csv(curves))
            if self._overtakes(end):
                with suppress(FileNotFoundError):
                    self._longest.rename(self._unused_path())
                self._path = self._path.rename(self._longest)
        except OSError as error:
            is_new, self._failed_at = self._failed_at is None, time.monotonic()
            if is_new:
                message = f"The recorder's curves are only in memory for now. {error}"
                warnings.warn(message, RunWarning, stacklevel=2)
        else:
            self._written, self._failed_at = (end, curves.tasks), None

    def remove(self) -> None:
        """Delete this attempt's file, once the run is stored. Those of other attempts stay."""
        if self._path:
            with suppress(OSError):
                self._path.unlink()

    def _overtakes(self, step: int) -> bool:
        return self._path != self._longest and step >= self._earlier_steps

    def _unused_path(self) -> Path:
        if not self._longest.exists():
            return self._longest
        paths = (self._longest.with_suffix(f".{number}.csv") for number in itertools.count(1))
        return next(path for path in paths if not path.exists())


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
