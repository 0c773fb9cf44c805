"""At which steps to evaluate, for our own runs and for the recorder."""

import math
from dataclasses import dataclass
from functools import cache

from stability_gap.metrics.windows import SPAN

DENSE_STEPS = 40  # After a switch, `near_switch` evaluates this many steps in a row.
GROWTH = 1.12  # Of the distance from the switch, from one later evaluation to the next.
BACKGROUND = 50  # Its regular spacing, unless `every` is set.


@dataclass(frozen=True)
class StepRule:
    """Say which steps of a task are evaluated. `schedule` is "regular" or "near_switch"."""

    schedule: str
    every: int
    ramp: int = 0  # The steps over which the new data arrive, and in which a gap may begin.

    @property
    def final_steps(self) -> int:
        """How many of a task's last steps are evaluated, however sparse the rest is.

        ACC and FORG read the last two, and the baselines of both variants together the last six.
        """
        return 2 if self.schedule == "regular" else SPAN + 1

    def is_due(self, step: int, start: int, end: int | None) -> bool:
        """Say whether to evaluate `step` of a task from `start` to `end`, which may be unknown."""
        if end is not None and 0 <= end - step < self.final_steps:
            return True
        if self.schedule == "regular":
            return step % self.every == 0
        since_switch = step - start
        if since_switch <= self.ramp + DENSE_STEPS and since_switch % SPAN == 0:
            return True
        spacing = self.every if self.every > 1 else BACKGROUND
        return step % spacing == 0 or since_switch in _near_times()


@cache
def _near_times() -> frozenset[int]:
    times = list(range(DENSE_STEPS + 1))
    while times[-1] < 2**63:
        times.append(math.ceil(times[-1] * GROWTH))
    return frozenset(times)
