"""When to evaluate and on which images, and the curves that come of it."""

import copy
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import lru_cache
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from stability_gap.config.schema import Evaluation
from stability_gap.data.examples import Examples
from stability_gap.evaluation.reference import ReferenceEngine, Rows
from stability_gap.evaluation.weights import copy_state
from stability_gap.metrics.curves import Curves
from stability_gap.models.perceptron import linear_layers
from stability_gap.utils.hardware import use_threads
from stability_gap.utils.isolation import preserve_rng_state, tensors
from stability_gap.utils.streams import Stream, generator

BACKLOG = 3  # Evaluations that may wait per helper thread, each with a copy of the model.


def schedule(bounds: Sequence[int], every: int) -> Rows:
    """The evaluated steps: multiples of `every`, and the last two steps of each task."""
    ends = np.array(bounds[1:])
    return np.unique(np.concatenate([np.arange(0, ends[-1], every), ends - 1, ends]))


def draw(seed: int, step: int, task: int, size: int, settings: Evaluation) -> Rows:
    """Which of `size` images evaluate `task` at `step`."""
    if settings.samples is None or settings.samples >= size:
        return np.arange(size)
    if settings.resample:
        return _choose(seed, size, settings.samples, task, step)
    return _fixed(seed, size, settings.samples, task)


def _choose(seed: int, size: int, samples: int, *place: int) -> Rows:
    stream = generator(seed, Stream.EVALUATION, *place)
    return stream.choice(size, samples, replace=False, shuffle=False)


_fixed = lru_cache(maxsize=256)(_choose)


def as_curves(
    correct: Tensor, tests: Sequence[Examples], bounds: Sequence[int], settings: Evaluation
) -> Curves:
    """From the counts of right answers [evaluated steps, tasks], which are -1 before a task."""
    counts = correct.cpu().numpy()
    sizes = np.array([min(settings.samples or len(test), len(test)) for test in tests])
    accuracy = np.where(counts < 0, np.nan, 100 * counts / sizes)
    return Curves(schedule(bounds, settings.every), accuracy, tuple(bounds[1:-1]))


class _Snapshot:
    def __init__(self, model: nn.Module) -> None:
        self.model = copy.deepcopy(model).eval()
        self.tensors = tensors(self.model)


class Evaluator:
    """Evaluates copies of the model, so that the one in training is only ever read.

    `helpers` threads evaluate while the caller trains on. When they fall behind, the caller
    evaluates a step itself, which keeps every core busy.
    """

    def __init__(
        self,
        model: nn.Module,
        engine: ReferenceEngine,
        settings: Evaluation,
        bounds: Sequence[int],
        seed: int,
        helpers: int = 0,
    ) -> None:
        self._model, self._engine, self._settings, self._seed = model, engine, settings, seed
        self._bounds, self._steps = bounds, schedule(bounds, settings.every)
        self._rows = {step: row for row, step in enumerate(self._steps.tolist())}
        self._device = engine.tests[0].labels.device
        self._correct = torch.full((len(self._steps), len(engine.tests)), -1, device=self._device)
        # Other models than perceptrons may replace their buffers.
        self._tensors = tensors(model) if linear_layers(model) else None
        self._spare: deque[_Snapshot] = deque()
        self._pending: deque[Future[None]] = deque()
        self._backlog = BACKLOG * helpers
        self._pool = ThreadPoolExecutor(max(helpers, 1), initializer=use_threads, initargs=(1,))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def observe(self, step: int) -> None:
        """Call at every step."""
        if (row := self._rows.get(step)) is None:
            return
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()
        snapshot = self._spare.pop() if self._spare else _Snapshot(self._model)
        with torch.no_grad():
            if self._tensors:
                torch._foreach_copy_(snapshot.tensors, self._tensors)
            else:
                copy_state(self._model, snapshot.model)
        if len(self._pending) < self._backlog:
            self._pending.append(self._pool.submit(self._evaluate, snapshot, row))
        else:  # Other models than perceptrons may draw random numbers in eval mode too.
            with nullcontext() if self._tensors else preserve_rng_state([self._device]):
                self._evaluate(snapshot, row)

    def counts(self) -> Tensor:
        """The right answers so far. Writing into them restores a checkpoint."""
        while self._pending:
            self._pending.popleft().result()
        return self._correct

    def curves(self) -> Curves:
        return as_curves(self.counts(), self._engine.tests, self._bounds, self._settings)

    @torch.no_grad()
    def _evaluate(self, snapshot: _Snapshot, row: int) -> None:
        step = int(self._steps[row])
        tests = self._engine.tests[: bisect_right(self._bounds, step)]
        picks = [draw(self._seed, step, i, len(t), self._settings) for i, t in enumerate(tests)]
        once = self._engine.alike and self._settings.samples is None
        counts = self._engine.correct(snapshot.model, picks[:1] if once else picks)
        self._correct[row, : len(picks)] = counts
        self._spare.append(snapshot)
