"""Optimizers that are made of others."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stability_gap.optimizers.muon import Muon


def sam(params: Iterable[Tensor], lr: float, momentum: float, rho: float, **more: Any) -> Optimizer:
    """Build sharpness-aware minimisation (Foret et al., ICLR 2021) around SGD.

    Args:
        params: The model's parameters.
        lr: SGD's learning rate.
        momentum: SGD's momentum.
        rho: How far uphill the gradient is taken.
        **more: Further arguments of `pytorch_optimizer.SAM` or of SGD.

    Example:
        optimizer = sam(model.parameters(), lr=0.1, momentum=0.9, rho=0.05)
    """
    from pytorch_optimizer import SAM  # Slow to import.

    return SAM(params, torch.optim.SGD, rho=rho, lr=lr, momentum=momentum, **more)


def leaves(optimizer: Any) -> list[Optimizer]:
    """Return the optimizers that hold the state and the learning rates."""
    if isinstance(optimizer, Muon):
        return optimizer.parts
    inner = getattr(optimizer, "base_optimizer", None)
    return [inner if isinstance(inner, Optimizer) else optimizer]
