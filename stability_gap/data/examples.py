"""Labelled images, kept as bytes and transformed when a batch is drawn."""

from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from stability_gap.data.batches import Batch, Rows, Source
from stability_gap.data.fingerprint import array_digest


def as_inputs(images: Tensor) -> Tensor:
    """Return the float32 that a model gets: bytes from 0 to 1, and floats as they are."""
    return images if images.is_floating_point() else images.float().div_(255)


@dataclass(frozen=True, eq=False)
class Examples(Source):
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

    def fetch(self, rows: Rows, rng: np.random.Generator | None) -> Batch:
        picks = torch.from_numpy(rows).to(self.labels.device)
        outputs = None if self.outputs is None else self.outputs.expand(len(picks), -1)
        return Batch(as_inputs(self.take(picks)), self.labels.index_select(0, picks), outputs)

    def digest(self) -> str:
        tensors = (self.pixels, self.labels, self.source, self.outputs)
        return array_digest([tensor.numpy(force=True) for tensor in tensors if tensor is not None])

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


SourceT = TypeVar("SourceT", bound=Source)


@dataclass(frozen=True)
class Task(Generic[SourceT]):
    """One task's data.

    Attributes:
        train: The examples that it trains on.
        test: The examples that it is evaluated on.
        classes: The number of classes in the whole dataset.
        name: What tables, figures and verdicts call the task. Without one, they use its number.

    Example:
        >>> mirrored = task.moved(torch.arange(784).view(28, 28).flip(1).flatten())
    """

    train: SourceT
    test: SourceT
    classes: int
    name: str | None = None

    def moved(self: "Task[Examples]", source: Tensor) -> "Task[Examples]":
        """Return the task with pixel i taken from pixel `source[i]`, or black for -1."""

        def move(part: Examples) -> Examples:
            places = source.to(part.pixels.device).long()
            if part.source is not None:
                places = part.source[places].where(places >= 0, -1)
            return replace(part, source=places)

        return Task(move(self.train), move(self.test), self.classes, self.name)
