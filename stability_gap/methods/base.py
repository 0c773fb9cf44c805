"""The base class of all methods, which trains on the newest task alone."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from stability_gap.data.batches import Batch, Rows, Source
from stability_gap.errors import InputError
from stability_gap.methods.gradients import parts
from stability_gap.objectives.classification import Classification


def epochs(examples: int, size: int, rng: np.random.Generator) -> Iterator[Rows]:
    """Yield sorted batches from endless shuffled epochs, each without its incomplete last batch."""
    while True:
        epoch = rng.permutation(examples)
        for batch in epoch[: examples - examples % size].reshape(-1, size):
            yield np.sort(batch)


def by_task(rows: Rows, sizes: Sequence[int]) -> list[Rows]:
    """Split sorted rows of the tasks laid end to end into rows of each."""
    starts = np.cumsum([0, *sizes])
    cuts = np.searchsorted(rows, starts)
    return [rows[cuts[i] : cuts[i + 1]] - starts[i] for i in range(len(sizes))]


def has_classes(tasks: Sequence[Source]) -> bool:
    """Say whether each example has one class. A run's tasks all have the same objective."""
    return isinstance(tasks[0].objective, Classification)


def require_classes(tasks: Sequence[Source], subject: str = "It") -> None:
    """Refuse data without classes, such as text, for the method or mitigation `subject`."""
    if not has_classes(tasks):
        raise InputError(f"{subject} needs a class per example, and these data have none.")


def require_new_classes(tasks: Sequence[Source]) -> None:
    """Refuse tasks that bring no new class, unless they are a control, which repeats one task."""
    require_classes(tasks)
    if classes_of(tasks) != classes_of(tasks[:1]):
        return
    is_control = len(tasks) > 1 and tasks[0].digest() == tasks[-1].digest()
    if not is_control:
        raise InputError("It needs tasks that bring new classes, as in scenario=split_class.")


def classes_of(tasks: Sequence[Source]) -> list[int]:
    """Return the classes that occur in any of the tasks, in order."""
    return sorted({label for task in tasks for label in task.class_labels().unique().tolist()})


def own_head(task: Source) -> list[int] | None:
    """Return the classes that a task chooses among, or None if it chooses among all."""
    outputs = Batch.of([task], [np.arange(1)]).outputs
    return None if outputs is None else outputs[0].nonzero()[:, 0].tolist()


class Method:
    """A way to learn tasks in turn. This one fine-tunes: subclass it, and override what differs.

    `tasks` are always the training sets so far, in order. A checkpoint stores the attributes, so
    they should be tensors, numbers and lists of them.

    Attributes:
        first_order_only: Set it in a class that takes no second derivatives and leaves the model's
            layers alone, to train through the quicker sparse pass. It is not inherited.
        rehearses: Set it in a class whose batches are `Batch.of` old tasks and, last, the newest.
            Most mitigations need that.
        joins_late: Set it in a class whose `end_task` needs no weights but the present ones. A
            branch can then bring the method in after several tasks.

    Example:
        class Penalised(Method):
            def loss(self, model, batch):
                logits = model(batch.inputs)
                return batch.loss(logits) + 0.01 * logits.square().mean()
    """

    first_order_only = True
    rehearses = False
    joins_late = False

    def check(self, tasks: Sequence[Source]) -> None:
        """Raise `InputError` before training if the method does not fit the run's training sets."""

    def pool(self, tasks: Sequence[Source]) -> Sequence[Source]:
        """Return the tasks that batches are drawn from."""
        return tasks[-1:]

    def available_rows(self, tasks: Sequence[Source]) -> tuple[Sequence[Source], list[Rows]]:
        """Return the tasks that the method may still use, and its rows of each.

        Mitigations take their old examples from these.
        """
        pool = self.pool(tasks)
        return pool, [np.arange(len(task)) for task in pool]

    def batches(
        self, tasks: Sequence[Source], size: int, rng: np.random.Generator
    ) -> Iterator[Batch]:
        """Yield a batch of `size` per update of the newest task, without end, drawn by `rng`."""
        pool = self.pool(tasks)
        return (Batch.of(pool, rows) for rows in self._draw_rows(tasks, size, rng))

    def _draw_rows(
        self, tasks: Sequence[Source], size: int, rng: np.random.Generator
    ) -> Iterator[list[Rows]]:
        """Yield each update's rows of each task in the pool, from shuffled epochs."""
        sizes = list(map(len, self.pool(tasks)))
        return (by_task(rows, sizes) for rows in epochs(sum(sizes), size, rng))

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the loss that an update descends on."""
        return batch.mean(batch.objective.loss(model, batch))

    def backward(self, model: nn.Module, batch: Batch) -> Tensor:
        """Leave the gradient in the parameters' empty `grad`, and return the loss.

        An optimizer with a closure calls this several times per update, at different weights.
        Under `accumulate`, `loss` gets one part of the batch at a time.
        """
        losses = []
        for share, part in parts(batch):
            loss = self.loss(model, part)
            if share < 1:
                loss = share * loss
            loss.backward()
            losses.append(loss.detach())
        return sum(losses[1:], losses[0])

    def end_task(self, model: nn.Module, tasks: Sequence[Source], rng: np.random.Generator) -> None:
        """Act at a switch, when `tasks[-1]` has just been trained."""

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Finetune(Method):
    """Train on the newest task alone. Nothing protects the old ones.

    Example:
        stability-gap train method=finetune
    """

    first_order_only = True
