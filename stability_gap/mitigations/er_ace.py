"""Replay with an asymmetric cross-entropy: new examples do not push the old classes down.

Caccia et al., New Insights on Reducing Abrupt Representation Change in Online Continual Learning,
ICLR 2022.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from stability_gap.data.batches import Source
from stability_gap.errors import InputError
from stability_gap.methods.base import Batch, Method
from stability_gap.mitigations.base import Mitigation, MitigationContext
from stability_gap.mitigations.layers import trial_inputs


class ERACE(Mitigation):
    """After the first task, limit the new examples' loss to the classes that occur among them.

    Only replay then sets the new classes against the old ones. Its authors' buffer is a reservoir,
    in which the newest task has its share p of all updates so far. Our buffers hold only tasks that
    have ended, so the new examples stand in for that share: the replayed loss becomes
    (1 − p) · old + p · new, both over all classes.

    Example:
        stability-gap train scenario=split_class method=replay mitigation=er_ace
    """

    needs_old_examples = True

    def __init__(self) -> None:
        self.outputs = 0  # The model's number of them.
        self.updates = 0
        self.newest_share = 0.0

    def check(self, model: nn.Module, method: Method, tasks: Sequence[Source]) -> None:
        classes = {tuple(task.labels.unique().tolist()) for task in tasks}
        if len(classes) == 1 or _has_own_heads(tasks):
            raise InputError("It needs new classes in one head, as in scenario=split_class.")
        self.outputs = model(trial_inputs(tasks)).shape[1]

    def start_update(self, context: MitigationContext) -> None:
        self.newest_share = context.step / max(self.updates, 1)
        self.updates += 1

    def batch(self, batch: Batch, context: MitigationContext) -> Batch:
        """Return the old examples, the new ones as replayed, and the new ones with their mask."""
        size = len(batch.labels)
        new = batch.sizes[-1]
        if context.task == 1 or not new:
            return batch
        old = size - new

        def with_new_twice(rows: Tensor) -> Tensor:
            return torch.cat([rows, rows[old:]])

        weights = batch.weights
        if weights is None:
            weights = torch.full((size,), 1 / size, device=batch.labels.device)
        weights = with_new_twice(weights)
        weights[old:size] = self.newest_share * weights[:old].sum() / new
        weights[:old] *= 1 - self.newest_share

        allowed = batch.labels.new_zeros((size + new, self.outputs), dtype=torch.bool)
        allowed[:size] = True
        allowed[size:, batch.labels[old:].unique()] = True
        if batch.outputs is not None:
            allowed &= with_new_twice(batch.outputs)
        return replace(
            batch,
            inputs=with_new_twice(batch.inputs),
            labels=with_new_twice(batch.labels),
            outputs=allowed,
            weights=weights,
            sizes=(*batch.sizes[:-1], 2 * new),
        )


def _has_own_heads(tasks: Sequence[Source]) -> bool:
    """Say whether each task chooses among its own classes anyway."""
    return all(t.outputs is not None and t.outputs.sum() == len(t.labels.unique()) for t in tasks)
