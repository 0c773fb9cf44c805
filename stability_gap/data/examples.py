"""Labelled images, kept as bytes and transformed when a batch is drawn."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Rows = NDArray[np.intp]


def as_inputs(images: Tensor) -> Tensor:
    """Return the float32 that a model gets: bytes from 0 to 1, and floats as they are."""
    return images if images.is_floating_point() else images.float().div_(255)


def mask_logits(logits: Tensor, outputs: Tensor | None) -> Tensor:
    """Set the classes that `outputs` does not allow to minus infinity."""
    return logits if outputs is None else logits.masked_fill(~outputs, -torch.inf)


@dataclass(frozen=True, eq=False)
class Examples:
    """Labelled images. Index them by rows to get a part.

    Attributes:
        pixels: uint8 or float32 [examples, channels · height · width].
        labels: A class number per example.
        shape: The shape of one image.
        source: If given, pixel i of an image is its stored pixel `source[i]`, or black where that
            is -1. Tasks that only move pixels therefore share one copy of the data.
        outputs: If given, a boolean per class: the model chooses only among those classes.

    Example:
        >>> sevens = examples[examples.labels == 7]
        >>> sevens.take(torch.arange(5)).shape
        torch.Size([5, 1, 28, 28])
    """

    pixels: Tensor
    labels: Tensor
    shape: tuple[int, ...]
    source: Tensor | None = None
    outputs: Tensor | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | Tensor) -> "Examples":
        return replace(self, pixels=self.pixels[rows], labels=self.labels[rows])

    def take(self, rows: Tensor) -> Tensor:
        """Return the images `[rows, *shape]`."""
        if self.source is None:
            pixels = self.pixels.index_select(0, rows)
        else:
            places = self.source.clamp(min=0).expand(len(rows), -1)
            pixels = self.pixels.index_select(0, rows).gather(1, places) * (self.source >= 0)
        return pixels.view(-1, *self.shape)

    def applied(self) -> "Examples":
        """Return the examples with their own, transformed pixels: larger, and quicker to draw."""
        everything = torch.arange(len(self), device=self.pixels.device)
        return replace(self, pixels=self.take(everything).flatten(1), source=None)

    def to(self, device: torch.device) -> "Examples":
        moved = {k: v.to(device) for k, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **moved)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Task:
    """One task's data.

    Attributes:
        train: The examples that it trains on.
        test: The examples that it is evaluated on.
        classes: The number of classes in the whole dataset.
        name: What tables, figures and verdicts call the task. Without one, they use its number.

    Example:
        >>> mirrored = task.moved(torch.arange(784).view(28, 28).flip(1).flatten())
    """

    train: Examples
    test: Examples
    classes: int
    name: str | None = None

    def moved(self, source: Tensor) -> "Task":
        """Return the task with pixel i taken from pixel `source[i]`, or black for -1."""

        def move(part: Examples) -> Examples:
            places = source.to(part.pixels.device).long()
            if part.source is not None:
                places = part.source[places].where(places >= 0, -1)
            return replace(part, source=places)

        return Task(move(self.train), move(self.test), self.classes, self.name)
