"""Sources of examples, the batches that they give, and the stream of a task's batches."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from stability_gap.data.ramp import Ramp
from stability_gap.errors import InputError
from stability_gap.objectives.base import Objective
from stability_gap.objectives.classification import Classification, mask_logits
from stability_gap.utils.streams import Stream, generator

Rows = NDArray[np.intp]
MakeRng = Callable[[], np.random.Generator | None]
Augment = Callable[[Tensor, np.random.Generator], Tensor]
_CHUNK = 64  # Examples that are fetched at once in a pass over a source.


class Source(ABC):
    """Numbered examples that are fetched as they are needed. `Examples` is one kind.

    Attributes:
        objective: The loss that the examples are trained by, and the score that evaluates them.
        shape: The shape of one input, which the model is built for.

    Example:
        class Numbers(Source):
            shape = (1,)

            def __len__(self):
                return 1000

            def fetch(self, rows, rng):
                numbers = torch.from_numpy(rows)
                return Batch(numbers[:, None] / 1000, numbers // 500)

            def digest(self):
                return "0 to 999"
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

    def to(self, device: torch.device) -> "Source":
        """Return a source whose batches lie on `device`."""
        return _Subset(self, np.arange(len(self)), device) if device.type != "cpu" else self

    def subset(self, rows: Rows) -> "Source":
        """Return a source of these examples only."""
        return _Subset(self, rows)

    def class_labels(self) -> Tensor:
        """Return each example's class, on the CPU. A subclass may know them without fetching."""
        chunks = np.split(np.arange(len(self)), range(_CHUNK, len(self), _CHUNK))
        return torch.cat([self.fetch(rows, None).labels.cpu() for rows in chunks])

    @staticmethod
    def fetch_together(parts: Sequence[tuple["Source", Rows]], make_rng: MakeRng) -> "Batch":
        """Fetch some rows of each source, as one batch. A subclass may know a quicker way."""
        rng = make_rng()
        return concatenate([source.fetch(rows, rng) for source, rows in parts])


class _Subset(Source):
    """Some rows of another source, moved to `device` if there is one."""

    def __init__(self, whole: Source, rows: Rows, device: torch.device | None = None) -> None:
        self.objective = whole.objective
        self.shape = whole.shape
        self._whole = whole
        self._rows = rows
        self._device = device

    def __len__(self) -> int:
        return len(self._rows)

    def fetch(self, rows: Rows, rng: np.random.Generator | None) -> "Batch":
        batch = self._whole.fetch(self._rows[rows], rng)
        return batch._with_tensors(lambda tensor: tensor.to(self._device))

    def digest(self) -> str:
        return hashlib.sha256(self._whole.digest().encode() + self._rows.tobytes()).hexdigest()

    def class_labels(self) -> Tensor:
        return self._whole.class_labels()[self._rows]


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
        extras: A method's own tensors with a row per example, such as stored logits.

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
    extras: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        tasks: Sequence[Source],
        rows: Sequence[Rows],
        weights: Sequence[float] | None = None,
        memories: tuple["Batch", ...] = (),
        extras: Mapping[str, Tensor] | None = None,
    ) -> "Batch":
        """Make a batch of the examples `rows[i]` of each `tasks[i]`, with the other attributes.

        While a method draws its batches, this also applies `scenario.ramp` and `data.augment`.
        """
        stream = _drawing.get()
        extras = extras or {}
        if stream is None:
            return _fetch(cls, tasks, rows, weights, memories, extras, lambda: None, None)
        if stream.ramp and (mixed := stream.ramp.mix(tasks, rows, stream.step_in_task)):
            tasks, rows, order = mixed
            weights = None if weights is None else [weights[place] for place in order]
            extras = {name: values[order] for name, values in extras.items()}
        make_rng = stream.register(rows)
        if stream.is_skipping:
            tasks = list(tasks)
            rows = [task_rows.copy() for task_rows in rows]
        fetch = partial(
            _fetch, cls, tasks, rows, weights, memories, extras, make_rng, stream.augment
        )
        return stream.defer(fetch) if stream.is_skipping else fetch()

    def select(self, rows: slice | Rows) -> "Batch":
        """Return a batch of these examples, which may repeat. Their weights stay as they are."""
        part = self._with_tensors(lambda tensor: tensor[rows])
        return replace(part, sizes=(len(part.labels),))

    def _with_tensors(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """Return the batch with `change` applied to each tensor that has a row per example."""
        names = ("inputs", "labels", "outputs", "weights", "extras")
        present = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        return replace(self, **tree_map(change, present))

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
    extras: Mapping[str, Tensor],
    make_rng: MakeRng,
    augment: Augment | None,
) -> Batch:
    parts = [(task, picks) for task, picks in zip(tasks, rows, strict=True) if len(picks)]
    batch = tasks[0].fetch_together(parts or [(tasks[0], rows[0])], make_rng)
    inputs = batch.inputs
    if augment and (rng := make_rng()):
        inputs = augment(inputs, rng.spawn(1)[0])  # The sources have drawn from `rng` itself.
    return kind(
        inputs=inputs,
        labels=batch.labels,
        outputs=batch.outputs,
        weights=None if weights is None else torch.tensor(weights, device=batch.labels.device),
        memories=memories,
        sizes=tuple(map(len, rows)),
        objective=tasks[0].objective,
        extras=extras,
    )


def ramped(tasks: Sequence[Source], rows: Sequence[Rows]) -> list[Rows]:
    """Return the rows of all `tasks` so far that `Batch.of` may train on in place of `rows`.

    A method that keeps rows calls this first, so that it keeps none that `scenario.ramp` still
    holds back. `Batch.of` leaves the returned rows as they are, now and later.
    """
    stream = _drawing.get()
    mixed = stream and stream.ramp and stream.ramp.mix(tasks, rows, stream.step_in_task)
    return list(mixed[1] if mixed else rows)


def concatenate(batches: Sequence[Batch]) -> Batch:
    """Join batches as sources give them: their inputs, labels and outputs."""
    outputs = [batch.outputs for batch in batches if batch.outputs is not None]
    return Batch(
        _join([batch.inputs for batch in batches]),
        _join([batch.labels for batch in batches]),
        torch.cat(outputs) if outputs else None,
    )


def _join(parts: list[Any]) -> Any:
    """Join tensors, or dicts of them, along the examples."""
    if isinstance(parts[0], Mapping):
        return {name: _join([part[name] for part in parts]) for name in parts[0]}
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
        ramp: Lets the task's examples in gradually.
        augment: Changes the inputs of each batch at random.
    """

    def __init__(
        self,
        open_batches: Callable[[], Iterable[Batch]],
        seed: int,
        step: int,
        ramp: Ramp | None = None,
        augment: Augment | None = None,
    ) -> None:
        self.ramp = ramp
        self.augment = augment
        self.step_in_task = 0
        self._open_batches = open_batches
        self._batches: Iterator[Batch] | None = None
        self._seed = seed
        self._start = step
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
        if self.step_in_task == 0:
            self._check_batch_of_was_used()
        self.step_in_task += 1
        self._calls_in_step = 0
        return self._last

    def _check_batch_of_was_used(self) -> None:
        """Refuse a method that would silently train without the ramp or the augmentation."""
        if (self.ramp and not self.ramp.was_used) or (self.augment and not self._calls_in_step):
            raise InputError(
                "Under scenario.ramp or data.augment, a method must make its batches with "
                "Batch.of(tasks, rows), from the tasks that it is given and with the newest last."
            )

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
        step = self._start + self.step_in_task
        return partial(generator, self._seed, Stream.BATCH, step, self._calls_in_step)


_drawing: ContextVar[BatchStream | None] = ContextVar("drawing", default=None)
