"""Neuronal decay: penalise the hidden activations, which leaves units free for later tasks.

Zhankov, 2025, github.com/zkkv/neuronal-decay.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stability_gap.data.batches import Source
from stability_gap.errors import InputError
from stability_gap.methods.base import Method
from stability_gap.mitigations.base import Mitigation, MitigationContext
from stability_gap.mitigations.layers import trial_inputs
from stability_gap.utils.checks import check_float

ACTIVATIONS = ("relu", "leaky_relu", "elu", "gelu", "silu", "tanh", "sigmoid")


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
        with _SquaredActivations() as found:
            model(trial_inputs(tasks))
        if not found.sums:
            raise InputError(f"It finds none of the activations {', '.join(ACTIVATIONS)}.")

    def loss(self, compute: Callable[[], Tensor], context: MitigationContext) -> Tensor:
        with _SquaredActivations() as found:
            loss = compute()
        return loss + self.strength * sum(found.sums)


class _SquaredActivations(TorchFunctionMode):
    """Sum the squares of each activation's outputs, be it called as a layer or as a function."""

    def __init__(self) -> None:
        self.sums: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_activation = getattr(func, "__name__", "").removesuffix("_") in ACTIVATIONS
        if is_activation and result.requires_grad:  # Not so in a teacher's pass.
            self.sums.append(result.square().sum())
        return result
