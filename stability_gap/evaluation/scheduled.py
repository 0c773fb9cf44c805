"""Evaluate a run of our trainer at the steps that its schedule names, and keep the scores."""

from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from stability_gap.data.batches import Rows
from stability_gap.evaluation.evaluator import Evaluation, Evaluator
from stability_gap.evaluation.schedule import EvalSchedule
from stability_gap.metrics.curves import Values
from stability_gap.models.inspection import structure
from stability_gap.utils.hardware import use_threads
from stability_gap.utils.isolation import deep_copy, swapped, tensors

BACKLOG = 3  # Evaluations that may wait per helper thread, each with a copy of the model.


class ScheduledEvaluator:
    """Call an evaluator whenever that is due.

    A small, plain perceptron can be evaluated on copies instead, by helper threads, while the
    caller trains on. When the helpers fall behind, the caller evaluates a step itself.

    Args:
        evaluator: Its engine takes the rows of each task's test examples.
        schedule: The steps, and the rows for each.
        seed: The run's seed.
        helpers: The number of helper threads.
        in_rounds: Whether the caller trains on all cores, and pauses for rounds of evaluations.
            That is quicker than splitting each of an evaluation's small products over the threads.
        can_copy: Says whether the model is still such a perceptron, with only other weights.
    """

    def __init__(
        self,
        evaluator: Evaluator[Rows],
        schedule: EvalSchedule,
        seed: int,
        helpers: int = 0,
        in_rounds: bool = False,
        can_copy: Callable[[], bool] = lambda: False,
    ) -> None:
        self._evaluator = evaluator
        self._schedule = schedule
        self._seed = seed
        self._helpers = helpers
        self._in_rounds = in_rounds
        self._can_copy = can_copy
        self._scores = np.full((len(schedule.steps), len(schedule.sizes)), np.nan)
        self._checked_layers: list[str] | None = None
        self._spare_copies: deque[nn.Module] = deque()
        self._next_round: list[tuple[nn.Module, int]] = []  # Each copy with its step.
        self._pending: deque[Future[None]] = deque()
        self._pool = ThreadPoolExecutor(max(helpers, 1), initializer=use_threads, initargs=(1,))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def evaluate(self, step: int) -> None:
        """Evaluate every task so far, if that is due at this step."""
        in_place = not self._can_copy()
        if in_place:
            self._check_if_changed()  # At every step, since a probe may be due.
        if step not in self._schedule.rows:
            return
        if in_place:
            self._keep(step, self._evaluator.evaluate(self._schedule.picks(self._seed, step)))
            return
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()
        model = self._copy()
        if self._in_rounds:
            self._next_round.append((model, step))
            if len(self._next_round) == 2 * self._helpers:
                self._finish()
        elif len(self._pending) < BACKLOG * self._helpers:
            self._pending.append(self._pool.submit(self._evaluate_copy, model, step))
        else:
            self._evaluate_copy(model, step)

    def scores(self) -> Values:
        """Return the scores [evaluated steps, tasks], with NaN where there is none yet."""
        self._finish()
        return self._scores

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from the `scores` of an earlier part of the run."""
        self._scores = np.array(state["scores"], np.float64)

    def _check_if_changed(self) -> None:
        """Have the forward pass checked at first, and whenever the layers or hooks have changed."""
        layers = structure(self._evaluator.model)
        if layers != self._checked_layers:
            self._checked_layers = layers
            self._evaluator.check_forward([np.arange(min(2, self._schedule.sizes[0]))])

    def _finish(self) -> None:
        """Wait until every copy has been evaluated."""
        for model, step in self._next_round:
            self._pending.append(self._pool.submit(self._evaluate_copy, model, step))
        self._next_round.clear()
        while self._pending:
            self._pending.popleft().result()

    @torch.no_grad()
    def _copy(self) -> nn.Module:
        evaluator = self._evaluator
        with swapped(evaluator.weights()):
            if self._spare_copies:
                model = self._spare_copies.pop()
                torch._foreach_copy_(tensors(model), tensors(evaluator.model))
            else:
                model = deep_copy(evaluator.model, {}).eval()
        if evaluator.readout:
            evaluator.readout(model)
        return model

    @torch.no_grad()
    def _evaluate_copy(self, model: nn.Module, step: int) -> None:
        picks = self._schedule.picks(self._seed, step)
        self._keep(step, self._evaluator.engine.evaluate(model, picks))
        self._spare_copies.append(model)

    def _keep(self, step: int, evaluations: list[Evaluation]) -> None:
        values = [evaluation.value for evaluation in evaluations]
        self._scores[self._schedule.rows[step], : len(values)] = values
