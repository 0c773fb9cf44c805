"""What every reader yields, the flags that settle what a log leaves open, and the size limits."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from stability_gap.errors import InputError
from stability_gap.metrics.curves import Steps
from stability_gap.metrics.scores import ACCURACY, Score

MAX_BYTES = 100_000_000  # Per file, unpacked. A default run's log has 0.1 MB.
MAX_LINES = 2_000_000
MAX_CELLS = 20_000_000
MAX_SERIES = 50_000
MAX_TASKS = 1000
MAX_NAME = 1000  # Characters.
MAX_STEP = 2**53  # From here on, a float skips whole numbers.
_MAX_LISTED = 60

Tasks = dict[str, pd.DataFrame]  # Series by their names, each as `points_frame` makes it.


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
class Log:
    """Everything that one run logged in one file or folder."""

    path: Path
    layout: Layout
    step_column: str | None  # None where the rows are counted.
    series: Tasks  # In the file's order. A column without numbers has an empty frame.
    run: str = ""  # What tells it from the file's other runs.
    counts_tasks: bool = False  # Whether a step is a whole task, as in a task matrix.
    # Where the layout says which series are the tasks: each in order, with the task's name.
    task_names: dict[str, str | None] | None = None
    diverged_at: int | None = None  # Where a record beside the log says so.
    faults: dict[str, str] = field(default_factory=dict)  # Why a series cannot be read.
    cells: pd.DataFrame | None = None  # The table that it comes from, indexed by record.

    @property
    def title(self) -> str:
        return f"{self.path} ({self.run})" if self.run else str(self.path)

    @property
    def label(self) -> str:
        """The title without folders and endings, as a name."""
        stem = self.path.resolve().name if self.path.is_dir() else self.path.stem
        if stem in ("metrics", "curves"):  # Lightning and we give every run's file one name.
            stem = self.path.resolve().parent.name
        return f"{stem} {self.run}".strip()

    def has(self, name: str) -> bool:
        """Whether there is a series of this name with a value."""
        return name in self.series and not self.series[name].empty


def points_frame(step: Any, value: Any, record: Any, percent: Any = False) -> pd.DataFrame:
    """Return a series, with a row per value in the order of logging.

    Args:
        step: Each value's step, as logged.
        value: The value, which is NaN or infinite only if it was logged so.
        record: A number that values share if they were logged together, such as their line.
        percent: Whether the value was written with a % sign.
    """
    return pd.DataFrame(
        {
            "step": np.asarray(step, np.int64),
            "value": np.asarray(value, np.float64),
            "record": np.asarray(record, np.int64),
            "percent": np.asarray(percent, bool),
        }
    )


def all_steps(tasks: Tasks) -> Steps:
    """Return the steps at which any task has a value, sorted."""
    return np.unique(np.concatenate([points["step"] for points in tasks.values()]))


@dataclass(frozen=True)
class Choices:
    """The flags of `stability-gap measure`, and the `notes` on what was decided without them."""

    switches: tuple[int, ...] | None = None
    columns: tuple[str, ...] = ()
    step_column: str | None = None
    task_column: str | None = None
    run_columns: tuple[str, ...] = ()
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


class Unsettled(InputError):
    """A log can be read in several ways. Each of `readings` has the flags that choose one."""

    def __init__(self, message: str, readings: Iterable[Sequence[str]]) -> None:
        super().__init__(message)
        self.readings = list(readings)


class NoTable(InputError):
    """The cells hold nothing that looks like a log."""


def listing(names: Iterable[str]) -> str:
    """Quote names for a message."""
    quoted = [f"'{name[:200]}'" for name in names]
    more = len(quoted) - _MAX_LISTED
    return ", ".join(quoted[:_MAX_LISTED]) + (f" and {more} more" if more > 0 else "")


def check_size(size: int, limit: int = MAX_BYTES, what: str = "bytes") -> None:
    """Raise `InputError` if `size` is past the limit."""
    if size > limit:
        raise InputError(
            f"it has more than the limit of {limit:,} {what}. Export only the tasks' curves."
        )


def check_shape(rows: int, columns: int) -> None:
    """Raise `InputError` if a table of this shape is too large to be read."""
    check_size(rows, MAX_LINES, "lines")
    check_size(columns, MAX_SERIES, "columns")
    check_size(rows * columns, MAX_CELLS, "cells")


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Begin the message of an error with the file that it is about."""
    try:
        yield
    except InputError as error:
        error.args = (f"{subject}: {error}",)
        raise
    except OSError as error:
        raise InputError(f"{subject}: {error.strerror or error}.") from error
