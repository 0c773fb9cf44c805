"""Look at what goes into a model's layers."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, unfold

from stability_gap.data.examples import Examples
from stability_gap.errors import InputError
from stability_gap.methods.base import Batch
from stability_gap.utils.isolation import evaluating

CHUNK = 128  # A convolution's patches take many times the memory of its input.
Layer = nn.Linear | nn.Conv2d


def some_inputs(tasks: Sequence[Examples]) -> Tensor:
    """Return two training images, to try a model on."""
    return Batch.of(tasks[:1], [np.arange(2) % len(tasks[0])]).inputs


def weighted_layers(model: nn.Module) -> dict[str, Layer]:
    return {name: part for name, part in model.named_modules() if isinstance(part, Layer)}


def trained_of(layer: nn.Module) -> list[Tensor]:
    """Return a layer's weight and bias, as far as they are trained."""
    parts = layer.weight, layer.bias
    return [part for part in parts if isinstance(part, nn.Parameter) and part.requires_grad]


def input_moments(model: nn.Module, inputs: Tensor) -> dict[str, Tensor]:
    """Return the mean of zzᵀ over the inputs z of each trained layer, with a 1 for its bias."""
    sums: dict[str, Tensor] = {}
    counts = Counter[str]()

    def add(name: str, layer: Layer, given: tuple[Tensor, ...]) -> None:
        rows = _rows(layer, given[0])
        if len(trained_of(layer)) == 2:
            rows = pad(rows, (0, 1), value=1.0)
        sums[name] = sums.get(name, 0) + rows.T @ rows
        counts[name] += len(rows)

    with ExitStack() as hooks, evaluating(model):
        for name, layer in weighted_layers(model).items():
            is_grouped = isinstance(layer, nn.Conv2d) and layer.groups > 1
            if any(part is layer.weight for part in trained_of(layer)) and not is_grouped:
                hooks.enter_context(layer.register_forward_pre_hook(partial(add, name)))
        for chunk in inputs.split(CHUNK):
            model(chunk)
    if not sums:
        raise InputError("The model calls no trained linear layer or 2-d convolution.")
    return {name: total / counts[name] for name, total in sums.items()}


def _rows(layer: Layer, inputs: Tensor) -> Tensor:
    if isinstance(layer, nn.Linear):
        return inputs.reshape(-1, layer.in_features)
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    padded = pad(inputs, layer._reversed_padding_repeated_twice, mode)
    return unfold(padded, layer.kernel_size, layer.dilation, 0, layer.stride).mT.flatten(0, 1)


def head_and_features(model: nn.Module, inputs: Tensor) -> tuple[nn.Linear, Tensor]:
    """Return the linear layer that gives the model's outputs, and what goes into it."""
    calls: list[tuple[nn.Linear, tuple[Tensor, ...], Tensor]] = []
    features = []
    with ExitStack() as hooks, evaluating(model):
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(lambda *call: calls.append(call)))
        for chunk in inputs.split(CHUNK):
            logits = model(chunk)
            if not calls or calls[-1][2] is not logits:
                raise InputError("The model's outputs must come straight from a linear layer.")
            features.append(calls[-1][1][0])
    return calls[-1][0], torch.cat(features)
