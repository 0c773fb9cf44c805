"""The multi-layer perceptron."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn


def mlp(shape: Sequence[int], classes: int, hidden: Sequence[int]) -> nn.Sequential:
    """Make fully connected ReLU layers with PyTorch's default initialisation.

    Args:
        shape: The shape of one image.
        classes: The number of outputs.
        hidden: The width of each hidden layer.

    Returns:
        The network, which gives a score per class.

    Example:
        python -m stability_gap.train model=mlp 'model.hidden=[256,256]'
    """
    widths = [math.prod(shape), *hidden]
    layers = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(widths[-1], classes))


def linear_layers(model: nn.Module) -> list[nn.Linear] | None:
    """Return the linear layers of a model that is laid out as a float32 `mlp` is, or None."""
    if type(model) is not nn.Sequential:
        return None
    layers = [part for part in model if type(part) is nn.Linear]
    expected = [nn.Flatten, *[nn.Linear, nn.ReLU] * len(layers)][:-1]
    plain = (
        [type(part) for part in model] == expected
        and (model[0].start_dim, model[0].end_dim) == (1, -1)
        and all(layer.bias is not None for layer in layers)
        and all(type(p) is nn.Parameter for p in model.parameters())
        and all(p.dtype == torch.float32 and p.is_contiguous() for p in model.parameters())
    )
    return layers if plain and layers else None
