"""Neuronal decay: penalise the hidden activations, which leaves units free for later tasks.

Zhankov, 2025, github.com/zkkv/neuronal-decay.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stability_gap.data.batches import Source
from stability_gap.errors import InputError
from stability_gap.methods.base import Method
from stability_gap.mitigations.base import Mitigation, MitigationContext
from stability_gap.mitigations.layers import run_model, trial_inputs
from stability_gap.utils.checks import check_float

ACTIVATIONS = ("relu", "leaky_relu", "elu", "gelu", "silu", "tanh", "sigmoid")
# Their activation layers may be made of several functions, as GPT-2's GELU is of tanh.
_LIBRARIES = ("transformers.activations", "timm.layers.activations")


class NeuronalDecay(Mitigation):
    """Add λ · Σ a² to the loss, summed over the batch and the outputs a of all activations.

    Args:
        strength: The factor λ. 0 changes nothing.

    Example:
        stability-gap train mitigation=neuronal_decay
    """

    loss_is_per_example = True

    def __init__(self, strength: float = 1e-5) -> None:
        self.strength = check_float("mitigation.neuronal_decay.strength", strength, 0)

    def check(self, model: nn.Module, method: Method, tasks: Sequence[Source]) -> None:
        _, squares = _with_squares(model, lambda: run_model(model, trial_inputs(tasks)))
        if not squares:
            raise InputError(
                f"It finds none of the activations {', '.join(ACTIVATIONS)} in or after the "
                "layers that train."
            )

    def loss(self, compute: Callable[[], Tensor], context: MitigationContext) -> Tensor:
        loss, squares = _with_squares(context.model, compute)
        return loss + self.strength * sum(squares)


def _with_squares(model: nn.Module, compute: Callable[[], Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Return the result of `compute`, and the sum of the squared outputs of each activation."""
    with ExitStack() as stack:
        found = stack.enter_context(_SquaredActivations())
        for layer in model.modules():
            if type(layer).__module__ in _LIBRARIES:
                stack.enter_context(layer.register_forward_pre_hook(found.enter_layer))
                stack.enter_context(layer.register_forward_hook(found.leave_layer))
        return compute(), found.sums


class _SquaredActivations(TorchFunctionMode):
    """Sum the squares of each activation's outputs, be it called as a layer or as a function."""

    def __init__(self) -> None:
        self.sums: list[Tensor] = []
        self._is_in_layer = False

    def enter_layer(self, layer: nn.Module, inputs: Any) -> None:
        self._is_in_layer = True

    def leave_layer(self, layer: nn.Module, inputs: Any, outputs: Tensor) -> None:
        self._is_in_layer = False
        self._add(outputs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_activation = getattr(func, "__name__", "").removesuffix("_") in ACTIVATIONS
        if is_activation and not self._is_in_layer:
            self._add(result)
        return result

    def _add(self, outputs: Tensor) -> None:
        if outputs.requires_grad:  # Not so in a teacher's pass, or below all that trains.
            precise = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
            self.sums.append(precise.square().sum())
