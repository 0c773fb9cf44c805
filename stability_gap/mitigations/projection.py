"""Replay whose gradient is projected so that, to first order, it raises no old loss.

Hess, Tuytelaars and van de Ven, Two Complementary Perspectives to Continual Learning: Ask Not Only
What to Optimize, But Also How, 1st ContinualAI Unconference, PMLR 249, 2024.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from stability_gap.data.batches import Source
from stability_gap.errors import InputError
from stability_gap.methods import agem, gem
from stability_gap.methods.base import Batch, Method
from stability_gap.methods.replay import Replay
from stability_gap.mitigations.base import Gradients, Mitigation, MitigationContext
from stability_gap.utils.checks import check_bool, check_choice, check_float


class Projection(Mitigation):
    """Project the gradient of (1/t) · new + (1 − 1/t) · old during task t.

    Args:
        rule: "agem" has one constraint for all old examples of the batch, "gem" one per old task.
        margin: Under "gem", the least share of each old task's gradient in a projection.
        reweight: False keeps the method's own shares of old and new.

    Example:
        stability-gap train method=replay mitigation=projection
    """

    order = 40
    needs_old_examples = True

    def __init__(self, rule: str = "agem", margin: float = 0.5, reweight: bool = True) -> None:
        self.rule = check_choice("mitigation.projection.rule", rule, "agem", "gem")
        self.margin = check_float("mitigation.projection.margin", margin, 0)
        self.reweight = check_bool("mitigation.projection.reweight", reweight)
        self.needs_each_old_task = rule == "gem"

    def check(self, model: nn.Module, method: Method, tasks: Sequence[Source]) -> None:
        if isinstance(method, Replay) and method.alpha == 1 and not self.reweight:
            raise InputError(
                "Under method.alpha=1, old examples give no gradient. Use method=agem."
            )

    def batch(self, batch: Batch, context: MitigationContext) -> Batch:
        old = sum(batch.sizes[:-1])
        new = batch.sizes[-1]
        if not (self.reweight and old and new):
            return batch
        weights = batch.weights
        if weights is None:
            weights = torch.ones(old + new, device=batch.labels.device)
        old_weights = _scaled_to(weights[:old], 1 - 1 / context.task)
        new_weights = _scaled_to(weights[old:], 1 / context.task)
        return replace(batch, weights=torch.cat([old_weights, new_weights]))

    def combine(self, gradients: Gradients, context: MitigationContext) -> Gradients:
        total = gradients.total
        if self.rule == "gem":
            projected = gem.project(total, torch.stack(gradients.old_tasks), self.margin)
        else:
            projected = agem.project(total, gradients.old)
        return replace(gradients, old=gradients.old + (projected - total))


def _scaled_to(weights: Tensor, total: float) -> Tensor:
    """Keep the weights' ratios, and let them add up to `total`. If all are 0, they count alike."""
    ratios = (weights / weights.max()).nan_to_num(1).cpu().double()
    return (total * ratios / ratios.sum()).to(weights)
