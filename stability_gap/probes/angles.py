"""The angles between the old tasks' gradient, the new task's gradient and the update."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from stability_gap.methods.gradients import gradient_of
from stability_gap.probes.base import Probe, ProbeContext, Reading


class Angles(Probe):
    """Measure the angles in degrees, at the weights before the update, on fixed training data.

    Gradients count downhill: an update at over 90° to a gradient raises that loss to first order.

    Args:
        every: Steps between readings.
        samples: Examples per task, or `all`.

    Example:
        stability-gap train probe=angles
    """

    of_update = True

    def measure(self, context: ProbeContext) -> Iterator[Reading]:
        update = torch.cat([change.flatten() for change in context.update.values()])
        new = self._downhill(context, [context.trained])
        yield "new and update", context.step, angle(new, update)
        if context.trained:
            old = self._downhill(context, range(context.trained))
            yield "old and update", context.step, angle(old, update)
            yield "old and new", context.step, angle(old, new)

    def _downhill(self, context: ProbeContext, tasks: Sequence[int]) -> Tensor:
        batches = (pair for task in tasks for pair in context.batches(task, self.samples, "train"))
        parts = (share * gradient_of(batch, context.model)[1] for batch, share in batches)
        return -sum(parts, torch.zeros(()))


def angle(a: Tensor, b: Tensor) -> float:
    """Return the angle in degrees, or NaN for a zero vector. An arc cosine would be less exact."""
    a, b = (vector.cpu().double() / vector.cpu().double().norm() for vector in (a, b))
    return math.degrees(2 * math.atan2((a - b).norm(), (a + b).norm()))
