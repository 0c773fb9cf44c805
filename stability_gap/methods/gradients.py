"""A model's gradient as one vector."""

import torch
from torch import Tensor, nn

from stability_gap.methods.base import Batch


def trained(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def flat_gradient(loss: Tensor, model: nn.Module, retain_graph: bool = False) -> Tensor:
    parts = torch.autograd.grad(
        loss, trained(model), retain_graph=retain_graph, materialize_grads=True
    )
    return torch.cat([part.flatten() for part in parts])


def gradient_of(batch: Batch, model: nn.Module) -> tuple[Tensor, Tensor]:
    """Return the batch's loss, and its gradient as one vector."""
    loss = batch.loss(model(batch.inputs))
    return loss, flat_gradient(loss, model)


def set_gradient(model: nn.Module, flat: Tensor) -> None:
    parameters = trained(model)
    for parameter, part in zip(
        parameters, flat.split([p.numel() for p in parameters]), strict=True
    ):
        # In the parameter's own layout: a fused step misreads any other.
        parameter.grad = torch.empty_like(parameter).copy_(part.view(parameter.shape))
