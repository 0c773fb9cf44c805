"""Accuracy curves: what every metric is computed from."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Steps = NDArray[np.int64]
Values = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Curves:
    """`accuracy[i, t]` is task t's accuracy in percent after `steps[i]` updates, or NaN.

    `switches` are the steps at which the second and each later task start. The run ends at
    `steps[-1]`.
    """

    steps: Steps
    accuracy: Values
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

    def task(self, index: int) -> tuple[Steps, Values]:
        """Return the steps at which a task was evaluated, from its start on, and its accuracies."""
        known = ~np.isnan(self.accuracy[:, index]) & (self.steps >= self.bounds[index])
        return self.steps[known], self.accuracy[known, index]
