"""Labelled images, kept as bytes and transformed when a batch is drawn."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stability_gap.accel import kernels


def as_inputs(images: Tensor) -> Tensor:
    """The float32 that a model gets: bytes from 0 to 1, and floats as they are."""
    return images if images.is_floating_point() else images.float().div_(255)


def mask_logits(logits: Tensor, outputs: Tensor | None) -> Tensor:
    """With the classes that `outputs` does not allow at minus infinity."""
    return logits if outputs is None else logits.masked_fill(~outputs, -torch.inf)


@dataclass(frozen=True, eq=False)
class Examples:
    """`pixels` is uint8 or float32 [examples, channels · height · width].

    With `source`, pixel i of an image is its stored pixel `source[i]`, or black where that is -1.
    Tasks that only move pixels therefore share one copy of the data. With `outputs`, a boolean
    per class, the model chooses only among those classes.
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
        """Images [rows, *shape]."""
        if self.source is None:
            pixels = self.pixels.index_select(0, rows)
        elif self.pixels.is_cpu and self.pixels.dtype == torch.uint8 and not kernels.obstacle():
            from stability_gap.accel.kernels.pixels import take_moved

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
        moved = {k: v.to(device) for k, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **moved)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Task:
    train: Examples
    test: Examples
    classes: int

    def moved(self, source: Tensor) -> "Task":
        """With pixel i of each image taken from its pixel `source[i]`, or black for -1."""

        def move(part: Examples) -> Examples:
            places = source.to(part.pixels.device).long()
            if part.source is not None:
                places = part.source[places].where(places >= 0, -1)
            return replace(part, source=places)

        return Task(move(self.train), move(self.test), self.classes)
