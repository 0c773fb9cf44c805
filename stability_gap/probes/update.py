"""The length of an update: per layer, in all, and per unit of gradient."""

import math
from collections import defaultdict
from collections.abc import Iterator

import torch

from stability_gap.probes.base import Probe, ProbeContext, Reading


class UpdateSize(Probe):
    """Measure an update's length, and the effective step size ‖Δθ‖ / ‖g‖.

    For plain SGD, the effective step size is the learning rate.

    Args:
        every: Steps between readings.

    Example:
        stability-gap train probe=update
    """

    of_update = True

    def __init__(self, every: int) -> None:
        super().__init__(every)

    @torch.no_grad()
    def measure(self, context: ProbeContext) -> Iterator[Reading]:
        squares: dict[str, float] = defaultdict(float)
        for name, change in context.update.items():
            squares[name.rpartition(".")[0] or name] += float(change.square().sum())
        for layer, square in squares.items():
            yield f"layer {layer}", context.step, math.sqrt(square)
        length = math.sqrt(sum(squares.values()))
        gradient = float(context.gradient_norm or 0)
        yield "all layers", context.step, length
        yield "effective step size", context.step, length / gradient if gradient else math.nan
