"""Muon for a model's hidden layers, and AdamW for the rest."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from stability_gap.errors import ConfigError, RunWarning
from stability_gap.utils.checks import check_int


class Muon:
    """Train hidden weights by `torch.optim.Muon`, and the head and all vectors by AdamW.

    A weight is a parameter with two or more dimensions, frozen or not. The last one is taken for
    the head. Muon sees a convolution's kernel as a matrix with a row per output channel.

    Args:
        params: The parameters, in the order of `model.parameters()`.
        lr: Muon's learning rate.
        adamw_lr: AdamW's learning rate.
        weight_decay: The decoupled weight decay of both.
        adamw_weights: The positions, among the weights, of those that AdamW trains. Negative ones
            count from the end. Give it if the model has an embedding or several heads, or does not
            register its head last: a tensor does not show which layer it belongs to.
        **more: Further arguments of `torch.optim.Muon`, such as `momentum`.

    Example:
        model = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 3))
        optimizer = Muon(model.parameters(), 0.01, 0.001, 0.01, adamw_weights=[0, -1])
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float,
        adamw_lr: float,
        weight_decay: float,
        *,
        adamw_weights: Sequence[int] = (-1,),
        **more: Any,
    ) -> None:
        parameters = list(params)
        weights = [parameter for parameter in parameters if parameter.ndim >= 2]
        self._adamw_weights = _check_positions(adamw_weights, len(weights))
        hidden = [weight for i, weight in enumerate(weights) if i not in self._adamw_weights]
        if not any(weight.requires_grad for weight in hidden):
            warnings.warn(
                "Muon has no hidden weights to train, so this is AdamW at optimizer.adamw_lr, and "
                "optimizer.lr has no effect. optimizer.adamw_weights=[] gives the head to Muon.",
                RunWarning,
                stacklevel=2,
            )
        # torch's Muon takes only matrices, so each kernel has one as its stand-in. That is a copy,
        # since a channels-last kernel has no such view.
        self.stand_ins = {w: w.detach().flatten(1).clone() for w in hidden if w.ndim > 2}
        matrices = [self.stand_ins.get(weight, weight) for weight in hidden]
        taken = set(hidden)
        others = [parameter for parameter in parameters if parameter not in taken]
        # As a group, a list may be empty.
        self.parts: list[Optimizer] = [
            torch.optim.Muon([{"params": matrices}], lr, weight_decay, **more),
            torch.optim.AdamW([{"params": others}], adamw_lr, weight_decay=weight_decay),
        ]

    @torch.no_grad()
    def step(self) -> None:
        """Update every parameter that has a gradient."""
        muon, adamw = self.parts
        for kernel, matrix in self.stand_ins.items():
            matrix.copy_(kernel.flatten(1))
            matrix.grad = None if kernel.grad is None else kernel.grad.flatten(1)
        with _ProductsInFloat32():
            muon.step()
        for kernel, matrix in self.stand_ins.items():
            kernel.copy_(matrix.reshape(kernel.shape))
        adamw.step()

    def state_dict(self) -> dict[str, Any]:
        """Return the state of both optimizers, and how the weights are shared between them."""
        parts = [part.state_dict() for part in self.parts]
        return {"parts": parts, "adamw_weights": self._adamw_weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned, unless it shared the weights in another way."""
        if state.get("adamw_weights") != self._adamw_weights:
            raise ValueError("This state is of a Muon that gave other weights to AdamW.")
        for part, own in zip(self.parts, state["parts"], strict=True):
            part.load_state_dict(own)


def _check_positions(positions: Sequence[int], count: int) -> list[int]:
    """Return the positions among `count` weights, sorted and counted from the start."""
    key = "optimizer.adamw_weights"
    if isinstance(positions, str) or not isinstance(positions, Sequence):
        raise ConfigError(f"{key} must be a list such as [0,-1], not {positions!r}.")
    if count == 0:
        raise ConfigError("Muon needs a model with weights of two or more dimensions.")
    return sorted({check_int(f"Each of {key}", i, -count, count - 1) % count for i in positions})


class _ProductsInFloat32(TorchFunctionMode):
    """Multiply bfloat16 matrices in float32 on the CPU.

    A CPU without bfloat16 takes many times as long over it. With it, sums are float32 too.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        product = func in (torch.addmm, torch.matmul, Tensor.matmul, Tensor.__matmul__)
        if product and all(a.dtype == torch.bfloat16 and a.is_cpu for a in args):
            return func(*(a.float() for a in args), **(kwargs or {})).bfloat16()
        return func(*args, **(kwargs or {}))
