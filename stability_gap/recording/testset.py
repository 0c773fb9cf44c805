"""One task's test data, from tensors, a dataset or a data loader, read once and kept."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    default_collate,
)

from stability_gap.errors import InputError
from stability_gap.recording.batches import (
    IGNORED,
    LABEL_KEYS,
    TOKENS,
    Batch,
    find_label_key,
    unpack,
)
from stability_gap.utils.isolation import preserve_rng_state

BATCH_SIZE = 1024
TEXT_BATCH_SIZE = 8  # A language model puts out its whole vocabulary for each token.
Collate = Callable[[list[Any]], Any]
Transform = Callable[[Any], Any]  # From a batch as it is loaded to the batch that is kept.


@dataclass(frozen=True)
class TestSet:
    """The batches of one task. It has none if the task is not evaluated."""

    batches: list[Batch]

    @property
    def size(self) -> int | None:
        return sum(map(len, self.batches)) or None

    @cached_property
    def fingerprint(self) -> list[float]:
        """The number of labels and their sum, which no order or batch size changes."""
        labels = [batch.labels[batch.labels != IGNORED].cpu().double() for batch in self.batches]
        return [sum(map(len, labels)), sum(float(part.nansum()) for part in labels)]


def read_batches(
    data: Any,
    samples: int | None,
    batch_size: int | None,
    rng: np.random.Generator,
    collate: Collate | None = None,
    transform: Transform | None = None,
) -> list[Batch]:
    """Read all examples of `data`, or `samples` of them chosen by `rng`."""
    sampler = getattr(getattr(data, "batch_sampler", None), "sampler", None)
    sources = (data, getattr(data, "sampler", None), sampler)
    generators = [getattr(source, "generator", None) for source in sources]
    with preserve_rng_state(generators=[g for g in generators if isinstance(g, torch.Generator)]):
        loaded = _batches(data, samples, batch_size, rng, collate or _collate)
        batches = list(map(unpack, map(transform, loaded) if transform else loaded))
    sizes = list(map(len, batches))
    if not sum(sizes):
        raise InputError("The test data are empty.")
    if samples is not None and samples < sum(sizes):
        chosen = torch.zeros(sum(sizes), dtype=torch.bool)
        chosen[_choose(sum(sizes), samples, rng)] = True
        batches = list(map(Batch.select, batches, chosen.split(sizes)))
    return [batch for batch in batches if len(batch)]


def why_incomplete(data: Any) -> str | None:
    """Say how a data loader leaves out examples that it was given, or return None."""
    if not isinstance(data, DataLoader):
        return None
    sampler = getattr(data.batch_sampler, "sampler", data.sampler)
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
        return (
            f"yields only this process's share of the examples, one in {sampler.num_replicas}. "
            "Pass its dataset instead"
        )
    if getattr(sampler, "replacement", False):
        return "draws with replacement, so it repeats examples and misses others. Pass its dataset"
    if getattr(data.batch_sampler, "drop_last", False):
        source = data.dataset if isinstance(data.dataset, IterableDataset) else sampler
        batch_size = getattr(data.batch_sampler, "batch_size", None)
        if not isinstance(source, Sized) or batch_size is None:
            return "has drop_last=True, and may leave out examples. Set drop_last=False"
        if dropped := len(source) % batch_size:
            return (
                f"has drop_last=True, and yields only {len(source) - dropped} of {len(source)} "
                "examples. Set drop_last=False"
            )
    return None


def _choose(size: int, samples: int, rng: np.random.Generator) -> list[int]:
    return np.sort(rng.choice(size, samples, replace=False)).tolist()


def _batches(
    data: Any, samples: int | None, size: int | None, rng: np.random.Generator, collate: Collate
) -> Iterable[Any]:
    has_items = hasattr(data, "__iter__") or hasattr(data, "__len__")
    if isinstance(data, Tensor | np.ndarray | str) or not has_items:
        raise InputError(
            "Test data must be a pair (inputs, labels), a dict of tensors, a dataset or a data "
            "loader."
        )
    if isinstance(data, Mapping):
        return _split_dict(data, size or _batch_size(data))
    if isinstance(data, tuple | list) and len(data) == 2 and _are_arrays(data):
        return _split_pair(data[0], data[1], size or BATCH_SIZE)
    if isinstance(data, IterableDataset):
        return _collated(data, size, collate)
    if hasattr(data, "__getitem__") and hasattr(data, "__len__"):
        if len(data) and isinstance(data, list | tuple) and _holds_batch(data[0]):
            return data
        if samples is not None and samples < len(data):  # Spares reading the rest.
            data = Subset(data, _choose(len(data), samples, rng))
        return _collated(data, size, collate)
    return data


def is_one_test_set(data: Any) -> bool:
    """Say whether a list, a tuple or a dict is one test set, and not one for each task."""
    if isinstance(data, Mapping):
        return TOKENS in data or any(isinstance(v, Tensor | np.ndarray) for v in data.values())
    if not isinstance(data, list | tuple):
        return True
    return bool(data) and (_are_arrays(data) or _is_example(data[0]))


def _is_example(item: Any) -> bool:
    if isinstance(item, tuple) and len(item) > 1 and isinstance(item[1], Tensor | int | np.number):
        return not _holds_batch(item)
    return isinstance(item, str) or (isinstance(item, Mapping) and not _holds_batch(item))


def _are_arrays(pair: Any) -> bool:
    return all(isinstance(part, Tensor | np.ndarray) for part in pair)


def _holds_batch(item: Any) -> bool:
    """Say whether a list's item is a batch, and not a single example."""
    if isinstance(item, Mapping):
        labels = next((item[key] for key in (*LABEL_KEYS, TOKENS) if key in item), 0)
        return np.ndim(labels) > 0 and np.ndim(item.get(TOKENS, 0)) != 1
    return isinstance(item, list | tuple) and len(item) > 1 and np.ndim(item[1]) > 0


def _batch_size(example: Any) -> int:
    return TEXT_BATCH_SIZE if isinstance(example, Mapping) and TOKENS in example else BATCH_SIZE


def _collated(dataset: Any, size: int | None, collate: Collate) -> Iterator[Any]:
    examples: list[Any] = []
    for (example,) in DataLoader(dataset, collate_fn=list):
        examples.append(example)
        if len(examples) == (size or _batch_size(example)):
            yield collate(examples)
            examples = []
    if examples:
        yield collate(examples)


def _collate(examples: list[Any]) -> Any:
    """Stack examples. PyTorch's own function would transpose a dict's lists of token numbers."""
    try:
        if isinstance(examples[0], Mapping):
            examples = [{key: _as_tensor(value) for key, value in e.items()} for e in examples]
        return default_collate(examples)
    except (TypeError, ValueError, RuntimeError, KeyError) as error:
        raise InputError(
            f"The test examples cannot be stacked: {error}. If they differ in length, pass a data "
            "loader whose collate_fn pads them."
        ) from error


def _as_tensor(value: Any) -> Any:
    is_numbers = isinstance(value, list) and np.asarray(value).dtype.kind in "biuf"
    return torch.tensor(value) if is_numbers else value


def _split_pair(inputs: Any, labels: Any, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    if len(inputs) != len(labels):
        raise InputError(f"The test data have {len(inputs)} inputs but {len(labels)} labels.")
    inputs, labels = (torch.as_tensor(part).split(size) for part in (inputs, labels))
    return zip(inputs, labels, strict=True)


def _split_dict(data: Mapping[str, Any], size: int) -> Iterator[dict[str, Tensor]]:
    key = find_label_key(data)
    try:
        columns = {name: torch.as_tensor(column) for name, column in data.items()}
        lengths = {name: len(column) for name, column in columns.items()}
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"A dict of test data must hold tensors with a row per example: {error}. Pad texts to "
            "one length, or pass a data loader."
        ) from error
    if len(set(lengths.values())) > 1:
        raise InputError(f"The entries of the test data differ in length: {lengths}.")
    for start in range(0, lengths[key], size):
        yield {name: column[start : start + size] for name, column in columns.items()}
