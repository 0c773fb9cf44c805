"""A perceptron's training pass in float32 that skips black pixels and inactive units."""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from stability_gap.accel.kernels.product import sparse_product
from stability_gap.accel.kernels.shapes import WIDTH


class _HiddenLayers(torch.autograd.Function):
    """Linear layers, each with its ReLU. They are one node, which spares autograd's overhead."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, *weights_and_biases: Tensor) -> Tensor:
        weights, biases, values = weights_and_biases[::2], weights_and_biases[1::2], [inputs]
        for weight, bias in zip(weights, biases, strict=True):
            values.append(inputs.new_empty(len(inputs), len(weight)))
            sparse_product(values[-2].numpy(), weight.numpy().T, values[-1].numpy(), bias.numpy())
        context.save_for_backward(*weights, *values)
        return values[-1]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, found = context.saved_tensors, list[Tensor]()
        weights, values = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        for number, weight in reversed(list(enumerate(weights))):
            of_sums = torch.ops.aten.threshold_backward.default(gradient, values[number + 1], 0)
            found[:0] = torch.empty_like(weight), of_sums.sum(0)
            sparse_product(values[number].numpy().T, of_sums.numpy(), found[0].numpy().T)
            if not (number or context.needs_input_grad[0]):
                return None, *found
            gradient = torch.empty_like(values[number])
            sparse_product(of_sums.numpy(), weight.numpy(), gradient.numpy())
        return gradient, *found


class SparsePerceptron(nn.Sequential):
    """Takes the layers of an `mlp`, and computes its function and its first gradients."""

    def forward(self, inputs: Tensor) -> Tensor:
        *hidden, last = (layer for layer in self if isinstance(layer, nn.Linear))
        values = inputs.flatten(1)
        for wide, layers in groupby(hidden, lambda layer: layer.out_features >= WIDTH):
            if wide:
                parts = (part for layer in layers for part in (layer.weight, layer.bias))
                values = _HiddenLayers.apply(values, *parts)
            else:  # Most of a panel would be padding.
                for layer in layers:
                    values = layer(values).relu()
        return last(values)
