"""One task per rotation of the images."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from stability_gap.data.examples import Task
from stability_gap.errors import InputError
from stability_gap.utils.checks import check_float


def rotated(data: Task, angles: Sequence[float]) -> list[Task]:
    """Rotate the images counter-clockwise, by nearest neighbour, filling with black.

    Args:
        data: The whole dataset.
        angles: An angle in degrees per task.

    Returns:
        A task per angle.

    Example:
        stability-gap train 'scenario.angles=[0,90]'
    """
    if len(data.train.shape) != 3:
        raise InputError("These data are vectors, not images, so they cannot be rotated.")
    return [data.moved(_source(data.train.shape, float(angle))) for angle in angles]


def evenly_rotated(data: Task, tasks: int, last_angle: float) -> list[Task]:
    """Rotate the images in equal turns, from 0 degrees on.

    Args:
        data: The whole dataset.
        tasks: The number of tasks.
        last_angle: The last task's angle in degrees.

    Returns:
        A task per angle.

    Example:
        stability-gap train scenario=rotated scenario.tasks=10 scenario.last_angle=324
    """
    last = check_float("scenario.last_angle", last_angle, -1e6, 1e6)
    return rotated(data, [last * task / max(tasks - 1, 1) for task in range(tasks)])


def _source(shape: Sequence[int], angle: float) -> Tensor:
    """Find where torchvision's `rotate` takes each pixel from, without importing it.

    The order of the float32 operations decides the ties, and the tests hold it to torchvision's.
    """
    channels, height, width = shape
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    turn = torch.tensor([[cos, sin], [-sin, cos], [0, 0]]) / torch.tensor([width / 2, height / 2])
    down, across = (torch.arange(size) - (size - 1) / 2 for size in (height, width))
    places = torch.cartesian_prod(torch.ones(1), down, across).flip(1)
    grid = places[None].bmm(turn[None]).view(1, height, width, 2)
    numbers = torch.arange(1.0, channels * height * width + 1).view(1, channels, height, width)
    return grid_sample(numbers, grid, "nearest", align_corners=False).flatten().long() - 1
