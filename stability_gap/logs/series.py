"""What every reader yields, the flags that settle what a log leaves open, and the size limits."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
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
MAX_RUNS = 10_000
MAX_NAME = 1000  # Characters.
MAX_NAMES = 2_000_000  # Characters in all of a log's names together.
MAX_STEP = 2**53  # From here on, a float skips whole numbers.
_MAX_LISTED = 60

Tasks = dict[str, pd.DataFrame]  # Each task's rows of `Log.frame`, by the name of its series.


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
    """Everything that one run logged in one file or folder.

    `frame` has a row per value, in the order of logging, with the columns of `points_frame`.
    """

    path: Path
    layout: Layout
    step_column: str | None  # None where the rows are counted.
    names: list[str]  # Of all series in the file's order, including those without a number.
    frame: pd.DataFrame
    run: str = ""  # What tells it from the file's other runs.
    counts_tasks: bool = False  # Whether a step is a whole task, as in a task matrix.
    only_tasks: bool = False  # Whether every series is a task, and `names` has them in order.
    faults: dict[str, str] = field(default_factory=dict)  # Why a series cannot be read.
    cells: pd.DataFrame | None = None  # The table that it comes from, indexed by record.

    @property
    def title(self) -> str:
        return f"{self.path} ({self.run})" if self.run else str(self.path)

    @cached_property
    def rows(self) -> dict[str, Any]:
        """The positions in `frame` of each series that has a value."""
        return self.frame.groupby("series", sort=False).indices

    def points(self, name: str) -> pd.DataFrame:
        """Return the rows of one series. Only the series that are used need to be readable."""
        return self.frame.iloc[self.rows.get(name, [])]


def points_frame(
    series: Any, step: Any, value: Any, record: Any, percent: Any = False
) -> pd.DataFrame:
    """Return the frame of a `Log`.

    Args:
        series: The name of each value's series.
        step: Its step, as logged.
        value: The value, which is NaN or infinite only if it was logged so.
        record: A number that values share if they were logged together, such as their line.
        percent: Whether the value was written with a % sign.
    """
    columns = {"series": series, "step": step, "value": value, "record": record, "percent": percent}
    types = {"step": np.int64, "value": np.float64, "record": np.int64, "percent": bool}
    return pd.DataFrame(columns).astype(types)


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
        error.args = (f"{subject}: {error}",)
        raise
    except OSError as error:
        raise InputError(f"{subject}: {error.strerror or error}.") from error
