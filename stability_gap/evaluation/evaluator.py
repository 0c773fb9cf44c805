"""Count the right answers on each task, at the steps that the schedule names."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import torch
from torch import Tensor, nn

from stability_gap.evaluation.reference import ReferenceEngine
from stability_gap.evaluation.schedule import EvalSchedule
from stability_gap.evaluation.weights import EvaluatedWeights
from stability_gap.utils.hardware import use_threads
from stability_gap.utils.isolation import preserve_rng_state

BACKLOG = 3  # Evaluations that may wait per helper thread, each with a copy of the model.


class Evaluator:
    """Evaluate copies of the model, so that the one in training is only ever read.

    `helpers` threads evaluate while the caller trains on. When they fall behind, the caller
    evaluates a step itself, which keeps every core busy.
    """

    def __init__(
        self,
        weights: EvaluatedWeights,
        engine: ReferenceEngine,
        schedule: EvalSchedule,
        seed: int,
        helpers: int = 0,
    ) -> None:
        self._weights, self._engine, self._schedule, self._seed = weights, engine, schedule, seed
        self._device = engine.tests[0].labels.device
        shape = len(schedule.steps), len(engine.tests)
        self._correct = torch.full(shape, -1, device=self._device)
        self._spare_copies: deque[nn.Module] = deque()
        self._pending: deque[Future[None]] = deque()
        self._backlog = BACKLOG * helpers
        self._pool = ThreadPoolExecutor(max(helpers, 1), initializer=use_threads, initargs=(1,))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def evaluate(self, step: int) -> None:
        """Evaluate every task so far, if that is due at this step."""
        if step not in self._schedule.rows:
            return
        if not self._weights.is_static():  # It may draw random numbers in eval mode too.
            with preserve_rng_state([self._device]):
                self._count(self._weights.copy(), step)
            return
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()
        spare = self._spare_copies.pop() if self._spare_copies else None
        self._hand_over(self._weights.copy(spare), step)

    def counts(self) -> Tensor:
        """Return the right answers so far. Writing into them restores a checkpoint."""
        while self._pending:
            self._pending.popleft().result()
        return self._correct

    def _hand_over(self, model: nn.Module, step: int) -> None:
        if len(self._pending) < self._backlog:
            self._pending.append(self._pool.submit(self._count_and_recycle, model, step))
        else:
            self._count_and_recycle(model, step)

    def _count_and_recycle(self, model: nn.Module, step: int) -> None:
        self._count(model, step)
        self._spare_copies.append(model)

    @torch.no_grad()
    def _count(self, model: nn.Module, step: int) -> None:
        schedule = self._schedule
        picks = [schedule.images(self._seed, step, task) for task in schedule.tasks_at(step)]
        same_images = self._engine.tasks_are_equal and schedule.config.samples is None
        counts = self._engine.correct(model, picks[:1] if same_images else picks)
        self._correct[schedule.rows[step], : len(picks)] = counts


class AlternatingEvaluator(Evaluator):
    """Let the caller train on all cores, and pause it for rounds of one evaluation per thread.

    That is quicker than splitting each of an evaluation's small products over the threads.
    """

    def __init__(
        self,
        weights: EvaluatedWeights,
        engine: ReferenceEngine,
        schedule: EvalSchedule,
        seed: int,
        threads: int,
    ) -> None:
        super().__init__(weights, engine, schedule, seed, threads)
        self._waiting: list[tuple[nn.Module, int]] = []
        self._round = 2 * threads

    def counts(self) -> Tensor:
        self._count_waiting()
        return self._correct

    def _hand_over(self, model: nn.Module, step: int) -> None:
        self._waiting.append((model, step))
        if len(self._waiting) == self._round:
            self._count_waiting()

    def _count_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        for future in [self._pool.submit(self._count_and_recycle, *job) for job in waiting]:
            future.result()
