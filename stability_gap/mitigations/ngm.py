"""Noradrenergic gain modulation: a gain on all weights rises while the network is unsure.

Rodriguez-Garcia, Ghosh and Ramaswamy, Noradrenergic-inspired gain modulation attenuates the
stability gap in joint training, arXiv 2507.14056, 2025.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from stability_gap.data.batches import Source
from stability_gap.errors import InputError
from stability_gap.methods.base import Batch, Finetune, Method
from stability_gap.methods.reservoir import DERPlusPlus
from stability_gap.mitigations.base import Mitigation, MitigationContext
from stability_gap.mitigations.layers import (
    check_plain_head,
    matrix_layers,
    run_model,
    trial_inputs,
)
from stability_gap.models.inspection import head
from stability_gap.utils.checks import check_float
from stability_gap.utils.isolation import evaluating


class NGM(Mitigation):
    """Let each linear layer and convolution compute g · Wx + b, in training and in evaluation.

    Before each update, g ← d g + (1 − d) + η H, where H is the mean softmax entropy of the last
    batch. It starts at 1. Batch norm would cancel a gain, so in a model that has it, only the head
    gets one, as in the authors' ResNet. A language model's H is the mean over its tokens.

    Args:
        rate: The factor η. 0 changes nothing.
        decay: The factor d.

    Example:
        stability-gap train mitigation=ngm optimizer.lr=0.01 optimizer.momentum=0
    """

    order = 10
    loss_is_per_example = True

    def __init__(self, rate: float = 0.5, decay: float = 0.9) -> None:
        self.rate = check_float("mitigation.ngm.rate", rate, 0)
        self.decay = check_float("mitigation.ngm.decay", decay, 0, 1)
        self.gain = 1.0
        self.layers: list[str] = []  # The names of those that have the gain.
        self.entropies: list[Tensor] = []  # Of each example in the last batch.

    def check(self, model: nn.Module, method: Method, tasks: Sequence[Source]) -> None:
        if not (method.rehearses or isinstance(method, Finetune)):
            raise InputError("It works only with method=finetune or a method that rehearses.")
        inputs = trial_inputs(tasks)
        layers = matrix_layers(model)
        if any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in model.modules()):
            check_plain_head(model, inputs)
            last = head(model)
            layers = {name: layer for name, layer in layers.items() if layer is last}
        if not layers:
            raise InputError("The model has no linear layer or 2-d convolution.")
        # A LoRA update is the product of two layers, and must get the gain only once.
        self.layers = [name for name in layers if "lora_B" not in name]
        with evaluating(model), self._amplifying(model, 2.0):
            in_training = run_model(model, inputs)
        with evaluating(model):
            self._fold(model, 2.0)
            if not torch.allclose(run_model(model, inputs), in_training, rtol=1e-3, atol=1e-5):
                raise InputError(
                    "It needs layers that are called, and that multiply by their own weights: "
                    "not pruned, parametrised, tied to an embedding, or nn.MultiheadAttention."
                )

    def start_update(self, context: MitigationContext) -> None:
        entropy = float(torch.cat(self.entropies).mean()) if self.entropies else 0.0
        self.gain = 1 + self.decay * (self.gain - 1) + self.rate * entropy
        self.entropies = []

    def loss(self, compute: Callable[[], Tensor], context: MitigationContext) -> Tensor:
        def note_entropy(model: nn.Module, inputs: object, outputs: Tensor) -> None:
            if not context.is_first_pass:
                return
            logits = getattr(outputs, "logits", outputs).detach()
            # DER++ takes its batch in several passes, and its stored logits cover all classes.
            if context.batch and not isinstance(context.method, DERPlusPlus):
                logits = context.batch.allowed(logits)
            self.entropies.append(torch.special.entr(logits.softmax(-1)).sum(-1).flatten())

        model = context.model
        with self._amplifying(model, self.gain), model.register_forward_hook(note_entropy):
            return compute()

    def readout(self, model: nn.Module, examples: Callable[[int], Batch]) -> None:
        self._fold(model, self.gain)

    @contextmanager
    def _amplifying(self, model: nn.Module, gain: float) -> Iterator[None]:
        """Multiply the layers' inputs by the gain, so that the gradient has it too."""
        with ExitStack() as hooks:
            for layer in map(model.get_submodule, self.layers):
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, x: gain * x[0]))
            yield

    def _fold(self, model: nn.Module, gain: float) -> None:
        """Multiply the layers' weights by the gain."""
        layers = matrix_layers(model)
        for weight in {layers[name].weight for name in self.layers}:
            weight.mul_(gain)
