"""Share a recording's evaluation out among the processes of a distributed training.

Every rank holds all test batches and the whole recording, and takes the same steps. Each calls the
model on its share of the batches, all get all results, and only rank 0 writes.

Ranks talk through one collective, `exchange`. A rank that fails within `together` answers the
others' next exchange with its error, wherever that is. So all raise, and none is left waiting.
"""

import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.utils._pytree import tree_leaves

from stability_gap.errors import InputError, RunWarning, describe
from stability_gap.evaluation.batches import TestBatch, map_tensors
from stability_gap.evaluation.predictions import Prediction
from stability_gap.evaluation.testset import TestSet, are_alike, fingerprint
from stability_gap.utils.isolation import swapped, with_copies

Value = TypeVar("Value")
_FAILED = "an error"


class Ranks:
    """All processes if `is_shared`, and else this one alone, for which nothing is exchanged."""

    def __init__(self, is_shared: bool = False) -> None:
        is_shared = is_shared and distributed.is_initialized()
        self.count = distributed.get_world_size() if is_shared else 1
        self.rank = distributed.get_rank() if is_shared else 0
        self._failure: Exception | None = None  # Of which all ranks know, until `together` ends.

    def meet(self, seconds: float) -> None:
        """Raise `InputError` on rank 0 if the other ranks do not come here within `seconds`.

        A collective would wait for them without an end, or be paired with one of the training.
        """
        if self.count == 1:
            return
        store = distributed.distributed_c10d._get_default_store()
        meeting = store.add(f"stability_gap/{self.rank}", 1)
        keys = [f"stability_gap/{rank}/{meeting}" for rank in range(self.count)]
        store.set(keys[self.rank], "")
        try:
            store.wait(keys if self.rank == 0 else [], timedelta(seconds=seconds))
        except RuntimeError:
            store.add("stability_gap/0", -1)
            raise InputError(
                "Every rank must have the callback, or the recorder if that has a sharded model or "
                f"distributed=True, but not all have begun to record within {seconds} seconds. If "
                "they are only late, call torch.distributed.barrier() before."
            ) from None

    def exchange(self, topic: str, value: Any = None) -> list[Any]:
        """Return every rank's `value`, or raise the error of a rank that has failed."""
        if self.count == 1:
            return [value]
        if self._failure:  # The caller has caught it, and the others are gone.
            raise self._failure
        try:
            return self._values(topic, self._gather(topic, value))
        except Exception as error:
            self._failure = error
            raise

    def first(self, topic: str, value: Value) -> Value:
        """Return rank 0's `value`."""
        return self.exchange(topic, value)[0]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise an error on all ranks if the block raises one on any. These blocks do not nest."""
        try:
            yield
            self.exchange("the end of a block")
        except Exception as error:
            if self.count > 1 and not self._failure:
                kind = type(error) if isinstance(error, InputError | OSError) else RuntimeError
                self._gather(_FAILED, (kind, describe(error)))
            raise
        finally:
            self._failure = None

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        """Yield `function(item)` for all items, in their order, of which each rank does its share.

        A rank whose share has run out repeats an item, since a sharded model needs all ranks.
        """
        for start in range(0, len(items), self.count):
            group = items[start : start + self.count]
            result = function(group[min(self.rank, len(group) - 1)])
            if self.count == 1:
                yield result
                continue
            device = result.outputs.device if isinstance(result, Prediction) else "cpu"
            for one in self.exchange("a batch's result", _moved(result, "cpu"))[: len(group)]:
                yield _moved(one, device)

    def agreed(self, test: TestSet, may_halve: bool) -> TestSet:
        """Return rank 0's test set on every rank. Another rank may have shuffled its own otherwise.

        With `may_halve`, batches are halved until each rank has as many to evaluate.
        """
        if self.count == 1:
            return test
        batches = _halved(test.batches, self.count) if may_halve else test.batches
        sources = self.exchange("test data", test.source or [0])
        if not all(are_alike(source, sources[0]) for source in sources):
            message = "The ranks have different test data, and only those of rank 0 are evaluated."
            warnings.warn(message, RunWarning, stacklevel=2)
        first, *others = self.exchange("test batches", [fingerprint([batch]) for batch in batches])
        if not all(len(sums) == len(first) and all(map(are_alike, sums, first)) for sums in others):
            batches = [self._batch_of_rank_0(batches, place) for place in range(len(first))]
        return replace(test, batches=batches)

    def _batch_of_rank_0(self, batches: list[TestBatch], place: int) -> TestBatch:
        """Pickle the batch beforehand, since the other ranks would not learn of that failing."""
        content = b""
        if self.rank == 0:
            content = pickle.dumps(map_tensors(Tensor.cpu, vars(batches[place])))
        return TestBatch(**pickle.loads(self.first("a test batch", content)))

    @contextmanager
    def buffers_of_rank_0(self, model: nn.Module) -> Iterator[None]:
        """Evaluate the model that gets saved. Each rank has its own statistics of batch norm."""
        saved = (
            buffer
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        )
        copies = with_copies(saved) if self.count > 1 else []
        if copies:
            self.exchange("buffers")
        for _, values in copies:
            distributed.broadcast(values, src=0)
        with swapped(copies):
            yield

    def _gather(self, topic: str, value: Any) -> list[Any]:
        messages: list[Any] = [None] * self.count
        distributed.all_gather_object(messages, (topic, value))
        return messages

    def _values(self, topic: str, messages: list[Any]) -> list[Any]:
        for rank, (their_topic, value) in enumerate(messages):
            if their_topic == _FAILED:
                kind, cause = value
                raise kind(f"On rank {rank}: {cause}")
        for rank, (their_topic, _) in enumerate(messages):
            if their_topic != topic:
                raise InputError(
                    f"The ranks must call the recorder and a sharded model alike, but rank {rank} "
                    f"is at {their_topic}, and rank {self.rank} at {topic}."
                )
        return [value for _, value in messages]


def _moved(result: Any, device: torch.device | str) -> Any:
    if not isinstance(result, Prediction):
        return result
    return Prediction(result.outputs.to(device), result.labels.to(device))


def _halved(batches: list[TestBatch], ranks: int) -> list[TestBatch]:
    """Halve the largest batches until their number is a multiple of `ranks`, where that works."""
    batches = list(batches)
    while len(batches) % ranks:
        sizes = [len(batch) if _can_be_halved(batch) else 0 for batch in batches]
        if max(sizes) < 2:
            break
        place = sizes.index(max(sizes))
        half = torch.arange(max(sizes)) < max(sizes) // 2
        batches[place : place + 1] = [batches[place].select(keep) for keep in (half, ~half)]
    return batches


def _can_be_halved(batch: TestBatch) -> bool:
    """Texts as strings and graphs have a row per example too, but no tensor that could be cut."""
    return batch.is_divisible and all(map(torch.is_tensor, tree_leaves(batch.inputs)))
