"""Draw batches of any size from a user's training data, in an order that a generator fixes."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from stability_gap.data.batches import Rows
from stability_gap.errors import InputError
from stability_gap.evaluation.batches import TestBatch, map_tensors, tensors_in, unpack
from stability_gap.evaluation.testset import Batching, TestSetReader
from stability_gap.utils.isolation import preserve_rng_state, seeded

BATCH_SIZE = 32  # For data that bring none.
_STREAM_EXAMPLES = 10_000  # A stream may have no end, so only its start is used.
_MOST_BATCHES = 100_000  # A sampler may have none either.


@dataclass(frozen=True)
class TrainingData:
    """`fetch` makes a batch of some of the `size` examples, and `batch_size` is the data's own."""

    fetch: Callable[[Rows], TestBatch]
    size: int
    batch_size: int

    def draw(self, count: int, rng: np.random.Generator) -> TestBatch:
        return self.fetch(rng.choice(self.size, count, replace=count > self.size))


def read_training_data(data: Any) -> TrainingData:
    """Take a data loader, a dataset, tensors or batches. A dataset is read as it is needed."""
    if not isinstance(data, DataLoader) or data.batch_sampler is None:
        is_dataset = isinstance(data, Dataset) or hasattr(data, "column_names")
        with seeded(0):
            return _of_dataset(data, _collate, BATCH_SIZE) if is_dataset else _of_batches(data)
    if isinstance(data.dataset, IterableDataset):
        with seeded(0):
            return _of_dataset(data.dataset, data.collate_fn, data.batch_size or BATCH_SIZE)
    # The sampler may leave examples out, such as those for validation, or repeat some.
    sampler = getattr(data.batch_sampler, "sampler", None)
    generators = filter(None, [getattr(sampler, "generator", None)])
    with seeded(0), preserve_rng_state(generators=generators):
        batches = list(islice(data.batch_sampler, _MOST_BATCHES))
    indices = sorted(index for batch in batches for index in batch)
    return _of_dataset(data.dataset, data.collate_fn, max(map(len, batches), default=0), indices)


def _collate(examples: list[Any]) -> Any:
    return next(iter(Batching().batches(examples, len(examples))))


def _of_dataset(
    dataset: Any, collate: Callable[[Any], Any], size: int, indices: Sequence[Any] | None = None
) -> TrainingData:
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        dataset = list(islice(dataset, _STREAM_EXAMPLES))
    keys = range(len(dataset)) if indices is None else indices
    if not keys:
        raise InputError("The data are empty.")

    def fetch(rows: Rows) -> TestBatch:
        return unpack(collate([dataset[keys[row]] for row in rows]))

    return TrainingData(fetch, len(keys), size)


def _of_batches(data: Any) -> TrainingData:
    if isinstance(data, Iterable) and not isinstance(data, Sized):
        data = islice(data, _STREAM_EXAMPLES // BATCH_SIZE)
    reader = TestSetReader(None, BATCH_SIZE, Batching(), set())
    batches = reader.read(data, 0, np.random.default_rng(0)).batches
    table = joined(batches)
    if table is None:
        raise InputError("The batches differ in shape. Pass their data loader instead.")
    return TrainingData(partial(_select, table), len(table), len(batches[0]))


def _select(table: TestBatch, rows: Rows) -> TestBatch:
    picks = torch.from_numpy(rows)
    inputs, labels = map_tensors(lambda values: values[picks], [table.inputs, table.labels])
    return replace(table, inputs=inputs, labels=labels)


def joined(batches: Sequence[TestBatch]) -> TestBatch | None:
    """Return the batches as one, or None if their shapes differ, as those of padded texts do."""
    first = batches[0]
    if not tensors_in(first.inputs):  # They are texts, for example.
        return None
    parts = [tensors_in([batch.inputs, batch.labels]) for batch in batches]
    for batch, tensors in zip(batches, parts, strict=True):
        shapes = [(len(batch), *values.shape[1:]) for values in parts[0]]
        if _keys(batch) != _keys(first) or [values.shape for values in tensors] != shapes:
            return None
    whole = map(torch.cat, zip(*parts, strict=True))
    inputs, labels = map_tensors(lambda _: next(whole), [first.inputs, first.labels])
    return TestBatch(inputs, labels, first.label_key)


def _keys(batch: TestBatch) -> list[str]:
    return list(batch.inputs) if isinstance(batch.inputs, Mapping) else []
