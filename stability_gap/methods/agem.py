"""Averaged GEM: one constraint, from a batch drawn from all old tasks' memories.

Chaudhry, Ranzato, Rohrbach and Elhoseiny, Efficient Lifelong Learning with A-GEM, ICLR 2019.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from stability_gap.data.batches import Source
from stability_gap.methods.base import Batch
from stability_gap.methods.memory import ProjectingMethod
from stability_gap.utils.checks import check_int


class AGEM(ProjectingMethod):
    """Project each gradient so that it does not conflict with one batch from all memories.

    Args:
        per_task: The number of examples kept of each task.
        samples: The size of that batch.

    Example:
        stability-gap train method=agem method.per_task=256
    """

    first_order_only = True

    def __init__(self, per_task: int, samples: int) -> None:
        super().__init__(per_task)
        self.samples = check_int("method.samples", samples, 1)

    def batches(
        self, tasks: Sequence[Source], size: int, rng: np.random.Generator
    ) -> Iterator[Batch]:
        (memory_rng,) = rng.spawn(1)
        for rows in self._draw_rows(tasks, size, rng):
            memories: tuple[Batch, ...] = ()
            if self.memory:
                memories = (Batch.of(tasks[:-1], self.sample(self.samples, memory_rng)),)
            yield Batch.of(self.pool(tasks), rows, memories=memories)

    def projected(self, gradient: Tensor, old: list[Tensor]) -> Tensor:
        (reference,) = old
        return project(gradient, reference)


def project(gradient: Tensor, reference: Tensor) -> Tensor:
    """Return g − (g · r / r · r) r where g · r < 0 for the old examples' gradient r, and else g."""
    conflict = gradient @ reference
    squared_length = reference @ reference
    share = torch.where((conflict < 0) & (squared_length > 0), conflict / squared_length, 0)
    return gradient - share * reference
