"""Optimizers that are made of others, and the groups of parameters within them."""

from collections.abc import Iterable, Mapping
from itertools import groupby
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


def sgd_with_plain_head(params: Iterable[Tensor], lr: float, momentum: float) -> Optimizer:
    """Build SGD without momentum in the head, as Rodriguez-Garcia et al. train their ResNet.

    Args:
        params: The model's parameters. The head is the last matrix, and what follows it.
        lr: The learning rate.
        momentum: That of all other parameters.

    Example:
        optimizer = sgd_with_plain_head(model.parameters(), lr=0.01, momentum=0.9)
    """
    params = list(params)
    head = max(place for place, parameter in enumerate(params) if parameter.ndim == 2)
    groups: list[dict[str, Any]] = [
        {"params": params[:head]},
        {"params": params[head:], "momentum": 0.0},
    ]
    return torch.optim.SGD(groups, lr=lr, momentum=momentum)


def leaves(optimizer: Any) -> list[Optimizer]:
    """Return the optimizers that hold the state and the learning rates."""
    if isinstance(optimizer, Muon):
        return optimizer.parts
    inner = getattr(optimizer, "base_optimizer", None)
    return [inner if isinstance(inner, Optimizer) else optimizer]


def split_groups(optimizer: Any, factors: Mapping[Tensor, float]) -> None:
    """Split the groups in place, so that each has one `lr_factor`. The parameters keep their order.

    That serves any optimizer, also one whose constructor takes no groups, and keeps its state.
    """
    factors = dict(factors)
    if isinstance(optimizer, Muon):
        factors |= {matrix: factors.get(w, 1.0) for w, matrix in optimizer.stand_ins.items()}
    for leaf in leaves(optimizer):
        parts: list[dict[str, Any]] = []
        for group in leaf.param_groups:
            runs = groupby(group["params"], lambda parameter: factors.get(parameter, 1.0))
            parts += [
                group | {"params": list(run), "lr_factor": factor, "continues": number > 0}
                for number, (factor, run) in enumerate(runs)
            ] or [group]
        leaf.param_groups[:] = parts


def merge_groups(optimizer: Any) -> None:
    """Undo `split_groups`."""
    for leaf in leaves(optimizer):
        merged: list[dict[str, Any]] = []
        for group in leaf.param_groups:
            group.pop("lr_factor", None)
            if group.pop("continues", False):
                merged[-1]["params"] += group["params"]
            else:
                merged.append(group)
        leaf.param_groups[:] = merged
