"""The multi-layer perceptron."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn


def mlp(shape: Sequence[int], classes: int, hidden: Sequence[int]) -> nn.Sequential:
    """Fully connected ReLU layers with PyTorch's default initialisation."""
    widths = [math.prod(shape), *hidden]
    layers = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(widths[-1], classes))


def linear_layers(model: nn.Module) -> list[nn.Linear] | None:
    """The layers of a model that computes exactly what a float32 `mlp` does; else None."""
    if type(model) is not nn.Sequential:
        return None
    layers = [part for part in model if type(part) is nn.Linear]
    expected = [nn.Flatten, *[nn.Linear, nn.ReLU] * len(layers)][:-1]
    plain = (
        [type(part) for part in model] == expected
        and not any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())
        and all(layer.bias is not None for layer in layers)
        and all(p.dtype == torch.float32 and p.is_contiguous() for p in model.parameters())
    )
    return layers if plain and layers else None
