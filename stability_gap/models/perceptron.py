"""The multi-layer perceptron."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

from stability_gap.errors import InputError
from stability_gap.models.normalising import Normalise
from stability_gap.utils.checks import check_bool, check_float, check_numbers


def mlp(
    shape: Sequence[int],
    classes: int,
    hidden: Sequence[int],
    init_sd: list[float] | None = None,
    zero_biases: bool = False,
    standardise: list[float] | None = None,
) -> nn.Sequential:
    """Make fully connected ReLU layers, by default with PyTorch's initialisation.

    Args:
        shape: The shape of one image.
        classes: The number of outputs.
        hidden: The width of each hidden layer.
        init_sd: For each layer, the head too, the standard deviation of normal initial weights.
        zero_biases: Whether the biases are 0 and stay so.
        standardise: A mean to subtract from every input, and a deviation to divide it by.

    Returns:
        The network, which gives a score per class.

    Example:
        stability-gap train model=mlp 'model.hidden=[256,256]'
    """
    widths = [math.prod(shape), *hidden]
    layers = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b), nn.ReLU())]
    network = nn.Sequential(nn.Flatten(), *layers, nn.Linear(widths[-1], classes))
    linear = [part for part in network if isinstance(part, nn.Linear)]
    if init_sd is not None:
        _draw_weights(linear, init_sd)
    if check_bool("model.zero_biases", zero_biases):
        for layer in linear:  # Frozen and not removed, so that the tuned path serves them.
            nn.init.zeros_(layer.bias).requires_grad_(False)
    if standardise is not None:
        return nn.Sequential(_standardising(shape, standardise), network)
    return network


def _draw_weights(layers: Sequence[nn.Linear], deviations: list[float]) -> None:
    if len(check_numbers("model.init_sd", deviations, "[0.01,0.01,0.05]")) != len(layers):
        raise InputError(
            f"model.init_sd needs {len(layers)} numbers, one per hidden layer and one for the "
            f"head, not {len(deviations)}."
        )
    for layer, deviation in zip(layers, deviations, strict=True):
        nn.init.normal_(layer.weight, std=check_float("Each of model.init_sd", deviation, 0))


def _standardising(shape: Sequence[int], given: list[float]) -> Normalise:
    if len(check_numbers("model.standardise", given, "[0.1307,0.3081]")) != 2 or given[1] <= 0:
        raise InputError(f"model.standardise needs a mean and a deviation above 0, not {given}.")
    per_channel = shape[0], *[1] * (len(shape) - 1)
    mean, spread = (torch.full(per_channel, float(value)) for value in given)
    return Normalise((mean, spread))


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
