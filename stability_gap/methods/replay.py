"""Experience replay: α · L(new batch) + (1 − α) · L(as many examples from a bounded buffer).

De Lange, van de Ven and Tuytelaars, Continual evaluation for lifelong learning, ICLR 2023.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from stability_gap.data.examples import Examples, Rows
from stability_gap.errors import InputError
from stability_gap.methods.base import Batch, by_task, epochs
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

    def room(self, tasks: int) -> Sequence[int]:
        return [self.buffer // tasks + (task < self.buffer % tasks) for task in range(tasks)]

    def recall(self, size: int, rng: np.random.Generator) -> list[Rows]:
        if not (self.replacement and self.memory):
            return super().recall(size, rng)
        sizes = list(map(len, self.memory))
        picks = by_task(np.sort(rng.choice(sum(sizes), size)), sizes)
        return [rows.cpu().numpy()[pick] for rows, pick in zip(self.memory, picks, strict=True)]

    def batches(
        self, tasks: Sequence[Examples], size: int, rng: np.random.Generator
    ) -> Iterator[Batch]:
        (memory_rng,) = rng.spawn(1)  # The new examples are then those of fine-tuning.
        old_share, new_share = (1, 1) if self.summed else (1 - self.alpha, self.alpha)
        for new in epochs(len(tasks[-1]), size, rng):
            batch = Batch.of(tasks, [*self.recall(size, memory_rng), new])
            old = len(batch.labels) - size
            if old or self.scale_first:
                shares = [old_share / max(old, 1)] * old + [new_share / size] * size
                batch = replace(batch, weights=torch.tensor(shares, device=batch.labels.device))
            yield batch
