"""The score on the straight line from the weights at a switch to those after the recovery."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from stability_gap.probes.base import Probe, ProbeContext, Reading
from stability_gap.utils.checks import check_int
from stability_gap.utils.isolation import copied, isolated, tensors

MAX_POINTS = 10_000  # Each is an evaluation of the old tasks, and a stored reading.


class Path(Probe):
    """Measure the old tasks' mean score along the line from a switch to their recovery.

    The probe watches that score on its own examples. The recovery is the first reading after the
    worst one that is as good as at the switch. If there is none, the line ends with the task.

    Args:
        every: Steps between readings.
        samples: Examples per task, or `all`.
        points: The number of readings along the line, at most 10,000.

    Example:
        stability-gap train probe=path
    """

    def __init__(self, every: int, samples: int | str, points: int) -> None:
        super().__init__(every, samples)
        self.points = check_int("probe.path.points", points, 2, MAX_POINTS)
        self.start: list[Tensor] = []
        self.end: list[Tensor] = []
        self.base = self.lowest = math.nan  # Times the score's sign, so that higher is better.
        self.recovery = 0

    def due(self, step: int, bounds: Sequence[int]) -> bool:
        return step >= bounds[1] and (step % self.every == 0 or step in bounds)

    def measure(self, context: ProbeContext) -> Iterator[Reading]:
        model = context.model
        old = context.trained if self.start else 0  # It may join a run at any switch.
        sign = context.tasks[0].test.objective.score.sign
        if old:
            score = sign * self._mean_score(context, old)
            if score < self.lowest:
                self.lowest = score
                self.end = []
            if not self.end and score >= self.base:
                self.end = copied(model)
                self.recovery = context.step
        if old and context.step in context.bounds:
            yield from self._line(context, old)
        if context.step in context.bounds[1:-1]:
            self.start = copied(model)
            self.end = []
            self.lowest = math.inf
            self.base = sign * self._mean_score(context, context.started - 1)

    def _line(self, context: ProbeContext, old: int) -> Iterator[Reading]:
        model = context.model
        end = self.end or copied(context.model)
        until = self.recovery if self.end else f"{context.step}, never recovered"
        for share in np.linspace(0, 1, self.points).tolist():
            pairs = zip(self.start, end, strict=True)
            mixed = [a.lerp(b, share) if a.is_floating_point() else b for a, b in pairs]
            with isolated(model, list(zip(tensors(model), mixed, strict=True))):
                score = self._mean_score(context, old)
            yield f"step {context.bounds[old]} to {until}", share, score

    def _mean_score(self, context: ProbeContext, tasks: int) -> float:
        return sum(_score(context, task, self.samples) for task in range(tasks)) / tasks


@torch.no_grad()
def _score(context: ProbeContext, task: int, samples: int | None) -> float:
    batches = (batch for batch, _ in context.batches(task, samples))
    sums, counts = zip(*(b.objective.evaluate(context.model, b) for b in batches), strict=True)
    return sum(map(float, sums)) / sum(map(float, counts))
