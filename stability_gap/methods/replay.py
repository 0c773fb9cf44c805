"""Experience replay: α · L(new batch) + (1 − α) · L(as many examples from a bounded buffer).

De Lange, van de Ven and Tuytelaars, Continual evaluation for lifelong learning, ICLR 2023.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from stability_gap.data.batches import Source
from stability_gap.errors import InputError
from stability_gap.methods.base import Batch, epochs
from stability_gap.methods.memory import MemoryMethod
from stability_gap.utils.checks import check_bool, check_float, check_int


class Replay(MemoryMethod):
    """Train on a new batch and as many examples from a buffer.

    Args:
        buffer: The number of examples kept. The old tasks share it equally.
        alpha: The new batch's share α of the loss.
        scale_first: Whether α applies during the first task too.
        summed: Whether to add the two losses, each with a weight of 1, instead of mixing them.
        replacement: Whether to draw from the buffer with replacement.

    Example:
        stability-gap train method=replay method.buffer=500
    """

    first_order_only = True
    rehearses = True

    def __init__(
        self,
        buffer: int,
        alpha: float,
        scale_first: bool = False,
        summed: bool = False,
        replacement: bool = False,
    ) -> None:
        super().__init__()
        self.buffer = check_int("method.buffer", buffer, 1)
        self.alpha = check_float("method.alpha", alpha, 0, 1)
        self.scale_first = check_bool("method.scale_first", scale_first)
        self.summed = check_bool("method.summed", summed)
        self.replacement = check_bool("method.replacement", replacement)
        if summed and (alpha != 0.5 or scale_first):
            raise InputError(
                "method.summed gives both losses a weight of 1. Leave method.alpha at 0.5 and "
                "method.scale_first at false."
            )

    def capacities(self, tasks: int) -> Sequence[int]:
        each, left_over = divmod(self.buffer, tasks)
        return [each + 1] * left_over + [each] * (tasks - left_over)

    def batches(
        self, tasks: Sequence[Source], size: int, rng: np.random.Generator
    ) -> Iterator[Batch]:
        (memory_rng,) = rng.spawn(1)  # The new examples are then those of fine-tuning.
        old_share, new_share = (1, 1) if self.summed else (1 - self.alpha, self.alpha)
        for new in epochs(len(tasks[-1]), size, rng):
            remembered = self.sample(size, memory_rng, self.replacement)
            old = sum(map(len, remembered))
            weights = None
            if old or self.scale_first:
                weights = [old_share / max(old, 1)] * old + [new_share / size] * size
            yield Batch.of(tasks, [*remembered, new], weights)
