"""Balanced gradients: the old and the new examples pull equally hard.

Reuss, Walking the Valley: Mitigating the Stability Gap in Continual Learning, bachelor's thesis,
University of Groningen.
"""

from dataclasses import replace

from torch.nn.functional import normalize

from stability_gap.mitigations.base import Gradients, Mitigation, MitigationContext


class Balanced(Mitigation):
    """Normalise both parts of the gradient, add them, and normalise the sum.

    Example:
        stability-gap train mitigation=balanced
    """

    order = 20
    needs_old_examples = True

    def combine(self, gradients: Gradients, context: MitigationContext) -> Gradients:
        old, new = normalize(gradients.old, dim=0), normalize(gradients.new, dim=0)
        length = replace(gradients, old=old, new=new).total.norm().clamp(min=1e-12)
        return replace(gradients, old=old / length, new=new / length)
