"""Accuracy curves, and their form as `curves.csv`."""

import io
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Curves:
    """`accuracy[i, t]` is task t's accuracy in percent after `steps[i]` updates, or NaN.

    `switches` are the steps at which the second and each later task start. The run ends at
    `steps[-1]`.
    """

    steps: NDArray[np.int64]
    accuracy: NDArray[np.float64]
    switches: tuple[int, ...]

    def __post_init__(self) -> None:
        if not len(self.steps) or self.accuracy.shape != (len(self.steps), self.tasks):
            raise ValueError(f"expected one row per step and {self.tasks} tasks")
        if self.steps[0] < 0 or (np.diff(self.steps) <= 0).any():
            raise ValueError("the steps do not increase")
        if (np.diff(self.bounds) <= 0).any():
            raise ValueError("the switches do not increase within the steps")
        if ((self.accuracy < 0) | (self.accuracy > 100)).any():
            raise ValueError("an accuracy lies outside 0 to 100")

    @property
    def tasks(self) -> int:
        return len(self.switches) + 1

    @property
    def bounds(self) -> tuple[int, ...]:
        """Task t (from 0) trains from step `bounds[t]` to step `bounds[t + 1]`."""
        return (0, *self.switches, int(self.steps[-1]))

    def task(self, index: int) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The steps at which a task was evaluated, from its start on, and its accuracies."""
        known = ~np.isnan(self.accuracy[:, index]) & (self.steps >= self.bounds[index])
        return self.steps[known], self.accuracy[known, index]


def _header(tasks: int) -> str:
    return ",".join(["step", *(f"task_{task + 1}" for task in range(tasks))])


def to_csv(curves: Curves) -> str:
    """`repr` writes the shortest digits that read back as the same float."""
    rows = (
        ",".join([str(step), *("" if math.isnan(value) else repr(value) for value in row)])
        for step, row in zip(curves.steps.tolist(), curves.accuracy.tolist(), strict=True)
    )
    return "\n".join([_header(curves.tasks), *rows, ""])


def from_csv(text: str, switches: tuple[int, ...]) -> Curves:
    """Raises ValueError unless `text` is a whole file of `to_csv`."""
    header, _, body = text.partition("\n")
    if header != _header(len(switches) + 1):
        raise ValueError(f"its header is not {_header(len(switches) + 1)}")
    if not body.endswith("\n") or not body.strip():
        raise ValueError("it is cut off")
    filled = body.replace(",,", ",nan,").replace(",,", ",nan,").replace(",\n", ",nan\n")
    table = np.loadtxt(io.StringIO(filled), delimiter=",", ndmin=2, comments=None)
    steps = table[:, 0]
    if not (np.abs(steps) < 2**53).all() or (steps != steps.round()).any():
        raise ValueError("a step is not a whole number")
    return Curves(steps.astype(np.int64), table[:, 1:], switches)
