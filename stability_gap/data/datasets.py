"""A map-style torch `Dataset` as a source of examples."""

import random
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import default_collate

from stability_gap.data.arrays import to_examples
from stability_gap.data.batches import Batch, Rows, Source
from stability_gap.data.examples import Examples, LazyPixels
from stability_gap.data.fingerprint import array_digest
from stability_gap.data.holdout import content_hashes
from stability_gap.errors import InputError, describe
from stability_gap.objectives.base import Objective
from stability_gap.utils.isolation import preserve_rng_state

_CPU = torch.device("cpu")
_CHUNK = 64  # Items that are held at once in a pass over a dataset.
_global_rngs = threading.Lock()  # Evaluation may fetch in several threads.


class DatasetSource(Source):
    """The items of a `Dataset`, which are read when a batch needs them.

    The dataset's own random transforms draw from the global generators. Those are seeded for each
    item: by the batch's generator in training, and by the item's row in a measurement.

    Args:
        dataset: Has a length, and gives `(inputs, label)`, or a dict with `labels` or `label`.
        objective: The loss and the score.
        collate: Joins a list of items into a batch, as a `DataLoader`'s `collate_fn` does.

    Example:
        Task(DatasetSource(train_set), DatasetSource(test_set), classes=2)
    """

    def __init__(
        self,
        dataset: Any,
        objective: Objective = Source.objective,
        collate: Callable[[list[Any]], Any] = default_collate,
    ) -> None:
        if not (hasattr(dataset, "__len__") and len(dataset)):
            raise InputError(f"A dataset needs a length and items. {type(dataset)} has none.")
        self.objective = objective
        self._dataset = dataset
        self._collate = collate
        self.shape = tuple(tree_leaves(self.fetch(np.arange(1), None).inputs)[0].shape[1:])

    def __len__(self) -> int:
        return len(self._dataset)

    def fetch(self, rows: Rows, rng: np.random.Generator | None) -> Batch:
        if not len(rows):
            return self.fetch(np.arange(1), None).select(rows)
        seeds = rows if rng is None else rng.integers(2**32, size=len(rows))
        items = []
        with _global_rngs, preserve_rng_state():
            for row, seed in zip(rows.tolist(), seeds.tolist(), strict=True):
                torch.default_generator.manual_seed(seed)
                np.random.seed(seed)
                random.seed(seed)
                items.append(self._dataset[row])
            return Batch(*_inputs_and_labels(self._collate(items)))

    def digest(self) -> str:
        batches = (self.fetch(rows, None) for rows in _chunks(len(self)))
        tensors = (leaf for batch in batches for leaf in tree_leaves([batch.inputs, batch.labels]))
        return array_digest(tensor.cpu().double().numpy() for tensor in tensors)


def _inputs_and_labels(batch: Any) -> tuple[Any, Tensor]:
    inputs = labels = None
    if isinstance(batch, Mapping):
        inputs = dict(batch)
        labels = inputs.pop("labels" if "labels" in batch else "label", None)
    elif isinstance(batch, list | tuple) and len(batch) == 2:
        inputs, labels = batch
    if not all(isinstance(leaf, Tensor) for leaf in tree_leaves([inputs, labels])):
        raise InputError(
            "Each item of a dataset must be (inputs, label), or a dict with `labels` or `label`, "
            "and hold only tensors, arrays and numbers."
        )
    return inputs, labels  # type: ignore[return-value]


def _chunks(count: int) -> list[Rows]:
    return np.split(np.arange(count), range(_CHUNK, count, _CHUNK))


def examples_of(part: str, dataset: Any, transform: Callable[[Any], Any] | None) -> Examples:
    """Check every `(image or vector, class number)` of a dataset, and keep only the labels.

    Args:
        part: What messages call the dataset, such as "training".
        dataset: Its images follow the rules for arrays, or are Pillow's.
        transform: A pretrained model's own resizing, for Pillow's images.
    """

    def to_array(image: Image.Image) -> Any:
        image = image if image.mode == "L" else image.convert("RGB")
        return transform(image) if transform else np.array(image)

    def collate(items: list[Any]) -> Any:
        return default_collate(tree_map_only(Image.Image, to_array, items))

    source = DatasetSource(dataset, collate=collate)

    def read(rows: Rows, rng: np.random.Generator | None) -> Examples:
        try:
            batch = source.fetch(rows, rng)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"Cannot read the {part} items {rows.min()} to {rows.max()}: {describe(error)}"
            ) from error
        return to_examples(part, batch.inputs, batch.labels)

    first = read(np.arange(1), None)
    labels = []
    hashes = []
    for rows in _chunks(len(source)):
        chunk = read(rows, None)
        if chunk.shape != first.shape:
            raise InputError(f"The {part} items 0 and {rows[0]} differ in shape.")
        labels.append(chunk.labels)
        hashes.append(content_hashes(chunk))

    def read_pixels(rows: Rows, rng: np.random.Generator | None) -> Tensor:
        return read(rows, rng).pixels if len(rows) else first.pixels[:0]

    everything = np.arange(len(source))
    pixels = LazyPixels(read_pixels, np.concatenate(hashes), everything, first.pixels.dtype, _CPU)
    return Examples(pixels, torch.cat(labels), first.shape)  # type: ignore[arg-type]
