"""Serve optimizers that evaluate the loss themselves, such as SAM and L-BFGS."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stability_gap.optimizers.moments import kind
from stability_gap.utils.isolation import get_rng_state, set_rng_state

# These accept a closure, and need none.
_ONE_PASS = ("pytorch_optimizer.Lion", "pytorch_optimizer.SOAP", "schedulefree.AdamWScheduleFree")


def takes_closure(optimizer: Any) -> bool:
    """Say whether a step gets a closure. An unknown class that accepts one may well need it."""
    name = kind(optimizer)
    if name in _ONE_PASS or (name.startswith("torch.") and name != "torch.LBFGS"):
        return False
    return "closure" in inspect.signature(optimizer.step).parameters


def step_with_closure(optimizer: Any, model: nn.Module, gradient: Callable[[], Tensor]) -> Tensor:
    """Take a step with a closure, and return the loss.

    SAM expects a gradient before its step, while others ask the closure for the first one too. Both
    get theirs, at the cost of one pass. Later passes draw the first one's dropout masks, and leave
    batch norm's statistics as the first one left them.
    """
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    rng = get_rng_state(parameter.device for parameter in parameters)
    loss = gradient().detach()
    buffers = [buffer.clone() for buffer in model.buffers()]

    def weights_and_gradients() -> list[Tensor]:
        return [*parameters, *(p.grad for p in parameters if p.grad is not None)]

    first = [tensor.detach().clone() for tensor in weights_and_gradients()]

    def closure() -> Tensor:
        now = weights_and_gradients()
        if len(now) == len(first) and all(map(torch.equal, now, first)):
            return loss  # Nothing has changed since the first pass.
        set_rng_state(rng)
        with torch.enable_grad():
            again = gradient().detach()
        for buffer, kept in zip(model.buffers(), buffers, strict=True):
            buffer.copy_(kept)
        return again

    optimizer.step(closure=closure)
    return loss
