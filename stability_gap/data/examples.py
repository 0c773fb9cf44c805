"""Labelled images, in memory or read for each batch, and the task that they make."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stability_gap.data.batches import Batch, MakeRng, Rows, Source
from stability_gap.data.fingerprint import array_digest
from stability_gap.errors import InputError

KEPT_BYTES = 256 * 2**20  # Of decoded images: of a test set, or of a whole folder of small ones.


def as_inputs(images: Tensor) -> Tensor:
    """Return the float32 that a model gets: bytes from 0 to 1, and floats as they are."""
    return images if images.is_floating_point() else images.float().div_(255)


@dataclass(frozen=True, eq=False)
class LazyPixels:
    """Stands in for the tensor `Examples.pixels`, and reads only the rows that are asked for.

    Attributes:
        read: Takes rows of the whole dataset and `Source.fetch`'s generator, and gives the pixels.
        hashes: A hash of each image of the whole dataset.
        rows: The rows of the whole dataset that these pixels are.
    """

    read: Callable[[Rows, np.random.Generator | None], Tensor]
    hashes: NDArray[np.uint64]
    rows: Rows
    dtype: torch.dtype
    device: torch.device
    nbytes = 0

    def __getitem__(self, rows: slice | Tensor) -> "LazyPixels":
        picks = rows.cpu() if isinstance(rows, Tensor) else rows
        return replace(self, rows=torch.from_numpy(self.rows)[picks].numpy())

    def index_select(self, dim: int, rows: Tensor) -> Tensor:
        return self.fetch(rows.cpu().numpy(), None)

    def fetch(self, rows: Rows, rng: np.random.Generator | None) -> Tensor:
        return self.read(self.rows[rows], rng).to(self.device)

    def remembering(self) -> "LazyPixels":
        """Return pixels that keep the first `KEPT_BYTES` which they read, for use as a test set."""
        kept: dict[int, Tensor] = {}

        def read(rows: Rows, rng: np.random.Generator | None) -> Tensor:
            if rng is not None or not len(rows):
                return self.read(rows, rng)
            missing = np.setdiff1d(rows, list(kept))
            fresh = dict(zip(missing.tolist(), self.read(missing, None), strict=True))
            if fresh and (len(kept) + len(fresh)) * fresh[missing[0]].nbytes <= KEPT_BYTES:
                kept.update(fresh)
            return torch.stack([fresh[row] if row in fresh else kept[row] for row in rows])

        return replace(self, read=read)

    def to(self, device: torch.device) -> "LazyPixels":
        return replace(self, device=device)


@dataclass(frozen=True, eq=False)
class Examples(Source):
    """Labelled images. Index them by rows to get a part.

    Attributes:
        pixels: uint8 or float32 [examples, channels · height · width], or `LazyPixels`.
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

    @property
    def in_memory(self) -> bool:
        """Whether `pixels` is a tensor."""
        return isinstance(self.pixels, Tensor)

    def subset(self, rows: Rows) -> "Examples":
        return self[torch.from_numpy(rows)]

    def class_labels(self) -> Tensor:
        return self.labels.cpu()

    def fetch(self, rows: Rows, rng: np.random.Generator | None) -> Batch:
        if isinstance(self.pixels, LazyPixels):
            fetched = replace(self, pixels=self.pixels.fetch(rows, rng), labels=self.labels[rows])
            return _fetch_images([(fetched, np.arange(len(rows)))])
        return _fetch_images([(self, rows)])

    @staticmethod
    def fetch_together(parts: Sequence[tuple[Source, Rows]], make_rng: MakeRng) -> Batch:
        """Join the images while they are still bytes, unless a source has a `fetch` of its own."""
        images = [
            (source, rows)
            for source, rows in parts
            if isinstance(source, Examples) and type(source).fetch is Examples.fetch
            if source.in_memory
        ]
        if len(images) == len(parts) and len({source.pixels.dtype for source, _ in images}) == 1:
            return _fetch_images(images)
        return Source.fetch_together(parts, make_rng)

    def digest(self) -> str:
        tensors = (self.pixels, self.labels, self.source, self.outputs)
        return array_digest(
            part.hashes[part.rows] if isinstance(part, LazyPixels) else part.numpy(force=True)
            for part in tensors
            if part is not None
        )

    def take(self, rows: Tensor) -> Tensor:
        """Return the images `[rows, *shape]`."""
        if self.source is None:
            pixels = self.pixels.index_select(0, rows)
        else:
            places = self.source.clamp(min=0).expand(len(rows), -1)
            pixels = self.pixels.index_select(0, rows).gather(1, places) * (self.source >= 0)
        return pixels.view(-1, *self.shape)

    def applied(self) -> "Examples":
        """Return the examples in a form that is larger, and quicker to draw from many times."""
        if isinstance(self.pixels, LazyPixels):
            return replace(self, pixels=self.pixels.remembering())
        everything = torch.arange(len(self), device=self.pixels.device)
        return replace(self, pixels=self.take(everything).flatten(1), source=None)

    def to(self, device: torch.device) -> "Examples":
        kinds = Tensor | LazyPixels
        moved = {k: v.to(device) for k, v in vars(self).items() if isinstance(v, kinds)}
        return replace(self, **moved)  # type: ignore[arg-type]


def _fetch_images(parts: Sequence[tuple[Examples, Rows]]) -> Batch:
    images = []
    labels = []
    outputs = []
    for examples, rows in parts:
        picks = torch.from_numpy(rows).to(examples.labels.device)
        images.append(examples.take(picks))
        labels.append(examples.labels.index_select(0, picks))
        if examples.outputs is not None:
            outputs.append(examples.outputs.expand(len(rows), -1))
    inputs = as_inputs(images[0] if len(images) == 1 else torch.cat(images))
    return Batch(inputs, torch.cat(labels), torch.cat(outputs) if outputs else None)


SourceT = TypeVar("SourceT", bound=Source)


@dataclass(frozen=True)
class Task(Generic[SourceT]):
    """One task's data.

    Attributes:
        train: The examples that it trains on.
        test: The examples that it is evaluated on.
        classes: The number of classes in the whole dataset.
        name: What tables, figures and verdicts call the task. Without one, they use its number.
        class_names: The name of each class, if the dataset gives them.

    Example:
        >>> mirrored = task.moved(torch.arange(784).view(28, 28).flip(1).flatten())
    """

    train: SourceT
    test: SourceT
    classes: int
    name: str | None = None
    class_names: tuple[str, ...] | None = None

    def to(self, device: torch.device) -> "Task":
        return replace(self, train=self.train.to(device), test=self.test.to(device))  # type: ignore[arg-type]

    def moved(self: "Task[Examples]", source: Tensor) -> "Task[Examples]":
        """Return the task with pixel i taken from pixel `source[i]`, or black for -1."""
        if not isinstance(self.train, Examples):
            raise InputError("These data have no pixels to move. Choose another scenario.")

        def move(part: Examples) -> Examples:
            places = source.to(part.pixels.device).long()
            if part.source is not None:
                places = part.source[places].where(places >= 0, -1)
            return replace(part, source=places)

        return replace(self, train=move(self.train), test=move(self.test))
