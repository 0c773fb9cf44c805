"""What the methods with a memory of old examples share."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from stability_gap.data.batches import Rows, Source
from stability_gap.data.examples import Examples
from stability_gap.methods.base import Batch, Method, by_task
from stability_gap.methods.gradients import current_gradient, gradient_of, set_gradient
from stability_gap.utils.checks import check_int


class MemoryMethod(Method):
    """`memory[i]` holds the rows that are kept of task i, as balanced by class as they can be."""

    joins_late = True

    def __init__(self) -> None:
        self.memory: list[Tensor] = []

    def capacities(self, tasks: int) -> Sequence[int]:
        """Return how many examples each of so many old tasks may keep."""
        raise NotImplementedError

    def end_task(self, model: nn.Module, tasks: Sequence[Source], rng: np.random.Generator) -> None:
        # The classes take turns in a random order, so every beginning of it is balanced.
        shuffled = rng.permutation(len(tasks[-1]))
        labels = np.zeros(len(shuffled))  # Other sources may have no classes.
        if isinstance(tasks[-1], Examples):
            labels = tasks[-1].labels.cpu().numpy()[shuffled]
        turn = np.empty(len(labels), np.intp)
        for label in np.unique(labels):
            turn[labels == label] = np.arange(np.count_nonzero(labels == label))
        kept = [*self.memory, torch.from_numpy(shuffled[np.argsort(turn, kind="stable")])]
        capacities = self.capacities(len(kept))
        self.memory = [rows[:size].clone() for rows, size in zip(kept, capacities, strict=True)]

    def sample(self, size: int, rng: np.random.Generator, replacement: bool = False) -> list[Rows]:
        """Draw up to `size` examples from the memory, as rows of each old task."""
        if not self.memory:
            return []
        sizes = list(map(len, self.memory))
        count = size if replacement else min(size, sum(sizes))
        picks = by_task(np.sort(rng.choice(sum(sizes), count, replace=replacement)), sizes)
        return [rows.cpu().numpy()[pick] for rows, pick in zip(self.memory, picks, strict=True)]


class ProjectingMethod(MemoryMethod):
    """Keeps `per_task` examples of each task, and projects the gradient against theirs."""

    def __init__(self, per_task: int) -> None:
        super().__init__()
        self.per_task = check_int("method.per_task", per_task, 1)

    def capacities(self, tasks: int) -> Sequence[int]:
        return [self.per_task] * tasks

    def projected(self, gradient: Tensor, old: list[Tensor]) -> Tensor:
        raise NotImplementedError

    def backward(self, model: nn.Module, batch: Batch) -> Tensor:
        loss = super().backward(model, batch)
        if batch.memories:
            gradient, used = current_gradient(model)
            old = [gradient_of(memory, model)[1] for memory in batch.memories]
            set_gradient(model, self.projected(gradient, old), used)
        return loss
