"""Evaluate a user's model on each task, without a trace on its training."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn

from stability_gap.errors import InputError
from stability_gap.metrics.scores import ACCURACY, Score
from stability_gap.recording.batches import Batch, map_tensors
from stability_gap.recording.calling import (
    Predict,
    main_tensor,
    unwrapped,
    without_virtual_tokens,
)
from stability_gap.recording.labels import refuse_void_label
from stability_gap.recording.named_scores import Evaluate, checked_scores, refuse_fractions
from stability_gap.recording.optimizers import OptimizerWatch
from stability_gap.recording.predictions import Prediction, line_up
from stability_gap.recording.scoring import Evaluation, evaluate
from stability_gap.recording.state import Snapshot, isolated
from stability_gap.recording.testset import TestSet
from stability_gap.recording.tokens import TokenLayout, find_layout
from stability_gap.utils.isolation import Weights, swapped, tensors


class Evaluator:
    """Hold the tests of the tasks so far, and score the model on them.

    `function` is the user's `evaluate`. `averaged` returns the weights that a trainer evaluates in
    place of the model's own, if it has such.
    """

    def __init__(
        self,
        model: nn.Module,
        predict: Predict,
        score: Score,
        function: Evaluate | None = None,
        averaged: Callable[[], Weights] = tuple,
    ) -> None:
        _refuse_shards(model)
        self.model = model
        self.function = function
        self.optimizers = OptimizerWatch(model)
        self.tests: list[TestSet] = []
        self.seconds = 0.0  # Spent on evaluating.
        self._predict = predict
        self._score = score
        self._averaged = averaged
        self._layouts: dict[int, TokenLayout] = {}  # By task.
        self._starting_scores: dict[str, float] | None = None
        self._is_at_snapshot = False

    @property
    def device(self) -> torch.device | None:
        """Where the inputs go. An offloaded layer's parameters are on no device."""
        return next((p.device for p in self.model.parameters() if not p.is_meta), None)

    def evaluated_weights(self) -> Weights:
        """Return the weights that are evaluated in place of those that the model trains with."""
        return self._averaged() or self.optimizers.evaluated_weights()

    def starting_scores(self) -> dict[str, float]:
        """Return the user's named scores. Tasks that start at one step share one call."""
        if self._starting_scores is None:
            with self.isolated():
                self._starting_scores = self._named_scores()
        return self._starting_scores

    def note_update(self) -> None:
        self._starting_scores = None

    def evaluate_new(self, test: TestSet, task: int, must_be_finite: bool = True) -> Evaluation:
        """Score a task that is not among `tests` yet, or raise `InputError`."""
        _refuse_shards(self.model)
        if any(map(nn.parameter.is_lazy, tensors(self.model))):
            raise InputError("The model has lazy layers. Call it once before the first task.")
        self._layouts.pop(task, None)  # That of other data, which were refused.
        scores = {} if test.key is None else self.starting_scores()
        if scores and not self.tests:
            refuse_fractions(scores, self._score)
        with self.isolated():
            evaluation = self._evaluate(test, task, scores)
        refuse_void_label(test.batches, evaluation)
        if must_be_finite and test.is_evaluated and not math.isfinite(evaluation.value):
            raise InputError(
                f"The {self._score.name} of task {task + 1} is {evaluation.value} at its first "
                "evaluation. Look for values that are not finite in the model and the test data."
            )
        return evaluation

    def evaluate_all(self) -> list[Evaluation]:
        with self.isolated():
            scores = self._named_scores() if any(test.key for test in self.tests) else {}
            return [self._evaluate(test, task, scores) for task, test in enumerate(self.tests)]

    def first_predictions(self) -> list[list[float]]:
        """Sum up the outputs on each task's first batch, as far as the score depends on them."""
        with self.isolated():
            return [
                self._summed_up(next(self._predictions(test, task)))
                for task, test in enumerate(self.tests)
                if test.batches
            ]

    def snapshot(self) -> Snapshot:
        with swapped(self.evaluated_weights()):
            return Snapshot(self.model)

    @contextmanager
    def at(self, snapshot: Snapshot) -> Iterator[None]:
        """Evaluate the model as it was at `snapshot`."""
        self._is_at_snapshot = True
        try:
            with snapshot.restored():
                yield
        finally:
            self._is_at_snapshot = False

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Make the model the one that is evaluated, and afterwards exactly what it was."""
        began = time.perf_counter()
        weights = () if self._is_at_snapshot else self.evaluated_weights()
        with swapped(weights), isolated(self.model):
            yield
        self.seconds += time.perf_counter() - began

    def on_device(self, batch: Batch) -> Batch:
        """Return a batch whose inputs are copies, since a model may write into them."""
        device = self.device
        return replace(batch, inputs=map_tensors(lambda x: x.to(device, copy=True), batch.inputs))

    def _named_scores(self) -> dict[str, float]:
        assert self.function
        return checked_scores(self.function(unwrapped(self.model)), self._score)

    def _evaluate(self, test: TestSet, task: int, scores: dict[str, float]) -> Evaluation:
        if test.key is not None:
            if test.key not in scores:
                raise InputError(f"evaluate has returned {list(scores)}, without '{test.key}'.")
            return Evaluation(scores[test.key], diverged=not math.isfinite(scores[test.key]))
        if not test.batches:
            return Evaluation(math.nan)
        return evaluate(self._score, self._predictions(test, task))

    def _predictions(self, test: TestSet, task: int) -> Iterator[Prediction]:
        if task not in self._layouts:
            self._layouts[task] = find_layout(self.model, test.batches)
        for batch in test.batches:
            outputs = main_tensor(self._predict(self.model, self.on_device(batch), task))
            outputs = without_virtual_tokens(self.model, outputs, batch)
            yield line_up(outputs, batch, self._layouts[task])

    def _summed_up(self, prediction: Prediction) -> list[float]:
        if self._score == ACCURACY and prediction.has_logits:
            return prediction.outputs.argmax(1).tolist()
        outputs = prediction.outputs.float().nan_to_num()
        return (outputs.norm(dim=1) if prediction.has_logits else outputs).flatten().tolist()


def _refuse_shards(model: nn.Module) -> None:
    """Raise `InputError` for a model of FSDP, tensor parallelism or DeepSpeed's ZeRO-3."""
    parts = [*model.modules(), *model.parameters()]
    kinds = {kind.__name__ for own in set(map(type, parts)) for kind in own.__mro__}
    is_sharded = kinds & {"FullyShardedDataParallel", "FSDPModule", "DTensor"}
    if is_sharded or any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        raise InputError(
            "The model is sharded, so one process cannot evaluate it alone, and the recorder "
            "would wait for the others for ever. It needs a whole model: one device, or DDP."
        )
