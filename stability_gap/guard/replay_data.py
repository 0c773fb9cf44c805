"""Random batches of a user's old training data, which steer the guard or are replayed."""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, StackDataset, Subset, TensorDataset

from stability_gap.errors import InputError
from stability_gap.evaluation.batches import TOKENS, TestBatch, unpack
from stability_gap.evaluation.testset import TEXT_BATCH_SIZE, Batching
from stability_gap.utils.isolation import seeded

BATCH_SIZE = 128
_WHOLE = (torch_data.SequentialSampler, torch_data.RandomSampler, torch_data.DistributedSampler)


class ReplayData:
    """Draw batches from a pair of tensors, a dict of them, a dataset, or a loader's dataset."""

    def __init__(self, data: Any, batch_size: int | None = None) -> None:
        self._collate = None
        if isinstance(data, DataLoader):
            if data.batch_size is None or not isinstance(data.sampler, _WHOLE):
                # Its dataset may hold more than it yields, even the probe.
                raise InputError("The loader for replay must have no sampler. Pass it a Subset.")
            batch_size = data.batch_size
            self._collate = data.collate_fn
            data = data.dataset
        elif isinstance(data, Mapping):
            columns: dict[str, Any] = {key: torch.as_tensor(values) for key, values in data.items()}
            data = StackDataset(**columns)
        elif _holds_arrays(data):
            if len(data) != 2 or len(data[0]) != len(data[1]):
                raise InputError("replay needs inputs and labels, with a row per example in each.")
            data = TensorDataset(*map(torch.as_tensor, data))
        has_rows = isinstance(data, Sized) and not isinstance(data, IterableDataset | Tensor)
        if not has_rows or not len(data):
            raise InputError(
                "replay must be a pair (inputs, labels), a dict of tensors, or a dataset with a "
                "length or its loader. It must not be empty."
            )
        self._dataset = data
        with seeded(0):  # The dataset may have random transforms.
            first = self._dataset[0]
        is_text = isinstance(first, Mapping) and TOKENS in first
        self._batch_size = batch_size or (TEXT_BATCH_SIZE if is_text else BATCH_SIZE)

    def draw(self, rng: np.random.Generator, count: int | None = None) -> TestBatch:
        """Return a batch, or up to `count` examples. The result depends only on `rng`."""
        size = min(count or self._batch_size, len(self._dataset))
        rows = rng.choice(len(self._dataset), size, replace=False).tolist()
        with seeded(int(rng.integers(2**32))):
            if self._collate:
                return unpack(self._collate([self._dataset[row] for row in rows]))
            (batch,) = Batching().batches(Subset(self._dataset, rows), size)
            return unpack(batch)


def _holds_arrays(data: Any) -> bool:
    return isinstance(data, tuple | list) and all(isinstance(x, Tensor | np.ndarray) for x in data)


def as_given(batch: TestBatch) -> Any:
    """Return a batch in the form that the user's data have: a dict or a tuple."""
    return batch.inputs if batch.label_key else (batch.inputs, batch.labels, *batch.rest)
