"""Base classes of the methods that pick some examples to keep at the end of each task."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from stability_gap.data.batches import Rows, Source
from stability_gap.methods.base import Batch, Method, by_task, has_classes
from stability_gap.methods.gradients import current_gradient, gradient_of, set_gradient
from stability_gap.utils.checks import check_int


class MemoryMethod(Method):
    """Keep some examples of each task that has ended, evenly over its classes if it has any.

    Attributes:
        memory: The rows that are kept of each old task.
    """

    joins_late = True

    def __init__(self) -> None:
        self.memory: list[Tensor] = []

    def capacities(self, tasks: int) -> Sequence[int]:
        """Return how many examples each of so many old tasks may keep."""
        raise NotImplementedError

    def end_task(self, model: nn.Module, tasks: Sequence[Source], rng: np.random.Generator) -> None:
        kept = [*self.memory, torch.from_numpy(_balanced_order(tasks[-1], rng))]
        capacities = self.capacities(len(kept))
        self.memory = [rows[:size].clone() for rows, size in zip(kept, capacities, strict=True)]

    def available_rows(self, tasks: Sequence[Source]) -> tuple[Sequence[Source], list[Rows]]:
        kept = [rows.cpu().numpy() for rows in self.memory]
        return tasks, [*kept, np.arange(len(tasks[-1]))]

    def sample(self, size: int, rng: np.random.Generator, replacement: bool = False) -> list[Rows]:
        """Draw up to `size` examples from the memory, as rows of each old task."""
        if not self.memory:
            return []
        sizes = list(map(len, self.memory))
        count = size if replacement else min(size, sum(sizes))
        picks = by_task(np.sort(rng.choice(sum(sizes), count, replace=replacement)), sizes)
        return [rows.cpu().numpy()[pick] for rows, pick in zip(self.memory, picks, strict=True)]


def _balanced_order(task: Source, rng: np.random.Generator) -> Rows:
    """Shuffle the rows so that the classes take turns. Any first n rows are then balanced."""
    shuffled = rng.permutation(len(task))
    if not has_classes([task]):
        return shuffled
    labels = task.class_labels().numpy()[shuffled]
    turn = np.empty(len(labels), np.intp)
    for label in np.unique(labels):
        turn[labels == label] = np.arange(np.count_nonzero(labels == label))
    return shuffled[np.argsort(turn, kind="stable")]


class ProjectingMethod(MemoryMethod):
    """Keep `per_task` examples of each task, and project the gradient against theirs."""

    def __init__(self, per_task: int) -> None:
        super().__init__()
        self.per_task = check_int("method.per_task", per_task, 1)

    def capacities(self, tasks: int) -> Sequence[int]:
        return [self.per_task] * tasks

    def projected(self, gradient: Tensor, old: list[Tensor]) -> Tensor:
        """Return the gradient to descend on. `old` has that of each of the batch's `memories`."""
        raise NotImplementedError

    def backward(self, model: nn.Module, batch: Batch) -> Tensor:
        loss = super().backward(model, batch)
        if batch.memories:
            gradient, used = current_gradient(model)
            old = [gradient_of(memory, model)[1] for memory in batch.memories]
            set_gradient(model, self.projected(gradient, old), used)
        return loss
