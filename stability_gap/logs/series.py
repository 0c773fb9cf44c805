"""What every reader of a log yields, and the choices that settle what a log leaves open."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from stability_gap.errors import InputError
from stability_gap.metrics.curves import Steps
from stability_gap.metrics.scores import ACCURACY, Score

MAX_BYTES = 100_000_000  # Per file, unpacked. A default run's log has 0.1 MB.
MAX_CELLS = 20_000_000
MAX_SERIES = 50_000
MAX_TASKS = 1000
MAX_NAME = 1000  # Characters.
MAX_NAMES = 2_000_000  # Characters in all of a log's names together.
MAX_STEP = 2**53  # From here on, a float skips whole numbers.


class Layout(StrEnum):
    """What a log was recognised as."""

    TABLE = "table"
    ARRAY = "array"
    JSON = "JSON"
    TASK_MATRIX = "task matrix"
    TENSORBOARD = "TensorBoard"
    WANDB = "W&B"
    LIGHTNING = "Lightning"
    AVALANCHE = "Avalanche"
    TRAINER_STATE = "Hugging Face trainer state"
    OURS = "stability-gap"


@dataclass(frozen=True)
class Points:
    """The finite values of one series, in the order in which they were logged."""

    steps: Steps
    values: NDArray[np.float64]
    records: NDArray[np.int64]  # Values that were logged together, as in one row, share a number.
    percent: bool = False  # Whether the values were written with a % sign.
    not_finite: "Points | None" = None  # What was logged as NaN or as infinite.

    def take(self, index: Any) -> Self:
        """Return the points that a mask or an array of indices selects."""
        return replace(
            self, steps=self.steps[index], values=self.values[index], records=self.records[index]
        )

    def finite(self) -> Self:
        """Move the values that are NaN or infinite to `not_finite`."""
        good = np.isfinite(self.values)
        return self if good.all() else replace(self.take(good), not_finite=self.take(~good))

    def later(self, records: int) -> Self:
        """Return the points as if so many more records had been logged before them."""
        not_finite = self.not_finite.later(records) if self.not_finite else None
        return replace(self, records=self.records + records, not_finite=not_finite)


def concatenate(parts: list[Points]) -> Points:
    """Return the points of all `parts`, one after the other."""
    not_finite = [part.not_finite for part in parts if part.not_finite]
    return Points(
        np.concatenate([part.steps for part in parts]),
        np.concatenate([part.values for part in parts]),
        np.concatenate([part.records for part in parts]),
        all(part.percent for part in parts),
        concatenate(not_finite) if not_finite else None,
    )


Tasks = dict[str, Points]  # By the name of each task's series.


def all_steps(tasks: Tasks) -> Steps:
    """Return the steps at which any task has a value, sorted."""
    return np.unique(np.concatenate([points.steps for points in tasks.values()]))


@dataclass(frozen=True)
class Series:
    """One logged quantity. It is read on demand, so that a column of text is no obstacle."""

    name: str
    read: Callable[[], Points]


@dataclass(frozen=True)
class Log:
    """The series of one run in one file. `run` tells it from the file's other runs."""

    path: Path
    series: list[Series]
    layout: Layout
    step_column: str | None  # None where the rows are counted.
    run: str = ""
    counts_tasks: bool = False  # Whether a step is a whole task, as in a task matrix.

    @property
    def title(self) -> str:
        return f"{self.path} ({self.run})" if self.run else str(self.path)

    def find(self, name: str) -> Series | None:
        return next((series for series in self.series if series.name == name), None)


@dataclass(frozen=True)
class Choices:
    """The flags of `stability-gap measure`, and the `notes` on what was decided without them."""

    switches: tuple[int, ...] | None = None
    columns: tuple[str, ...] = ()
    step_column: str | None = None
    every: int | None = None
    offset: int | None = None
    end: int | None = None
    unit: str | None = None
    score: Score | None = None
    nan: str | None = None
    repeats: str | None = None
    rows: str | None = None
    files: str | None = None
    partial: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def measured(self) -> Score:
        """The score, which is an accuracy unless something says otherwise."""
        return self.score or ACCURACY

    @property
    def past_tasks(self) -> int:
        """How many tasks the switches put before step 0."""
        return (self.switches or ()).count(0)

    @property
    def later_switches(self) -> tuple[int, ...]:
        """The switches after step 0: those between two tasks that train in the log."""
        return (self.switches or ())[self.past_tasks :]


def check_size(size: int, limit: int = MAX_BYTES, what: str = "bytes") -> None:
    """Raise `InputError` if `size` is past the limit."""
    if size > limit:
        raise InputError(
            f"it has more than the limit of {limit:,} {what}. Export only the tasks' curves."
        )


def check_names(names: Collection[str]) -> None:
    """Raise `InputError` if a log's columns or tags are too many, or their names too long."""
    check_size(len(names), MAX_SERIES, "columns")
    check_size(max(map(len, names), default=0), MAX_NAME, "characters in a name")
    check_size(sum(map(len, names)), MAX_NAMES, "characters in its names")


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Begin the message of an error with the file that it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error
    except OSError as error:
        raise InputError(f"{subject}: {error.strerror or error}.") from error
