"""Replay with an asymmetric cross-entropy: new examples do not push the old classes down.

Caccia et al., New Insights on Reducing Abrupt Representation Change in Online Continual Learning,
ICLR 2022.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from stability_gap.data.examples import Examples
from stability_gap.errors import InputError
from stability_gap.methods.base import Batch, Method
from stability_gap.mitigations.base import Mitigation, MitigationContext
from stability_gap.mitigations.layers import some_inputs


class ERACE(Mitigation):
    """After the first task, limit the new examples' loss to the classes that occur among them.

    Its authors' buffer also holds the newest task, and ours does not. So here the newest classes
    never learn to win over the old ones until the next task.

    Example:
        stability-gap train scenario=split_class method=replay mitigation=er_ace
    """

    needs_old_examples = True

    def __init__(self) -> None:
        self.outputs = 0  # The model's number of them.

    def check(self, model: nn.Module, method: Method, tasks: Sequence[Examples]) -> None:
        classes = {tuple(task.labels.unique().tolist()) for task in tasks}
        if len(classes) == 1 or _has_own_heads(tasks):
            raise InputError("It needs new classes in one head, as in scenario=split_class.")
        self.outputs = model(some_inputs(tasks)).shape[1]

    def batch(self, batch: Batch, context: MitigationContext) -> Batch:
        if context.task == 1:
            return batch
        old = sum(batch.sizes[:-1])
        allowed = batch.labels.new_ones((len(batch.labels), self.outputs), dtype=torch.bool)
        allowed[old:] = False
        allowed[old:, batch.labels[old:].unique()] = True
        return replace(batch, outputs=allowed if batch.outputs is None else allowed & batch.outputs)


def _has_own_heads(tasks: Sequence[Examples]) -> bool:
    """Say whether each task chooses among its own classes anyway."""
    return all(t.outputs is not None and t.outputs.sum() == len(t.labels.unique()) for t in tasks)
