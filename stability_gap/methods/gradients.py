"""A model's gradient as one vector."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from stability_gap.data.batches import Batch


def trained(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def flat_gradient(loss: Tensor, model: nn.Module) -> Tensor:
    return differentiate(loss, model)[0]


def differentiate(
    loss: Tensor, model: nn.Module, retain_graph: bool = False
) -> tuple[Tensor, set[Tensor]]:
    """Return the gradient as one vector, and the parameters that the loss uses."""
    parts = torch.autograd.grad(loss, trained(model), retain_graph=retain_graph, allow_unused=True)
    return _joined(model, parts)


def current_gradient(model: nn.Module) -> tuple[Tensor, set[Tensor]]:
    """Return the parameters' `grad` as one vector, and the parameters that have one."""
    return _joined(model, [parameter.grad for parameter in trained(model)])


def _joined(model: nn.Module, parts: Sequence[Tensor | None]) -> tuple[Tensor, set[Tensor]]:
    pairs = list(zip(trained(model), parts, strict=True))
    filled = (torch.zeros_like(p) if part is None else part for p, part in pairs)
    used: set[Tensor] = {parameter for parameter, part in pairs if part is not None}
    return torch.cat([part.flatten() for part in filled]), used


def gradient_of(batch: Batch, model: nn.Module) -> tuple[Tensor, Tensor]:
    """Return the batch's loss, and its gradient as one vector."""
    loss = batch.mean(batch.objective.loss(model, batch))
    return loss, flat_gradient(loss, model)


def set_gradient(model: nn.Module, flat: Tensor, used: set[Tensor]) -> None:
    """Fill each `grad` from one vector.

    A parameter that no loss has `used` gets None for its zeros, as from `backward`. Optimizers then
    skip it, and neither weight decay nor momentum moves it.
    """
    parameters = trained(model)
    parts = flat.split([parameter.numel() for parameter in parameters])
    for parameter, part in zip(parameters, parts, strict=True):
        if parameter in used or part.any():
            # In the parameter's own layout: a fused step misreads any other.
            parameter.grad = torch.empty_like(parameter).copy_(part.view(parameter.shape))
        else:
            parameter.grad = None
