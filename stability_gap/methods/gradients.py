"""Gradients as one vector, and their accumulation over the parts of a batch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from stability_gap.data.batches import Batch

_part_count = ContextVar("part_count", default=1)


@contextmanager
def accumulating(count: int) -> Iterator[None]:
    """Within the block, let `parts` split every batch into `count` parts."""
    token = _part_count.set(count)
    try:
        yield
    finally:
        _part_count.reset(token)


def parts(batch: Batch) -> Iterator[tuple[float, Batch]]:
    """Yield each part's share of the examples, and the part. Without accumulation, there is one.

    The sum of share · loss(part) is the whole batch's loss, also with weights and a penalty.
    """
    size = len(batch.labels)
    count = min(_part_count.get(), size)
    if count <= 1:
        yield 1.0, batch
        return
    task_bounds = np.cumsum([0, *batch.sizes])
    for start, stop in pairwise(size * number // count for number in range(count + 1)):
        share = (stop - start) / size
        part = batch.select(slice(start, stop))
        weights = None if part.weights is None else part.weights / share
        sizes = tuple(np.diff(task_bounds.clip(start, stop)).tolist())
        yield share, replace(part, weights=weights, sizes=sizes, memories=batch.memories)


def trained_by_name(model: nn.Module) -> dict[str, Tensor]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def trained(model: nn.Module) -> list[nn.Parameter]:
    """Return the parameters that are not frozen, in the order of the gradient's vector."""
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def differentiate(
    loss: Tensor, model: nn.Module, retain_graph: bool = False
) -> tuple[Tensor, set[Tensor]]:
    """Return the gradient as one vector, and the parameters that the loss uses."""
    found = torch.autograd.grad(loss, trained(model), retain_graph=retain_graph, allow_unused=True)
    return _flatten(model, found)


def current_gradient(model: nn.Module) -> tuple[Tensor, set[Tensor]]:
    """Return the parameters' `grad` as one vector, and the parameters that have one."""
    return _flatten(model, [parameter.grad for parameter in trained(model)])


def _flatten(model: nn.Module, gradients: Sequence[Tensor | None]) -> tuple[Tensor, set[Tensor]]:
    pieces = []
    used: set[Tensor] = set()
    for parameter, gradient in zip(trained(model), gradients, strict=True):
        if gradient is None:
            pieces.append(parameter.new_zeros(parameter.numel()))
        else:
            pieces.append(gradient.flatten())
            used.add(parameter)
    return torch.cat(pieces), used


def gradient_of(batch: Batch, model: nn.Module) -> tuple[Tensor, Tensor]:
    """Return the batch's loss under its objective, and the gradient as one vector."""
    loss = gradient = torch.zeros(())
    for share, part in parts(batch):
        part_loss = share * part.mean(part.objective.loss(model, part))
        loss = loss + part_loss.detach()
        gradient = gradient + differentiate(part_loss, model)[0]
    return loss, gradient


def set_gradient(model: nn.Module, flat: Tensor, used: set[Tensor]) -> None:
    """Fill each `grad` from one vector.

    A parameter that no loss has `used` gets None for its zeros, as from `backward`. Optimizers then
    skip it, and neither weight decay nor momentum moves it.
    """
    parameters = trained(model)
    pieces = flat.split([parameter.numel() for parameter in parameters])
    for parameter, piece in zip(parameters, pieces, strict=True):
        if parameter in used or piece.any():
            # In the parameter's own layout: a fused step misreads any other.
            parameter.grad = torch.empty_like(parameter).copy_(piece.view(parameter.shape))
        else:
            parameter.grad = None
