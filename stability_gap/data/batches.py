"""Sources of examples, the batches that they give, and the stream of a task's batches."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves

from stability_gap.objectives.base import Objective
from stability_gap.objectives.classification import Classification, mask_logits
from stability_gap.utils.streams import Stream, generator

Rows = NDArray[np.intp]
MakeRng = Callable[[], np.random.Generator | None]


class Source(ABC):
    """Numbered examples that are fetched as they are needed. `Examples` is one kind.

    Attributes:
        objective: The loss that the examples are trained by, and the score that evaluates them.
        shape: The shape of one input, which the model is built for.
    """

    objective: Objective = Classification()
    shape: tuple[int, ...]

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of examples."""

    @abstractmethod
    def fetch(self, rows: Rows, rng: np.random.Generator | None) -> "Batch":
        """Return these examples, on the run's device.

        The result may depend only on `rows` and `rng`. A training batch gets a generator that the
        seed and the step fix. A measurement gets None, and takes the examples unaugmented.
        """

    @abstractmethod
    def digest(self) -> str:
        """Return a hash of the examples. A stored run is reused only while it stays the same."""

    @staticmethod
    def fetch_together(parts: Sequence[tuple["Source", Rows]], make_rng: MakeRng) -> "Batch":
        """Fetch some rows of each source, as one batch. A subclass may know a quicker way."""
        rng = make_rng()
        batches = [source.fetch(rows, rng) for source, rows in parts]
        outputs = [batch.outputs for batch in batches if batch.outputs is not None]
        return Batch(
            _concatenate([batch.inputs for batch in batches]),
            _concatenate([batch.labels for batch in batches]),
            torch.cat(outputs) if outputs else None,
        )


@dataclass(frozen=True)
class Batch:
    """The examples of one update.

    Attributes:
        inputs: float32 `[examples, *shape]`, or a dict of the model's keyword arguments.
        labels: The target of each example, such as its class number.
        outputs: If given, [examples, classes]: the classes that each example may be given.
        weights: Each example's share of the loss. The shares are equal if it is None.
        memories: Batches of old examples that a method compares this one with.
        sizes: How many examples are from each task that `of` was given, in that order.
        objective: That of the tasks.

    Example:
        >>> batch = Batch.of(tasks[-1:], [rng.choice(len(tasks[-1]), 128)])
        >>> batch.loss(model(batch.inputs))
    """

    inputs: Any
    labels: Tensor
    outputs: Tensor | None = None
    weights: Tensor | None = None
    memories: tuple["Batch", ...] = ()
    sizes: tuple[int, ...] = ()
    objective: Objective = Source.objective

    @classmethod
    def of(
        cls,
        tasks: Sequence[Source],
        rows: Sequence[Rows],
        weights: Sequence[float] | None = None,
        memories: tuple["Batch", ...] = (),
    ) -> "Batch":
        """Make a batch of the examples `rows[i]` of each `tasks[i]`, with the other attributes."""
        stream = _drawing.get()
        if stream is None:
            return _fetch(cls, tasks, rows, weights, memories, lambda: None)
        make_rng = stream.register(rows)
        if not stream.is_skipping:
            return _fetch(cls, tasks, rows, weights, memories, make_rng)
        rows = [task_rows.copy() for task_rows in rows]
        return stream.defer(partial(_fetch, cls, list(tasks), rows, weights, memories, make_rng))

    def allowed(self, logits: Tensor) -> Tensor:
        """Set the logits of the classes outside `outputs` to minus infinity."""
        return mask_logits(logits, self.outputs)

    def mean(self, losses: Tensor) -> Tensor:
        """Average one loss per example, by `weights`."""
        return losses.mean() if self.weights is None else losses @ self.weights

    def loss(self, logits: Tensor) -> Tensor:
        """Return the mean loss: for a classifier, the cross-entropy within `outputs`."""
        return self.mean(self.objective.loss_from_logits(logits, self))


def _fetch(
    kind: type[Batch],
    tasks: Sequence[Source],
    rows: Sequence[Rows],
    weights: Sequence[float] | None,
    memories: tuple[Batch, ...],
    make_rng: MakeRng,
) -> Batch:
    parts = [(task, picks) for task, picks in zip(tasks, rows, strict=True) if len(picks)]
    batch = tasks[0].fetch_together(parts or [(tasks[0], rows[0])], make_rng)
    return kind(
        inputs=batch.inputs,
        labels=batch.labels,
        outputs=batch.outputs,
        weights=None if weights is None else torch.tensor(weights, device=batch.labels.device),
        memories=memories,
        sizes=tuple(map(len, rows)),
        objective=tasks[0].objective,
    )


def _concatenate(parts: list[Any]) -> Any:
    """Join tensors, or dicts of them, along the examples."""
    if isinstance(parts[0], Mapping):
        return {name: _concatenate([part[name] for part in parts]) for name in parts[0]}
    return torch.cat(parts)


class _SkippedBatch(Batch):
    """Stands for a batch that a resume passes over. It is fetched only if somebody reads it."""

    def __init__(self, fetch: Callable[[], Batch]) -> None:
        object.__setattr__(self, "_fetch", fetch)

    def __getattribute__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_fetch")(), name)


class BatchStream:
    """The batches of one task, as a method yields them.

    The method chooses rows and calls `Batch.of`, which knows neither the seed nor the step. While
    the method draws, `Batch.of` finds this stream, and gets its generator from `register`.

    Args:
        open_batches: Calls the method's `batches`.
        seed: The run's seed.
        step: The number of updates before the task.
    """

    def __init__(self, open_batches: Callable[[], Iterable[Batch]], seed: int, step: int) -> None:
        self._open_batches = open_batches
        self._batches: Iterator[Batch] | None = None
        self._seed = seed
        self._step = step
        self._calls_in_step = 0
        self._rows_hash = hashlib.sha256()
        self.is_skipping = False
        self._last: Batch | None = None
        self._has_fetched_skipped = False

    @property
    def rows_digest(self) -> str:
        """A hash of all rows that the method has chosen so far."""
        return self._rows_hash.hexdigest()

    def draw(self) -> Batch:
        """Return the next update's batch."""
        token = _drawing.set(self)
        try:
            if self._batches is None:
                self._batches = iter(self._open_batches())
            self._last = next(self._batches, None)
        finally:
            _drawing.reset(token)
        if self._last is None:
            raise RuntimeError("the method's batches ran out; they must go on without end")
        self._step += 1
        self._calls_in_step = 0
        return self._last

    def skip(self, count: int) -> None:
        """Let the method choose the rows of `count` batches, without fetching their examples."""
        self.is_skipping = True
        for _ in range(count):
            self.draw()
        self.is_skipping = False

    def last_digest(self) -> str:
        """Return a hash of the last batch's inputs and labels."""
        digest = hashlib.sha256()
        if self._last is not None:
            for tensor in tree_leaves([self._last.inputs, self._last.labels]):
                digest.update(tensor.detach().cpu().double().numpy().tobytes())
        return digest.hexdigest()

    def matches(self, rows_digest: str | None, last_digest: str | None) -> bool:
        """Say whether `skip` has led to the batches that gave these digests. None is unknown."""
        if rows_digest not in (None, self.rows_digest):
            return False
        is_untouched = type(self._last) is _SkippedBatch and not self._has_fetched_skipped
        if last_digest is None or (rows_digest and is_untouched):
            return True
        return last_digest == self.last_digest()

    def defer(self, fetch: Callable[[], Batch]) -> Batch:
        """Return a batch that calls `fetch` when it is first read."""

        @cache
        def fetch_once() -> Batch:
            self._has_fetched_skipped = True
            return fetch()

        return _SkippedBatch(fetch_once)

    def register(self, rows: Sequence[Rows]) -> MakeRng:
        """Note the rows of one call of `Batch.of`, and return what makes their generator."""
        for task_rows in rows:
            self._rows_hash.update(task_rows.tobytes() + b"|")
        self._calls_in_step += 1
        return partial(generator, self._seed, Stream.BATCH, self._step, self._calls_in_step)


_drawing: ContextVar[BatchStream | None] = ContextVar("drawing", default=None)
