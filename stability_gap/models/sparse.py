"""A perceptron's training pass in float32 that skips black pixels and inactive units."""

from typing import Any

import torch
from torch import Tensor, nn

from stability_gap.kernels.product import sparse_product
from stability_gap.kernels.shapes import WIDTH


class _LinearReLU(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        out = inputs.new_empty(len(inputs), len(weight))
        sparse_product(inputs.numpy(), weight.numpy().T, out.numpy(), bias.numpy())
        context.save_for_backward(inputs, weight, out)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        inputs, weight, out = context.saved_tensors
        gradient = torch.ops.aten.threshold_backward(gradient, out, 0)
        of_weight, of_inputs = torch.empty_like(weight), None
        sparse_product(inputs.numpy().T, gradient.numpy(), of_weight.numpy().T)
        if context.needs_input_grad[0]:
            of_inputs = torch.empty_like(inputs)
            sparse_product(gradient.numpy(), weight.numpy(), of_inputs.numpy())
        return of_inputs, of_weight, gradient.sum(0)


class SparsePerceptron(nn.Sequential):
    """Takes the layers of an `mlp`, and computes its function and its first gradients."""

    def forward(self, inputs: Tensor) -> Tensor:
        *hidden, last = (layer for layer in self if isinstance(layer, nn.Linear))
        values = inputs.flatten(1)
        for layer in hidden:
            if layer.out_features >= WIDTH:
                values = _LinearReLU.apply(values, layer.weight, layer.bias)
            else:  # Most of a panel would be padding.
                values = layer(values).relu()
        return last(values)
