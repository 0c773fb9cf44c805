"""The curves of a recording that is under way, in memory and in `partial.csv`."""

import itertools
import time
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np

from stability_gap.errors import RunWarning
from stability_gap.metrics.curves import Curves
from stability_gap.runs.curves import to_csv
from stability_gap.utils.files import write_atomically

PARTIAL = "partial.csv"
RETRY_SECONDS = 5.0  # Between attempts to write while the disk refuses.


class PartialCurves:
    """Collect accuracies, and hand each row to the system at once, so that a kill loses none.

    The file has the layout of `curves.csv` at all times. Of several attempts at one run,
    `partial.csv` is the longest, and the others are `partial.1.csv`, `partial.2.csv`, and so on.
    """

    def __init__(self, folder: Path) -> None:
        self.starts: list[int] = []  # The step at which each task starts.
        self._rows: dict[int, dict[int, float]] = {}  # By step and task.
        self._longest = folder / PARTIAL
        self._path: Path | None = None
        self._earlier_steps = _last_step(self._longest)
        self._written: tuple[int, int] | None = None  # The file's last step and number of tasks.
        self._failed_at: float | None = None

    def start_task(self, step: int, accuracy: float) -> None:
        """Add a task, with its accuracy before its first update."""
        self._rows.setdefault(step, {})[len(self.starts)] = accuracy
        self.starts.append(step)

    def add(self, step: int, accuracies: list[float]) -> None:
        """Add the accuracy of every task so far."""
        self._rows[step] = dict(enumerate(accuracies))
        if self._path and self._written:
            last_step, tasks = self._written
            if last_step < step and tasks == len(accuracies) and not self._overtakes(step):
                with suppress(OSError):  # `save` tries again, and reports it.
                    _append(self._path, ",".join(map(repr, [step, *accuracies])) + "\n")
                    self._written = step, tasks
                    return
        if self._failed_at is None or time.monotonic() - self._failed_at >= RETRY_SECONDS:
            self.save()

    def curves(self, end: int) -> Curves:
        """Return the curves up to step `end`, without a task that has had no update by then."""
        starts = [start for start in self.starts if start < end]
        steps = sorted({*self._rows, end})
        rows = (self._rows.get(step, {}) for step in steps)
        accuracy = [[row.get(task, np.nan) for task in range(len(starts))] for row in rows]
        return Curves(np.array(steps), np.array(accuracy), tuple(starts[1:]))

    def save(self) -> None:
        """Write the whole file anew. If the disk refuses, warn: the training goes on."""
        end = max(self._rows, default=0)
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
