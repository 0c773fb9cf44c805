"""One task's test data, from tensors, a dataset or a data loader, read once and kept."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

from stability_gap.errors import InputError
from stability_gap.utils.isolation import preserve_rng_state

Batch = tuple[Any, Tensor]  # Inputs, which may be a dict or a list of tensors, and labels.


def read_batches(
    data: Any, samples: int | None, batch_size: int, rng: np.random.Generator
) -> list[Batch]:
    """Read all examples of `data`, or `samples` of them chosen by `rng`."""
    sampler = getattr(getattr(data, "batch_sampler", None), "sampler", None)
    sources = (data, getattr(data, "sampler", None), sampler)
    generators = [getattr(source, "generator", None) for source in sources]
    with preserve_rng_state(generators=[g for g in generators if isinstance(g, torch.Generator)]):
        batches = [_checked(batch) for batch in _batches(data, samples, batch_size, rng)]
    sizes = [len(labels) for _, labels in batches]
    if not sum(sizes):
        raise InputError("The test data are empty.")
    if samples is not None and samples < sum(sizes):
        chosen = torch.zeros(sum(sizes), dtype=torch.bool)
        chosen[_choose(sum(sizes), samples, rng)] = True
        parts = zip(batches, chosen.split(sizes), strict=True)
        batches = [tree_map_only(Tensor, itemgetter(keep), batch) for batch, keep in parts]
    return [batch for batch in batches if len(batch[1])]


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
    data: Any, samples: int | None, batch_size: int, rng: np.random.Generator
) -> Iterable[Any]:
    if isinstance(data, Tensor | np.ndarray | str | Mapping):
        data = None
    if isinstance(data, tuple | list) and len(data) == 2 and _are_arrays(data):
        return _split(data[0], data[1], batch_size)
    if isinstance(data, IterableDataset):
        return DataLoader(data, batch_size)
    if hasattr(data, "__getitem__") and hasattr(data, "__len__"):
        if len(data) and isinstance(data, list | tuple) and _holds_batch(data[0]):
            return data
        if samples is not None and samples < len(data):  # Spares reading the rest.
            data = Subset(data, _choose(len(data), samples, rng))
        return DataLoader(data, batch_size)
    if isinstance(data, Iterable):
        return data
    raise InputError("Test data must be a pair (inputs, labels), a dataset or a data loader.")


def _are_arrays(pair: Any) -> bool:
    return all(isinstance(part, Tensor | np.ndarray) for part in pair)


def _holds_batch(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) > 1 and np.ndim(item[1]) > 0


def _split(inputs: Any, labels: Any, batch_size: int) -> Iterator[Batch]:
    if len(inputs) != len(labels):
        raise InputError(f"The test data have {len(inputs)} inputs but {len(labels)} labels.")
    inputs, labels = (torch.as_tensor(part).split(batch_size) for part in (inputs, labels))
    return zip(inputs, labels, strict=True)


def _checked(batch: Any) -> Batch:
    """Check and copy a batch, since the model or the loader may write into the original."""
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise InputError(
            f"A test batch must begin with inputs and labels, but is a {type(batch).__name__}. "
            "Pass a generator of (inputs, labels) instead."
        )
    try:
        labels = torch.as_tensor(batch[1])
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The test labels are not class numbers: {error}") from error
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1 or (labels < 0).any() or (labels != labels.long()).any():
        raise InputError(
            "The test labels must be one class number from 0 on per example, not one-hot rows or "
            f"fractions. These have the shape {list(labels.shape)}."
        )
    return tree_map_only(Tensor, lambda x: x.detach().clone(), (batch[0], labels.long()))
