"""Batches, and the method that all others change: training on the newest task alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from stability_gap.data.examples import Examples, as_inputs, mask_logits

Rows = NDArray[np.intp]


@dataclass(frozen=True)
class Batch:
    inputs: Tensor
    labels: Tensor
    outputs: Tensor | None = None  # [examples, classes]: those that each example may be given.
    weights: Tensor | None = None  # Each example's share of the loss; equal shares if None.
    memories: tuple["Batch", ...] = ()  # Old examples that a method compares the batch with.

    @classmethod
    def of(cls, tasks: Sequence[Examples], rows: Sequence[Rows]) -> Self:
        """The examples `rows[i]` of each `tasks[i]`."""
        device = tasks[0].labels.device
        parts = [(t, torch.from_numpy(r).to(device)) for t, r in zip(tasks, rows, strict=True)]
        outputs = [t.outputs.expand(len(r), -1) for t, r in parts if t.outputs is not None]
        return cls(
            as_inputs(torch.cat([task.take(picks) for task, picks in parts])),
            torch.cat([task.labels.index_select(0, picks) for task, picks in parts]),
            torch.cat(outputs) if outputs else None,
        )

    def allowed(self, logits: Tensor) -> Tensor:
        return mask_logits(logits, self.outputs)

    def loss(self, logits: Tensor) -> Tensor:
        """The cross-entropy."""
        if self.weights is None:
            return cross_entropy(self.allowed(logits), self.labels)
        return cross_entropy(self.allowed(logits), self.labels, reduction="none") @ self.weights


def epochs(examples: int, size: int, rng: np.random.Generator) -> Iterator[Rows]:
    """Sorted batches from endless shuffled epochs, each without its incomplete last batch."""
    while True:
        epoch = rng.permutation(examples)
        for batch in epoch[: examples - examples % size].reshape(-1, size):
            yield np.sort(batch)


def by_task(rows: Rows, sizes: Sequence[int]) -> list[Rows]:
    """Sorted rows of the tasks laid end to end, as rows of each."""
    starts = np.cumsum([0, *sizes])
    cuts = np.searchsorted(rows, starts)
    return [rows[cuts[i] : cuts[i + 1]] - starts[i] for i in range(len(sizes))]


class Method:
    """Subclass this and override what differs. `tasks` are the training sets so far, in order.

    A checkpoint stores the attributes, so they should be tensors, numbers and lists of them.
    """

    first_order_only = True

    def pool(self, tasks: Sequence[Examples]) -> Sequence[Examples]:
        """The tasks that batches are drawn from."""
        return tasks[-1:]

    def batches(
        self, tasks: Sequence[Examples], size: int, rng: np.random.Generator
    ) -> Iterator[Batch]:
        """A batch per update of the newest task, without end. Draw only from `rng`."""
        pool = self.pool(tasks)
        sizes = list(map(len, pool))
        return (Batch.of(pool, by_task(rows, sizes)) for rows in epochs(sum(sizes), size, rng))

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return batch.loss(model(batch.inputs))

    def backward(self, model: nn.Module, batch: Batch) -> Tensor:
        """Leave the gradient in the parameters' empty `grad`, and return the loss.

        An optimizer with a closure calls this several times per update, at different weights.
        """
        loss = self.loss(model, batch)
        loss.backward()
        return loss

    def end_task(
        self, model: nn.Module, tasks: Sequence[Examples], rng: np.random.Generator
    ) -> None:
        """Called at each switch, when `tasks[-1]` has just been trained."""

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Finetune(Method):
    """Train on the newest task alone. Nothing protects the old ones."""

    first_order_only = True
