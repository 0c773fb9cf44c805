"""Replay with an asymmetric cross-entropy: new examples do not push the old classes down.

Caccia et al., New Insights on Reducing Abrupt Representation Change in Online Continual Learning,
ICLR 2022.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from stability_gap.data.batches import Source
from stability_gap.errors import InputError
from stability_gap.methods.base import Batch, Method, classes_of, own_head, require_new_classes
from stability_gap.methods.reservoir import INCOMING
from stability_gap.mitigations.base import Mitigation, MitigationContext
from stability_gap.mitigations.layers import run_model, trial_inputs


class ERACE(Mitigation):
    """After the first task, limit the incoming examples' loss to the classes among them.

    Only replay then sets the new classes against the old ones. Its authors' buffer is a reservoir,
    in which the newest task has its share p of all updates so far. Under a method without one, the
    new examples stand in for that share: the replayed loss becomes (1 − p) · old + p · new, both
    over all classes.

    Example:
        stability-gap train scenario=split_class method=reservoir mitigation=er_ace
    """

    needs_old_examples = True

    def __init__(self) -> None:
        self.outputs = 0  # The model's number of logits.
        self.updates = 0  # Before this one, in all tasks.

    def check(self, model: nn.Module, method: Method, tasks: Sequence[Source]) -> None:
        require_new_classes(tasks)
        if all(own_head(task) == classes_of([task]) for task in tasks):
            raise InputError("It needs new classes in one head, as in scenario=split_class.")
        self.outputs = run_model(model, trial_inputs(tasks)).shape[1]

    def batch(self, batch: Batch, context: MitigationContext) -> Batch:
        size = len(batch.labels)
        if not self.updates:  # A branch's trunk has made some. Tasks in the past count as a pass.
            one_pass = math.ceil(sum(map(len, context.tasks[:-1])) / size)
            self.updates = context.task_start or one_pass
        newest_share = context.step / max(self.updates, 1)
        self.updates += 1
        if context.task == 1 or not batch.sizes[-1]:
            return batch

        if "role" in batch.extras:
            is_incoming = batch.extras["role"] == INCOMING
        else:
            batch = _with_new_replayed(batch, newest_share)
            is_incoming = torch.arange(len(batch.labels)) >= size
        is_incoming = is_incoming.to(batch.labels.device)
        classes = torch.arange(self.outputs, device=batch.labels.device)
        allowed = torch.isin(classes, batch.labels[is_incoming]) | ~is_incoming[:, None]
        if batch.outputs is not None:
            allowed &= batch.outputs
        return replace(batch, outputs=allowed)


def _with_new_replayed(batch: Batch, share: float) -> Batch:
    """Return the old examples, the new ones with `share` of the old weight, and the new again."""
    size = len(batch.labels)
    new = batch.sizes[-1]
    old = size - new
    longer = batch.select(np.r_[:size, old:size])
    if longer.weights is None:
        weights = torch.full((size + new,), 1 / size, device=batch.labels.device)
    else:
        weights = longer.weights.clone()
    weights[old:size] = share * weights[:old].sum() / new
    weights[:old] *= 1 - share
    return replace(longer, weights=weights, sizes=(*batch.sizes[:-1], 2 * new))
