"""Experience replay: α · L(new batch) + (1 − α) · L(as many examples from a bounded buffer).

De Lange, van de Ven and Tuytelaars, Continual evaluation for lifelong learning, ICLR 2023.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from stability_gap.data.examples import Examples
from stability_gap.methods.base import Batch, epochs
from stability_gap.methods.memory import MemoryMethod
from stability_gap.utils.checks import check_bool, check_float, check_int


class Replay(MemoryMethod):
    """Train on a new batch and as many examples from a buffer.

    Args:
        buffer: The number of examples kept. The old tasks share it equally.
        alpha: The new batch's share α of the loss.
        scale_first: Whether α applies during the first task too.

    Example:
        python -m stability_gap.train method=replay method.buffer=500
    """

    first_order_only = True
    rehearses = True

    def __init__(self, buffer: int, alpha: float, scale_first: bool = False) -> None:
        super().__init__()
        self.buffer = check_int("method.buffer", buffer, 1)
        self.alpha = check_float("method.alpha", alpha, 0, 1)
        self.scale_first = check_bool("method.scale_first", scale_first)

    def room(self, tasks: int) -> Sequence[int]:
        return [self.buffer // tasks + (task < self.buffer % tasks) for task in range(tasks)]

    def batches(
        self, tasks: Sequence[Examples], size: int, rng: np.random.Generator
    ) -> Iterator[Batch]:
        (memory_rng,) = rng.spawn(1)  # The new examples are then those of fine-tuning.
        for new in epochs(len(tasks[-1]), size, rng):
            batch = Batch.of(tasks, [*self.recall(size, memory_rng), new])
            old = len(batch.labels) - size
            if old or self.scale_first:
                shares = [(1 - self.alpha) / max(old, 1)] * old + [self.alpha / size] * size
                batch = replace(batch, weights=torch.tensor(shares, device=batch.labels.device))
            yield batch
