"""A perceptron's training pass in float32 that skips black pixels and inactive units."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache, partial
from itertools import chain, groupby, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from stability_gap.accel.failsafe import Failsafe
from stability_gap.accel.kernels.library import Array
from stability_gap.accel.kernels.product import sparse_product
from stability_gap.accel.kernels.shapes import WIDTH
from stability_gap.models.normalising import Normalise

MAX_THREADS = 4  # Each one copies the whole right factor.
SMALLEST_SHARE = 15_000_000  # Dense multiplications that are worth waking a thread for.


class SparsePerceptron(nn.Sequential):
    """Share the layers of an `mlp`, and compute its function and its first derivatives.

    Args:
        model: The `mlp`, with or without a normalising layer in front.
        failsafe: Once it has stopped, the products are PyTorch's.
        threads: How many may share a product. Their number changes no bit of the result.
    """

    def __init__(self, model: nn.Module, failsafe: Failsafe, threads: int = 1) -> None:
        super().__init__(*model.children())
        self._multiply = partial(_multiply, failsafe, min(threads, MAX_THREADS))

    def forward(self, inputs: Tensor) -> Tensor:
        parts = (part for part in self.modules() if isinstance(part, nn.Linear))
        layers: list[tuple[Tensor, Tensor]] = [(part.weight, part.bias) for part in parts]
        values = inputs.flatten(1)
        if isinstance(normalise := self[0], Normalise):
            # The mean goes into the bias, so that black pixels stay zero.
            weight, bias = layers[0]
            mean, spread = normalise.per_input(values.shape[1])
            values = values / spread
            layers[0] = (weight, bias - weight @ (mean / spread))
        for wide, group in groupby(layers[:-1], lambda layer: len(layer[0]) >= WIDTH):
            if wide:
                values = _HiddenLayers.apply(self._multiply, values, *chain(*group))
            else:  # Most of a panel would be padding.
                for layer in group:
                    values = linear(values, *layer).relu()
        return linear(values, *layers[-1])


class _HiddenLayers(torch.autograd.Function):
    """Linear layers, each with its ReLU. They are one node, which spares autograd's overhead."""

    @staticmethod
    def forward(
        context: Any, multiply: Callable[..., None], inputs: Tensor, *weights_and_biases: Tensor
    ) -> Tensor:
        weights = weights_and_biases[::2]
        biases = weights_and_biases[1::2]
        values = [inputs]
        for weight, bias in zip(weights, biases, strict=True):
            values.append(inputs.new_empty(len(inputs), len(weight)))
            multiply(values[-2], weight.T, values[-1], bias)
        context.multiply = multiply
        context.save_for_backward(*weights, *values)
        return values[-1]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # As under `create_graph`.
            raise RuntimeError(
                "A method that sets first_order_only cannot take second derivatives."
            )
        multiply = context.multiply
        saved = context.saved_tensors
        found = list[Tensor]()
        weights = saved[: len(saved) // 2]
        values = saved[len(saved) // 2 :]
        for number, weight in reversed(list(enumerate(weights))):
            of_sums = torch.ops.aten.threshold_backward.default(gradient, values[number + 1], 0)
            found[:0] = torch.empty_like(weight), of_sums.sum(0)
            multiply(values[number].T, of_sums, found[0].T)
            if number == 0 and not context.needs_input_grad[1]:
                return None, None, *found
            gradient = torch.empty_like(values[number])
            multiply(of_sums, weight, gradient)
        return None, gradient, *found


def _multiply(
    failsafe: Failsafe,
    threads: int,
    left: Tensor,
    right: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
) -> None:
    """Fill `out` with left @ right, or with relu(left @ right + bias)."""
    if failsafe.active:
        with failsafe.catching():
            shift = None if bias is None else bias.numpy()
            _share_rows(threads, left.numpy(), right.numpy(), out.numpy(), shift)
            return
    out.copy_(left @ right if bias is None else torch.addmm(bias, left, right).relu())


def _share_rows(threads: int, left: Array, right: Array, out: Array, bias: Array | None) -> None:
    threads = min(threads, len(left) * right.size // SMALLEST_SHARE)
    if threads < 2:
        sparse_product(left, right, out, bias)
        return
    cuts = (len(left) * number // threads for number in range(threads + 1))
    own, *others = ((left[a:b], right, out[a:b], bias) for a, b in pairwise(cuts))
    shares = [_pool(os.getpid()).submit(sparse_product, *share) for share in others]
    try:
        sparse_product(*own)
    finally:
        wait(shares)
    for share in shares:
        share.result()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One per process, as a fork inherits no threads. They flush denormals as training does."""
    return ThreadPoolExecutor(MAX_THREADS - 1, "products", torch.set_flush_denormal, (True,))
