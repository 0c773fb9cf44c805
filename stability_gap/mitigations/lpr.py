"""Layerwise proximal replay: damp the directions in which a layer's outputs on old data change.

Yoo, Liu, Wood and Pleiss, Layerwise Proximal Replay: A Proximal Point Method for Online Continual
Learning, ICML 2024.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from stability_gap.data.examples import Examples
from stability_gap.methods.base import Method
from stability_gap.methods.gradients import trained
from stability_gap.mitigations.base import Gradients, Mitigation, MitigationContext
from stability_gap.mitigations.layers import input_moments, is_transposed, some_inputs, trained_of
from stability_gap.utils.checks import check_bool, check_float, check_int


class LPR(Mitigation):
    """Replace each layer's gradient G by G (I + ω ZᵀZ / n)⁻¹.

    Z holds the layer's inputs on n old examples, and a column of ones for the bias. It acts on
    linear layers, GPT-2's `Conv1D` among them, and on 2-d convolutions, whose rows of Z are their
    patches. Z is also estimated anew when a parameter is frozen or unfrozen.

    Args:
        strength: The factor ω. 0 changes nothing.
        samples: The number n.
        every: The updates between two estimates of Z.
        only_new: Whether to leave the old examples' part of the gradient as it is.
        fade: If given, ω falls linearly to 0 over so many updates of each task. An estimate keeps
            the ω of its own update until the next one.

    Example:
        stability-gap train mitigation=lpr mitigation.lpr.strength=4
    """

    order = 30
    needs_old_examples = True

    def __init__(
        self,
        strength: float = 1.0,
        samples: int = 1000,
        every: int = 30,
        only_new: bool = False,
        fade: int | None = None,
    ) -> None:
        self.strength = check_float("mitigation.lpr.strength", strength, 0)
        self.samples = check_int("mitigation.lpr.samples", samples, 1)
        self.every = check_int("mitigation.lpr.every", every, 1)
        self.only_new = check_bool("mitigation.lpr.only_new", only_new)
        self.fade = None if fade is None else check_int("mitigation.lpr.fade", fade, 1)
        self.inverses: dict[str, Tensor] = {}  # By the names of the layers.
        self.trained: list[str] | None = None  # The parameters' names, as of the last update.

    def check(self, model: nn.Module, method: Method, tasks: Sequence[Examples]) -> None:
        input_moments(model, some_inputs(tasks))

    def start_update(self, context: MitigationContext) -> None:
        strength = self.strength * (1 - context.step / self.fade if self.fade else 1)
        names = [name for name, p in context.model.named_parameters() if p.requires_grad]
        trains_others = self.trained not in (None, names)
        self.trained = names
        if context.task == 1 or strength <= 0:
            self.inverses = {}
        elif context.step % self.every == 0 or trains_others:
            moments = input_moments(context.model, context.old_inputs(self.samples))
            self.inverses = {name: _inverse(strength * m) for name, m in moments.items()}

    def combines(self, context: MitigationContext) -> bool:
        return self.only_new and bool(self.inverses)

    def combine(self, gradients: Gradients, context: MitigationContext) -> Gradients:
        return replace(gradients, new=self._precondition(gradients.new, context.model))

    def transform(self, gradient: Tensor, context: MitigationContext) -> Tensor:
        if self.only_new or not self.inverses:
            return gradient
        return self._precondition(gradient, context.model)

    def _precondition(self, gradient: Tensor, model: nn.Module) -> Tensor:
        result = gradient.clone()
        parameters = trained(model)
        parts = result.split([parameter.numel() for parameter in parameters])
        views: dict[Tensor, Tensor] = dict(zip(parameters, parts, strict=True))
        for name, inverse in self.inverses.items():
            layer = model.get_submodule(name)
            blocks = [views[p].view(len(p), -1) for p in trained_of(layer)]
            if is_transposed(layer):
                blocks[0] = blocks[0].T
            damped = torch.cat(blocks, 1) @ inverse.to(gradient)
            widths = [block.shape[1] for block in blocks]
            for block, values in zip(blocks, damped.split(widths, 1), strict=True):
                block.copy_(values)
        return result


def _inverse(matrix: Tensor) -> Tensor:
    """Return (I + matrix)⁻¹. The weights of a diverged run give NaN, and no error."""
    identity = torch.eye(len(matrix), dtype=torch.float64)
    return torch.linalg.inv_ex(identity + matrix.cpu().double()).inverse.to(matrix).contiguous()
