"""Remedies that act on the head, the linear layer that gives the model's outputs.

Harun and Kanan, Overcoming the Stability Gap in Continual Learning, TMLR 2024, start the new rows
from class means and freeze the old ones. The warm-up is from the code of Łapacz, Marczak,
Szatkowski and Trzciński, Exploring the Stability Gap in Continual Learning: The Role of the
Classification Head, WACV 2025.
"""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from stability_gap.data.batches import Source
from stability_gap.errors import InputError
from stability_gap.methods.base import (
    Batch,
    Method,
    classes_of,
    require_classes,
    require_new_classes,
)
from stability_gap.mitigations.base import Mitigation, MitigationContext
from stability_gap.mitigations.layers import check_plain_head, head_inputs, select, trial_inputs
from stability_gap.models.inspection import examples_per_pass, head
from stability_gap.objectives.base import Inputs
from stability_gap.utils.checks import check_int


class HeadStart(Mitigation):
    """At each switch, set each new class's row to the mean of its unit-length features.

    Example:
        stability-gap train scenario=split_class method=replay mitigation=head_start
    """

    order = 0  # Other mitigations then see the new rows.

    def check(self, model: nn.Module, method: Method, tasks: Sequence[Source]) -> None:
        require_new_classes(tasks)
        _check_rows_train(model, tasks)

    def start_update(self, context: MitigationContext) -> None:
        if not context.tasks:
            raise InputError("In your own loop, call init_from_class_means at each switch instead.")
        if context.task == 1 or context.step > 0:
            return
        *old, newest = context.tasks
        rows = np.flatnonzero(~np.isin(newest.class_labels(), classes_of(old)))
        size = examples_per_pass(context.model, newest, 256)
        batches = (Batch.of([newest], [rows[i : i + size]]) for i in range(0, len(rows), size))
        init_from_class_means(context.model, ((batch.inputs, batch.labels) for batch in batches))


@torch.no_grad()
def init_from_class_means(model: nn.Module, batches: Iterable[tuple[Inputs, Tensor]]) -> None:
    """Set the head's row of each class in `batches` to the mean of its unit-length features.

    The other rows and the bias stay as they are.

    Args:
        model: A classifier whose outputs come from a linear layer.
        batches: Pairs of inputs and labels of the new classes, such as a `DataLoader` gives.

    Example:
        init_from_class_means(model, new_loader)  # At the switch, before the first update.
    """
    device = next(model.parameters()).device
    moved = ((select(inputs, slice(None), device), labels.to(device)) for inputs, labels in batches)
    first = next(moved, None)
    if first is None:
        return
    check_plain_head(model, first[0])  # It also finds the head.
    weight = head(model).weight
    sums = torch.zeros_like(weight, dtype=torch.promote_types(weight.dtype, torch.float32))
    counts = sums.new_zeros(len(weight))
    for inputs, labels in chain([first], moved):
        sums.index_add_(0, labels, normalize(head_inputs(model, inputs).to(sums)))
        counts += labels.bincount(minlength=len(weight))
    found = counts > 0
    weight[found] = (sums[found] / counts[found, None]).to(weight)


class FrozenRows(Mitigation):
    """Keep the head's weights and biases of all earlier tasks' classes as they are.

    Their gradient is 0, and after each step they are put back, since momentum and weight decay
    would move them without a gradient.

    Args:
        classes: The classes of each task. Only your own loop has to give them.

    Example:
        stability-gap train scenario=split_class method=replay mitigation=frozen_rows
    """

    def __init__(self, classes: Iterable[Iterable[int]] = ()) -> None:
        self.classes = [[int(label) for label in task] for task in classes]
        self.rows: list[int] = []  # Those that are frozen in this task.
        self.values: list[Tensor] = []  # Their weights and biases before the update.

    def check(self, model: nn.Module, method: Method, tasks: Sequence[Source]) -> None:
        require_classes(tasks)
        _check_rows_train(model, tasks)

    def start_update(self, context: MitigationContext) -> None:
        if context.step == 0:
            self.rows = self._old_classes(context)
        self.values = [p.detach()[self.rows] for p in head(context.model).parameters()]

    def _old_classes(self, context: MitigationContext) -> list[int]:
        if context.tasks and not self.classes:
            return classes_of(context.tasks[:-1])
        old_tasks = context.task - 1
        if len(self.classes) < old_tasks:
            raise InputError(
                f"FrozenRows needs the classes of task {old_tasks}. List each task's, as in "
                "FrozenRows(classes=[[0, 1], [2, 3]])."
            )
        return sorted({label for task in self.classes[:old_tasks] for label in task})

    def edit_gradients(self, context: MitigationContext) -> None:
        for parameter in head(context.model).parameters():
            if parameter.grad is not None:
                parameter.grad[self.rows] = 0

    def end_update(self, context: MitigationContext) -> None:
        for parameter, values in zip(head(context.model).parameters(), self.values, strict=True):
            parameter[self.rows] = values


class HeadWarmup(Mitigation):
    """After each switch, train only the head for some updates.

    The other parameters have no gradient meanwhile, so the optimizer leaves them and their state
    alone. Batch norm's running statistics still follow the batches.

    Args:
        steps: The number of those updates. 0 changes nothing.

    Example:
        stability-gap train mitigation=head_warmup mitigation.head_warmup.steps=20
    """

    def __init__(self, steps: int = 50) -> None:
        self.steps = check_int("mitigation.head_warmup.steps", steps, 0)

    def check(self, model: nn.Module, method: Method, tasks: Sequence[Source]) -> None:
        _check_head_trains(model)

    def edit_gradients(self, context: MitigationContext) -> None:
        if context.task == 1 or context.step >= self.steps:
            return
        _check_head_trains(context.model)
        in_head = set(head(context.model).parameters())
        for parameter in context.model.parameters():
            if parameter not in in_head:
                parameter.grad = None


def _check_rows_train(model: nn.Module, tasks: Sequence[Source]) -> None:
    check_plain_head(model, trial_inputs(tasks))
    _check_head_trains(model)


def _check_head_trains(model: nn.Module) -> None:
    if not any(parameter.requires_grad for parameter in head(model).parameters()):
        raise InputError("It needs a head that trains, and this model's head is frozen.")
