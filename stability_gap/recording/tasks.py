"""A user's model with the test sets of its tasks: score them, and notice what is wrong."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from stability_gap.errors import InputError, RunWarning
from stability_gap.evaluation.batch_engine import BatchEngine, refuse_fractions
from stability_gap.evaluation.batches import IGNORED, with_class_numbers, with_ignored
from stability_gap.evaluation.evaluator import Evaluation, Evaluator
from stability_gap.evaluation.predictions import Predict, Prediction
from stability_gap.evaluation.scoring import checked_score
from stability_gap.evaluation.testset import (
    Batching,
    TestSet,
    TestSetReader,
    holds_examples,
    why_incomplete,
    with_all_shares,
)
from stability_gap.metrics.scores import ACCURACY
from stability_gap.recording import sharding
from stability_gap.recording.optimizers import OptimizerWatch
from stability_gap.recording.ranks import Ranks
from stability_gap.recording.settings import RecorderSettings
from stability_gap.utils.isolation import Snapshot, Weights, tensors
from stability_gap.utils.streams import Stream, generator

_VOID = 255  # What datasets for segmentation give a pixel without a class.


class RecordedTasks:
    """Score a model in training on `tests`, the test sets of the tasks so far.

    Args:
        model: The user's model.
        settings: The recording's options.
        predict: Calls the model on a batch of a task.
        ranks: The processes that share the evaluation.
        averaged: Returns the weights that a trainer evaluates in place of the model's own, if any.
    """

    def __init__(
        self,
        model: nn.Module,
        settings: RecorderSettings,
        predict: Predict,
        ranks: Ranks,
        averaged: Callable[[], Weights] = tuple,
    ) -> None:
        sharding.refuse_other_sharding(model)
        optimizers = OptimizerWatch(model)
        is_sharded = bool(sharding.sharded_modules(model))

        def weights() -> Weights:
            if is_sharded and (optimizers.schedule_free or averaged()):
                raise InputError("The averaged weights of a sharded model cannot be evaluated.")
            return averaged() or optimizers.evaluated_weights()

        self.model = model
        self.ranks = ranks
        self.is_sharded = is_sharded
        self.optimizers = optimizers
        self.engine = BatchEngine(predict, settings.score, settings.evaluate, ranks.map)
        self.evaluator = Evaluator(model, self.engine, weights, undo_hooks=False)
        self.tests: list[TestSet] = []
        self._settings = settings
        self._named_scores: dict[str, float] | None = None

    def read(self, data: Any, task: int, batching: Batching) -> TestSet:
        """Read a task's test data, or raise `InputError`."""
        if isinstance(data, TestSet):  # It stands for a score of the user's `evaluate`.
            return data
        with self.ranks.together():
            test = TestSet([]) if data is None and task > 0 else self._read(data, task, batching)
            return self.ranks.agreed(test, may_halve=holds_examples(data))

    def _read(self, data: Any, task: int, batching: Batching) -> TestSet:
        settings = self._settings
        checked_score(settings.score)
        if self.ranks.count > 1:
            data = with_all_shares(data)
        if problem := why_incomplete(data):
            warnings.warn(f"Task {task + 1}'s test loader {problem}.", RunWarning, stacklevel=4)
        devices = {parameter.device for parameter in self.model.parameters()}
        batch_size = settings.batch_size or batching.default_size
        reader = TestSetReader(settings.samples, batch_size, batching, devices)
        test = reader.read(data, task, generator(settings.seed, Stream.EVALUATION, task))
        batches = test.batches
        if settings.ignore_index is not None:
            batches = [with_ignored(batch, settings.ignore_index) for batch in batches]
        if not settings.score.function:
            batches = list(map(with_class_numbers, batches))
        return replace(test, batches=batches)

    @contextmanager
    def measuring(self, at: Snapshot | None = None) -> Iterator[None]:
        """Isolate the model in eval mode, as the same model on all ranks."""
        sharding.reshard(self.model)
        with (
            self.ranks.together(),
            self.evaluator.measuring(at),
            self.ranks.buffers_of_rank_0(self.model),
            sharding.in_step(self.model, self.ranks),
        ):
            yield

    def named_scores(self) -> dict[str, float]:
        """Return the scores of the user's `evaluate`. Tasks that start at one step share a call."""
        if self._named_scores is None:
            with self.measuring():
                scores = self.engine.named_scores(self.model)
                self._named_scores = self.ranks.first("named scores", scores)
        return self._named_scores

    def note_update(self) -> None:
        self._named_scores = None

    def evaluate_new(self, test: TestSet, task: int, must_be_finite: bool = True) -> Evaluation:
        """Score a task that is not among `tests` yet, or raise `InputError`."""
        if sharding.sharded_modules(self.model) and not self.is_sharded:
            raise InputError("Shard the model before you make the recorder.")
        if any(map(nn.parameter.is_lazy, tensors(self.model))):
            raise InputError("The model has lazy layers. Call it once before the first task.")
        score = self.engine.score
        scores = {} if test.key is None else self.named_scores()
        if scores and not self.tests:
            refuse_fractions(scores, score)
        with self.measuring():
            evaluation = self.engine.evaluate_task(self.model, test, task, scores)
            evaluation = self.ranks.first("a score", evaluation)
        _refuse_void_label(test, evaluation)
        if must_be_finite and test.is_evaluated and not math.isfinite(evaluation.value):
            raise InputError(
                f"The {score.name} of task {task + 1} is {evaluation.value} at its first "
                "evaluation. Look for values that are not finite in the model and the test data."
            )
        return evaluation

    def evaluate_all(self, at: Snapshot | None = None) -> list[Evaluation]:
        """Score every task so far, with the model as it is now or as it was `at` a snapshot."""
        return self.evaluate_first(len(self.tests), at)

    def evaluate_first(self, count: int, at: Snapshot | None = None) -> list[Evaluation]:
        with self.measuring(at):
            return self.ranks.first("scores", self.engine.evaluate(self.model, self.tests[:count]))

    def snapshot(self) -> Snapshot:
        sharding.reshard(self.model)
        if self.is_sharded:
            return sharding.ShardedSnapshot(self.model)
        return self.evaluator.snapshot()

    def first_predictions(self, at: Snapshot | None = None) -> list[list[float]]:
        """Summarise the outputs on each task's first batch, as far as the score depends on them."""
        with self.measuring(at):
            predictions = [
                self._summarise(self.engine.prediction(self.model, test, task, test.batches[0]))
                for task, test in enumerate(self.tests)
                if test.batches
            ]
            return self.ranks.first("predictions", predictions)

    def _summarise(self, prediction: Prediction) -> list[float]:
        if self.engine.score == ACCURACY and prediction.has_logits:
            return prediction.outputs.argmax(1).tolist()
        outputs = prediction.outputs.float().nan_to_num()
        return (outputs.norm(dim=1) if prediction.has_logits else outputs).flatten().tolist()


def _labels_of(test: TestSet) -> list[int]:
    """Return the classes that occur in a test set, in increasing order."""
    labels = torch.cat([batch.labels.unique() for batch in test.batches]).unique()
    return labels[labels != IGNORED].tolist()


def _refuse_void_label(test: TestSet, evaluation: Evaluation) -> None:
    """Raise `InputError` if an accuracy would count unlabelled pixels as wrong."""
    if evaluation.largest_prediction is None:
        return
    *others, largest = _labels_of(test)
    if evaluation.outputs is not None:
        classes = evaluation.outputs
    elif test.batches[0].labels.ndim > 2:  # The model gives class numbers, for each pixel.
        classes = max([evaluation.largest_prediction, *others]) + 1
    else:
        return
    if largest == _VOID and classes < _VOID and all(label < classes for label in others):
        raise InputError(
            f"A test label is {_VOID}, and the model has only the classes 0 to {classes - 1}. If "
            f"it marks what has no class, pass ignore_index={_VOID}."
        )


def warn_of_unknown_labels(task: int, test: TestSet, outputs: int | None, predicted: int) -> None:
    """Warn if the model cannot predict some test labels, as when these count from 1.

    Args:
        task: Counted from 0.
        test: The task's test set.
        outputs: The model's number of logits, or None if it gives class numbers.
        predicted: The largest class that it has predicted so far.
    """
    labels = _labels_of(test)
    if outputs is not None and labels[-1] >= outputs:
        problem = f"scores only the classes 0 to {outputs - 1}"
    elif outputs is None and labels[0] > 0 and labels[-1] > predicted:
        problem = f"never predicted more than {predicted}"
    else:
        return
    message = (
        f"Task {task + 1}'s test labels go from {labels[0]} to {labels[-1]}, but the model "
        f"{problem}, so its accuracy may be wrong. Labels must count from 0, as the model's "
        "outputs do."
    )
    warnings.warn(message, RunWarning, stacklevel=4)
