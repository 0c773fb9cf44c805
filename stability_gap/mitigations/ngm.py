"""Noradrenergic gain modulation: a gain on all weights rises while the network is unsure.

Rodriguez-Garcia, Ghosh and Ramaswamy, Noradrenergic-inspired gain modulation attenuates the
stability gap in joint training, arXiv 2507.14056, 2025.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from stability_gap.data.examples import Examples
from stability_gap.errors import InputError
from stability_gap.methods.base import Batch, Finetune, Method
from stability_gap.mitigations.base import Mitigation, MitigationContext
from stability_gap.mitigations.layers import weighted_layers
from stability_gap.utils.checks import check_float


class NGM(Mitigation):
    """Let each linear layer and convolution compute g · Wx + b, in training and in evaluation.

    Before each update, g ← d g + (1 − d) + η H, where H is the mean softmax entropy of the last
    batch. It starts at 1.

    Args:
        rate: The factor η. 0 changes nothing.
        decay: The factor d.

    Example:
        python -m stability_gap.train mitigation=ngm optimizer.lr=0.01 optimizer.momentum=0
    """

    order = 10
    loss_is_per_example = True

    def __init__(self, rate: float = 0.5, decay: float = 0.9) -> None:
        self.rate = check_float("mitigation.ngm.rate", rate, 0)
        self.decay = check_float("mitigation.ngm.decay", decay, 0, 1)
        self.gain = 1.0
        self.entropies: list[Tensor] = []  # Of each example in the last batch.

    def check(self, model: nn.Module, method: Method, tasks: Sequence[Examples]) -> None:
        if not (method.rehearses or isinstance(method, Finetune)):
            raise InputError("It needs joint, replay or finetune. Others miss the gain.")
        if not weighted_layers(model):
            raise InputError("The model has no linear layer or 2-d convolution.")

    def start_update(self, context: MitigationContext) -> None:
        entropy = float(torch.cat(self.entropies).mean()) if self.entropies else 0.0
        self.gain = 1 + self.decay * (self.gain - 1) + self.rate * entropy
        self.entropies = []

    def loss(self, compute: Callable[[], Tensor], context: MitigationContext) -> Tensor:
        with ExitStack() as hooks:
            for layer in weighted_layers(context.model).values():
                hooks.enter_context(layer.register_forward_pre_hook(self._amplify))
            if context.is_first_pass:
                hooks.enter_context(context.model.register_forward_hook(self._note_entropy))
            return compute()

    def readout(self, model: nn.Module, examples: Callable[[int], Batch]) -> None:
        for weight in {layer.weight for layer in weighted_layers(model).values()}:
            weight.mul_(self.gain)

    def _amplify(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        return self.gain * inputs[0]

    def _note_entropy(self, model: nn.Module, inputs: tuple[Tensor, ...], logits: Tensor) -> None:
        self.entropies.append(torch.special.entr(logits.detach().softmax(1)).sum(1))
