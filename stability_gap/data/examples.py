"""Labelled images, kept as bytes and transformed when a batch is drawn."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


def as_inputs(images: Tensor) -> Tensor:
    """Uint8 images as the float32 from 0 to 1 that a model gets."""
    return images.float().div_(255)


@dataclass(frozen=True)
class Examples:
    """`pixels` is uint8 [examples, channels · height · width].

    With `source`, pixel i of an image is its stored pixel `source[i]`, or black where that is -1.
    Tasks that only move pixels therefore share one copy of the data.
    """

    pixels: Tensor
    labels: Tensor
    shape: tuple[int, ...]
    source: Tensor | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice) -> "Examples":
        return replace(self, pixels=self.pixels[rows], labels=self.labels[rows])

    def take(self, rows: Tensor) -> Tensor:
        """Uint8 images [rows, *shape]."""
        return self._moved(self.pixels.index_select(0, rows)).view(-1, *self.shape)

    def applied(self) -> "Examples":
        """The same examples with their own, transformed pixels: larger, and quicker to draw."""
        return replace(self, pixels=self._moved(self.pixels), source=None)

    def to(self, device: torch.device) -> "Examples":
        source = None if self.source is None else self.source.to(device)
        return Examples(self.pixels.to(device), self.labels.to(device), self.shape, source)

    def _moved(self, pixels: Tensor) -> Tensor:
        if self.source is None:
            return pixels
        places = self.source.clamp(min=0).expand(len(pixels), -1)
        return pixels.gather(1, places).mul_((self.source >= 0).to(torch.uint8))


@dataclass(frozen=True)
class Task:
    train: Examples
    test: Examples
    classes: int
