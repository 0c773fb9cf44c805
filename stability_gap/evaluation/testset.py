"""One task's test data, from tensors, a dataset or a data loader, read once and kept.

A fingerprint sums the data up in a few numbers, to notice when they are not the same as before. A
hash would not do: the same data come in other orders, batches and padding, and are rounded
differently on another machine.
"""

import hashlib
import json
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    default_collate,
)

from stability_gap.errors import InputError, RunWarning
from stability_gap.evaluation.batches import (
    IGNORED,
    LABEL_KEYS,
    TOKENS,
    TestBatch,
    check_tuples,
    find_label_key,
    tensors_in,
    unpack,
)
from stability_gap.utils.isolation import preserve_rng_state, seeded

BATCH_SIZE = 1024
TEXT_BATCH_SIZE = 8  # A language model puts out its whole vocabulary for each token.
STREAM_START = 10_000  # `samples` of a stream are among this many examples, or ten times `samples`.
PROBE_SIZE = 256  # The examples that stand for a dataset of which only `samples` are read.
Collate = Callable[[list[Any]], Any]
Fingerprint = list[float]  # The number of labels, their sum, and a weighted sum of the inputs.
_TOLERANCES = (1e-9, 1e-9, 1e-6)
_PRIME = 65521


@dataclass(frozen=True)
class TestSet:
    """How one task is evaluated: on `batches`, by the user's score of the name `key`, or not.

    `source` is the fingerprint of the data that the batches are from, whatever the seed.
    """

    batches: list[TestBatch]
    source: Fingerprint | None = None
    key: str | None = None

    @property
    def is_evaluated(self) -> bool:
        return bool(self.batches) or self.key is not None

    @property
    def size(self) -> int | None:
        return sum(map(len, self.batches)) or None

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return fingerprint(self.batches)


class Batching:
    """How test data become batches. A callback has a subclass that does it as its trainer does."""

    default_size: int | None = None

    def batches(self, dataset: Any, size: int | None) -> Iterable[Any]:
        """Batch a dataset of single examples."""
        return collated(dataset, size, _collate)

    def kept(self, batch: Any) -> Any:
        """Return what is kept of a batch, wherever it comes from."""
        return batch


@dataclass(frozen=True)
class TestSetReader:
    """Read all of a task's test data, or `samples` of them.

    The global generators are seeded by the task alone, so that shuffling and random transforms
    give the same data under every seed and after a resume.
    """

    samples: int | None
    batch_size: int | None
    batching: Batching
    devices: set[torch.device]

    def read(self, data: Any, task: int, rng: np.random.Generator) -> TestSet:
        """Return the test set, with a subset that `rng` chooses, or raise `InputError`."""
        with seeded(task, self.devices), preserve_rng_state(generators=_generators(data)):
            if isinstance(data, IterableDataset):
                data = self._start_of(data, lambda example: 1)
            elif not _is_dataset(data):
                batches = self._unpacked(_batches(data, self.batch_size), _has_length(data))
                return TestSet(self._subset(batches, rng), fingerprint(batches))
            if self.samples is None or self.samples >= len(data):
                batches = self._batched(data)
                return TestSet(batches, fingerprint(batches))
            batches = self._batched(_part(data, self.samples, rng))  # Spares reading the rest.
        with seeded(task, self.devices):
            probe = _part(data, min(PROBE_SIZE, len(data)), np.random.default_rng(0))
            return TestSet(batches, [len(data), *fingerprint(self._batched(probe))])

    def _batched(self, dataset: Any) -> list[TestBatch]:
        has_examples = len(dataset) > 0
        return self._unpacked(
            self.batching.batches(dataset, self.batch_size) if has_examples else []
        )

    def _unpacked(self, loaded: Iterable[Any], has_end: bool = True) -> list[TestBatch]:
        unpacked = map(unpack, map(self.batching.kept, loaded))
        batches = list(filter(len, unpacked if has_end else self._start_of(unpacked, len)))
        if not batches:
            raise InputError("The test data are empty.")
        check_tuples(batches)
        return batches

    def _start_of(self, stream: Iterable[Any], size_of: Callable[[Any], int]) -> list[Any]:
        """Return as much of a stream as `samples` are chosen from, since it may have no end."""
        if self.samples is None or _has_length(stream):
            return list(stream)
        items = []
        count = 0
        for item in stream:
            if count >= max(STREAM_START, 10 * self.samples):
                message = (
                    f"The test data are a stream without a length, so the {self.samples} samples "
                    f"are among its first {count} examples. If it is sorted, shuffle it."
                )
                warnings.warn(message, RunWarning, stacklevel=2)
                break
            items.append(item)
            count += size_of(item)
        return items

    def _subset(self, batches: list[TestBatch], rng: np.random.Generator) -> list[TestBatch]:
        sizes = list(map(len, batches))
        if self.samples is None or self.samples >= sum(sizes):
            return batches
        if not all(batch.is_divisible for batch in batches):  # The fewest whole ones that suffice.
            order = rng.permutation(len(batches))
            count = np.searchsorted(np.cumsum(np.take(sizes, order)), self.samples) + 1
            return [batches[index] for index in sorted(order[:count])]
        chosen = torch.zeros(sum(sizes), dtype=torch.bool)
        chosen[_choose(sum(sizes), self.samples, rng)] = True
        return list(filter(len, map(TestBatch.select, batches, chosen.split(sizes))))


def why_incomplete(data: Any) -> str | None:
    """Say how a data loader leaves out examples that it was given, or return None."""
    if not isinstance(data, DataLoader):
        return None
    sampler = getattr(data.batch_sampler, "sampler", data.sampler)
    processes = getattr(data.batch_sampler, "num_processes", 1)  # Accelerate has prepared it.
    if isinstance(sampler, DistributedSampler):
        processes = sampler.num_replicas
    if processes > 1:
        return (
            f"yields only this process's share of the examples, one in {processes}. "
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


def with_all_shares(data: Any) -> Any:
    """Replace a loader that yields this process's share by one that yields all examples."""
    if not isinstance(data, DataLoader):
        return data
    batches: Any = data.batch_sampler
    if type(data.sampler) is DistributedSampler and data.batch_size:
        batches = BatchSampler(range(len(batches.sampler.dataset)), data.batch_size, False)
    elif hasattr(batches, "num_processes"):
        batches = batches.batch_sampler
    else:
        return data
    kept = {name: getattr(data, name) for name in ("collate_fn", "num_workers", "worker_init_fn")}
    return DataLoader(data.dataset, batch_sampler=batches, **kept)


def holds_examples(data: Any) -> bool:
    """Say whether test data are single examples or whole tensors, and not the user's batches."""
    return isinstance(data, Mapping | IterableDataset) or _is_pair(data) or _is_dataset(data)


def _choose(size: int, samples: int, rng: np.random.Generator) -> list[int]:
    return np.sort(rng.choice(size, samples, replace=False)).tolist()


def _part(dataset: Any, size: int, rng: np.random.Generator) -> Any:
    """Return a subset. A table of Hugging Face stays one, since a trainer may prepare it."""
    chosen = _choose(len(dataset), size, rng)
    return dataset.select(chosen) if hasattr(dataset, "column_names") else Subset(dataset, chosen)


def _generators(data: Any) -> list[torch.Generator]:
    sampler = getattr(getattr(data, "batch_sampler", None), "sampler", None)
    sources = (data, getattr(data, "sampler", None), sampler)
    generators = [getattr(source, "generator", None) for source in sources]
    return [generator for generator in generators if isinstance(generator, torch.Generator)]


def _has_length(data: Any) -> bool:
    """A data loader has `__len__` even where its dataset has none."""
    try:
        len(data)
    except TypeError:
        return False
    return True


def _is_pair(data: Any) -> bool:
    return isinstance(data, tuple | list) and len(data) == 2 and _are_arrays(data)


def _is_dataset(data: Any) -> bool:
    """Say whether `data` holds single examples, by index."""
    if isinstance(data, Tensor | np.ndarray | str | Mapping) or _is_pair(data):
        return False
    holds_batches = isinstance(data, list | tuple) and len(data) and _holds_batch(data[0])
    return hasattr(data, "__getitem__") and hasattr(data, "__len__") and not holds_batches


def _batches(data: Any, size: int | None) -> Iterable[Any]:
    """Return the batches of any test data but a dataset."""
    if isinstance(data, Tensor | np.ndarray | str) or not hasattr(data, "__iter__"):
        raise InputError(
            "Test data must be a pair (inputs, labels), a dict of tensors, a dataset or a data "
            "loader."
        )
    if isinstance(data, Mapping):
        return _split_dict(data, size or _batch_size(data))
    return _split_pair(data[0], data[1], size or BATCH_SIZE) if _is_pair(data) else data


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


def collated(dataset: Any, size: int | None, collate: Collate) -> Iterator[Any]:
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


def fingerprint(batches: Sequence[TestBatch]) -> Fingerprint:
    labels = [batch.labels[batch.labels != IGNORED].cpu().double() for batch in batches]
    label_sum = sum(float(part.nan_to_num(0, 0, 0).sum()) for part in labels)
    return [sum(map(len, labels)), label_sum, sum(map(_input_sum, batches))]


def are_alike(saved: Fingerprint, given: Fingerprint) -> bool:
    """Compare as many numbers as both have. A state of format 1 has none for the inputs."""
    triples = zip(saved, given, _TOLERANCES, strict=False)
    return all(math.isclose(a, b, rel_tol=tolerance) for a, b, tolerance in triples)


def digest(fingerprints: Iterable[Fingerprint]) -> str:
    rounded = [[f"{number:.7g}" for number in numbers] for numbers in fingerprints]
    return hashlib.sha256(json.dumps(rounded).encode()).hexdigest()


def _input_sum(batch: TestBatch) -> float:
    """Weight each value by its place in its example, so that a rotation changes the sum."""
    inputs = tensors_in(batch.inputs)
    total = 0.0
    if isinstance(batch.get(TOKENS), Tensor):  # Its masks and positions depend on the padding.
        inputs = [values for values in inputs if values.is_floating_point()]
        total = _token_sum(batch)
    for values in inputs:
        rows = torch.atleast_1d(values.cpu().to_dense().real).nan_to_num(0, 0, 0)
        # Never negative, so that nothing cancels, and 0 for padding with zeros.
        sizes = sum(
            part.double().abs().sum(0) + part.double().sum(0) / 2 for part in rows.split(64)
        )
        columns = torch.as_tensor(sizes).flatten()
        total += float(columns @ _weights(torch.arange(len(columns))))
    return total


def _token_sum(batch: TestBatch) -> float:
    tokens = batch.get(TOKENS).cpu()
    mask = batch.get("attention_mask")
    places = batch.get("position_ids")
    is_text = torch.ones_like(tokens)
    if isinstance(mask, Tensor) and mask.shape == tokens.shape:
        is_text = (mask.cpu() != 0).long()
    if not isinstance(places, Tensor) or places.shape != tokens.shape:
        places = is_text.cumsum(-1) - 1
    return float((tokens * is_text * _weights(places.cpu())).sum())


def _weights(places: Tensor) -> Tensor:
    """Return an irregular number between 0 and 1 for each place."""
    return (((places.long() + 1) * 40503 % _PRIME) ** 3 % _PRIME).double() / _PRIME
