"""Weigh the new task against the old ones.

A curriculum lets the new task in slowly: the loss is old + λ · new, with λ rising from 0 at each
switch. With balanced gradients, the old and the new examples pull equally hard.

Reuss, Walking the Valley: Mitigating the Stability Gap in Continual Learning, bachelor's thesis,
University of Groningen.
"""

from dataclasses import replace

from torch.nn.functional import normalize

from stability_gap.mitigations.base import Gradients, Mitigation, MitigationContext
from stability_gap.utils.checks import check_float, check_int


class Curriculum(Mitigation):
    """Take λ = min(t / `steps`, 1), where t is 0 at a task's first update.

    Args:
        steps: The updates until the new task has its whole weight. 0 changes nothing.

    Example:
        stability-gap train mitigation=curriculum mitigation.curriculum.steps=50
    """

    order = 10
    needs_old_examples = True

    def __init__(self, steps: int = 100) -> None:
        self.steps = check_int("mitigation.curriculum.steps", steps, 0)

    def combines(self, context: MitigationContext) -> bool:
        return context.step < self.steps

    def combine(self, gradients: Gradients, context: MitigationContext) -> Gradients:
        return replace(gradients, new_weight=context.step / self.steps)


class AdaptiveCurriculum(Mitigation):
    """Take λ = r, clipped to [`floor`, 1], where r is a moving average of ‖g_old‖ / ‖g_new‖.

    Args:
        floor: The least λ. 1 changes nothing.
        momentum: The decay of the average, which starts from 0 at each switch.

    Example:
        stability-gap train mitigation=adaptive_curriculum
    """

    order = 10
    needs_old_examples = True

    def __init__(self, floor: float = 0.0, momentum: float = 0.95) -> None:
        self.floor = check_float("mitigation.adaptive_curriculum.floor", floor, 0, 1)
        self.momentum = check_float("mitigation.adaptive_curriculum.momentum", momentum, 0, 1)
        self.ratio = 0.0

    def start_update(self, context: MitigationContext) -> None:
        if context.step == 0:
            self.ratio = 0.0

    def combine(self, gradients: Gradients, context: MitigationContext) -> Gradients:
        length = gradients.new.norm()
        if context.is_first_pass and length > 0:
            ratio = float(gradients.old.norm() / (length + 1e-8))
            self.ratio = self.momentum * self.ratio + (1 - self.momentum) * ratio
        return replace(gradients, new_weight=max(min(self.ratio, 1.0), self.floor))


class Balanced(Mitigation):
    """Normalise both parts of the gradient, add them, and normalise the sum.

    Example:
        stability-gap train mitigation=balanced
    """

    order = 20
    needs_old_examples = True

    def combine(self, gradients: Gradients, context: MitigationContext) -> Gradients:
        old = normalize(gradients.old, dim=0)
        new = normalize(gradients.new, dim=0)
        length = replace(gradients, old=old, new=new).total.norm().clamp(min=1e-12)
        return replace(gradients, old=old / length, new=new / length)
