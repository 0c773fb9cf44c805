"""At which steps to evaluate, for our own runs and for the recorder."""

import math
from dataclasses import dataclass
from functools import cache

from stability_gap.metrics.windows import SPAN

DENSE_STEPS = {"near_switch": 40, "light": 10}  # Evaluated in a row after a switch, by schedule.
GROWTH = 1.12  # Of the distance from the switch, from one later evaluation to the next.
BACKGROUND = 50  # Their regular spacing, unless `every` is set.


@dataclass(frozen=True)
class StepRule:
    """Say which steps of a task are evaluated.

    Attributes:
        schedule: "regular", or one of `DENSE_STEPS`.
        every: The spacing of a regular schedule, and the largest one of the others.
        ramp: The steps over which the new data arrive, and in which a gap may begin.
        new_every: If set, the task in training has this spacing, and only the old tasks follow
            the schedule.
    """

    schedule: str
    every: int
    ramp: int = 0
    new_every: int | None = None

    @property
    def final_steps(self) -> int:
        """How many of a task's last steps are evaluated, however sparse the rest is.

        ACC and FORG read the last two, and the baselines of both variants together the last six.
        """
        return 2 if self.schedule == "regular" and not self.new_every else SPAN + 1

    def due_tasks(self, step: int, start: int, end: int | None, started: int) -> int:
        """Return how many of the `started` tasks to evaluate: all, the old ones or none.

        The last of them trains from `start` to `end`, which may be unknown.
        """
        is_final = end is not None and 0 <= end - step < self.final_steps
        if is_final or (self.new_every and step % self.new_every == 0):
            return started
        if not self._is_scheduled(step, start):
            return 0
        return started - 1 if self.new_every else started

    def _is_scheduled(self, step: int, start: int) -> bool:
        if self.schedule == "regular":
            return step % self.every == 0
        since_switch = step - start
        dense_steps = DENSE_STEPS[self.schedule]
        if since_switch <= self.ramp + dense_steps and since_switch % SPAN == 0:
            return True
        spacing = self.every if self.every > 1 else BACKGROUND
        return step % spacing == 0 or since_switch in _near_times(dense_steps)


@cache
def _near_times(dense_steps: int) -> frozenset[int]:
    times = list(range(dense_steps + 1))
    while times[-1] < 2**63:
        times.append(math.ceil(times[-1] * GROWTH))
    return frozenset(times)
