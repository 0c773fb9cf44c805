"""One task per rotation of the images."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torchvision.transforms.functional import rotate

from stability_gap.data.examples import Task


def rotated(data: Task, angles: Sequence[float]) -> list[Task]:
    """Rotate counter-clockwise by each angle in degrees, by nearest neighbour, filling black."""
    # Rotating an image of pixel numbers shows where torchvision takes each pixel from.
    numbers = torch.arange(1, data.train.pixels.shape[1] + 1).view(data.train.shape)
    tasks = []
    for angle in angles:
        source = (rotate(numbers, float(angle)).flatten() - 1).to(data.train.pixels.device)
        train, test = replace(data.train, source=source), replace(data.test, source=source)
        tasks.append(Task(train, test, data.classes))
    return tasks
