"""A perceptron's training pass in float32 that skips black pixels and inactive units."""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from stability_gap.accel.guard import Guard
from stability_gap.accel.kernels.product import sparse_product
from stability_gap.accel.kernels.shapes import WIDTH


class SparsePerceptron(nn.Sequential):
    """Share the layers of an `mlp`, and compute its function and its first derivatives."""

    def __init__(self, model: nn.Module, guard: Guard) -> None:
        super().__init__(*model.children())
        self._guard = guard

    def forward(self, inputs: Tensor) -> Tensor:
        *hidden, last = (layer for layer in self if isinstance(layer, nn.Linear))
        values = inputs.flatten(1)
        for wide, layers in groupby(hidden, lambda layer: layer.out_features >= WIDTH):
            if wide:
                parts = (part for layer in layers for part in (layer.weight, layer.bias))
                values = _HiddenLayers.apply(self._guard, values, *parts)
            else:  # Most of a panel would be padding.
                for layer in layers:
                    values = layer(values).relu()
        return last(values)


class _HiddenLayers(torch.autograd.Function):
    """Linear layers, each with its ReLU. They are one node, which spares autograd's overhead."""

    @staticmethod
    def forward(context: Any, guard: Guard, inputs: Tensor, *weights_and_biases: Tensor) -> Tensor:
        weights, biases, values = weights_and_biases[::2], weights_and_biases[1::2], [inputs]
        for weight, bias in zip(weights, biases, strict=True):
            values.append(inputs.new_empty(len(inputs), len(weight)))
            _multiply(guard, values[-2], weight.T, values[-1], bias)
        context.guard = guard
        context.save_for_backward(*weights, *values)
        return values[-1]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # As under `create_graph`.
            raise RuntimeError(
                "A method that sets first_order_only cannot take second derivatives."
            )
        guard, saved, found = context.guard, context.saved_tensors, list[Tensor]()
        weights, values = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        for number, weight in reversed(list(enumerate(weights))):
            of_sums = torch.ops.aten.threshold_backward.default(gradient, values[number + 1], 0)
            found[:0] = torch.empty_like(weight), of_sums.sum(0)
            _multiply(guard, values[number].T, of_sums, found[0].T)
            if number == 0 and not context.needs_input_grad[1]:
                return None, None, *found
            gradient = torch.empty_like(values[number])
            _multiply(guard, of_sums, weight, gradient)
        return None, gradient, *found


def _multiply(
    guard: Guard, left: Tensor, right: Tensor, out: Tensor, bias: Tensor | None = None
) -> None:
    """Fill `out` with left @ right, or with relu(left @ right + bias)."""
    if guard.active:
        with guard.catching():
            shift = None if bias is None else bias.numpy()
            sparse_product(left.numpy(), right.numpy(), out.numpy(), shift)
            return
    out.copy_(left @ right if bias is None else torch.addmm(bias, left, right).relu())
