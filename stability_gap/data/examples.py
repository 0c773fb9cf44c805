"""Labelled images, kept as bytes and transformed when a batch is drawn."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stability_gap import kernels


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
        if self.source is None:
            pixels = self.pixels.index_select(0, rows)
        elif self.pixels.is_cpu and not kernels.obstacle():
            from stability_gap.kernels.pixels import take_moved

            arrays = (part.contiguous().numpy() for part in (self.pixels, rows, self.source))
            pixels = torch.from_numpy(take_moved(*arrays))
        else:
            places = self.source.clamp(min=0).expand(len(rows), -1)
            pixels = self.pixels.index_select(0, rows).gather(1, places) * (self.source >= 0)
        return pixels.view(-1, *self.shape)

    def applied(self) -> "Examples":
        """The same examples with their own, transformed pixels: larger, and quicker to draw."""
        everything = torch.arange(len(self), device=self.pixels.device)
        return replace(self, pixels=self.take(everything).flatten(1), source=None)

    def to(self, device: torch.device) -> "Examples":
        source = None if self.source is None else self.source.to(device)
        return Examples(self.pixels.to(device), self.labels.to(device), self.shape, source)


@dataclass(frozen=True)
class Task:
    train: Examples
    test: Examples
    classes: int
