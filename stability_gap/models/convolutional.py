"""A small convolutional network, and the slim ResNet-18."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from stability_gap.errors import InputError
from stability_gap.models.perceptron import mlp
from stability_gap.utils.checks import check_bool, check_float, check_int, check_numbers


def _check_image(shape: Sequence[int], least: int) -> None:
    if len(shape) != 3 or min(shape[1:]) < least:
        raise InputError(
            f"This model needs images of at least {least} × {least}, not of shape {list(shape)}."
        )


def cnn(
    shape: Sequence[int], classes: int, channels: Sequence[int], hidden: Sequence[int]
) -> nn.Sequential:
    """Make stages of a 3 × 3 convolution, ReLU and 2 × 2 max pooling, followed by an `mlp`.

    Args:
        shape: The shape of one image.
        classes: The number of outputs.
        channels: The channels of each stage.
        hidden: The hidden widths of the `mlp`.

    Returns:
        The network, which gives a score per class.

    Example:
        stability-gap train model=cnn 'model.channels=[16,32]'
    """
    given = check_numbers("model.channels", channels, "[16,32]")
    widths = [shape[0], *(check_int("Each of model.channels", width, 1, 2**20) for width in given)]
    shrink = 2 ** len(given)
    _check_image(shape, shrink)
    stages = [
        part
        for a, b in pairwise(widths)
        for part in (nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
    ]
    feature_shape = (widths[-1], shape[1] // shrink, shape[2] // shrink)
    return nn.Sequential(*stages, *mlp(feature_shape, classes, hidden))


def _convolution_with_norm(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs  # The image halves where the channels double.
        self.main = nn.Sequential(
            _convolution_with_norm(inputs, outputs, 3, stride),
            nn.ReLU(),
            _convolution_with_norm(outputs, outputs, 3),
        )
        self.skip = (
            nn.Identity() if stride == 1 else _convolution_with_norm(inputs, outputs, 1, stride)
        )

    def forward(self, values: Tensor) -> Tensor:
        return (self.main(values) + self.skip(values)).relu()


class _ChannelsLast(nn.Module):
    """Lay a training batch out with its channels last. The layers behind it keep that layout."""

    def forward(self, images: Tensor) -> Tensor:
        return images.contiguous(memory_format=torch.channels_last) if self.training else images


def resnet18(
    shape: Sequence[int],
    classes: int,
    width: int,
    head_sd: float | None = None,
    head_bias: bool = True,
    channels_last: bool = False,
) -> nn.Sequential:
    """Make a slim ResNet-18.

    Args:
        shape: The shape of one image.
        classes: The number of outputs.
        width: The channels of the first stage. With 20, this is the network of Lopez-Paz and
            Ranzato (NeurIPS 2017).
        head_sd: The standard deviation of normal initial weights for the head.
        head_bias: Whether the head has a bias.
        channels_last: Whether to train in that memory layout, which is quicker and rounds
            differently.

    Returns:
        The network, which gives a score per class.

    Example:
        stability-gap train model=resnet18 model.width=20
    """
    _check_image(shape, 9)
    base = check_int("model.width", width, 1, 2**20)
    widths = [base * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    stem = _convolution_with_norm(shape[0], base, 3)
    if check_bool("model.channels_last", channels_last):
        stem.insert(0, _ChannelsLast())
    network = nn.Sequential(
        stem,
        nn.ReLU(),
        *(_Block(a, b) for a, b in pairwise(widths)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )
    head = nn.Linear(widths[-1], classes, check_bool("model.head_bias", head_bias))
    if head_sd is not None:
        nn.init.normal_(head.weight, std=check_float("model.head_sd", head_sd, 0))
    return network.append(head)
