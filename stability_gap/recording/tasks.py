"""The tasks of a recording: their tests, the checks on them, and the evaluator that scores them."""

import math
import warnings
from collections.abc import Callable

import torch
from torch import nn

from stability_gap.errors import InputError, RunWarning
from stability_gap.evaluation.batch_engine import BatchEngine, refuse_fractions
from stability_gap.evaluation.batches import IGNORED, TestBatch
from stability_gap.evaluation.evaluator import Evaluation, Evaluator
from stability_gap.evaluation.predictions import Prediction
from stability_gap.evaluation.testset import TestSet
from stability_gap.metrics.scores import ACCURACY
from stability_gap.recording.optimizers import OptimizerWatch
from stability_gap.utils.isolation import Snapshot, Weights, tensors

_VOID = 255  # What datasets for segmentation give a pixel without a class.


class RecordedTasks:
    """Hold the tests of the tasks so far, and check each before it is added.

    Args:
        model: The user's model in training.
        engine: Computes the scores.
        averaged: Returns the weights that a trainer evaluates in place of the model's own, if any.
    """

    def __init__(
        self, model: nn.Module, engine: BatchEngine, averaged: Callable[[], Weights] = tuple
    ) -> None:
        _refuse_shards(model)
        optimizers = OptimizerWatch(model)

        def weights() -> Weights:
            return averaged() or optimizers.evaluated_weights()

        self.model = model
        self.engine = engine
        self.optimizers = optimizers
        self.evaluator = Evaluator(model, engine, weights, undo_hooks=False)
        self.tests: list[TestSet] = []
        self._starting_scores: dict[str, float] | None = None

    def starting_scores(self) -> dict[str, float]:
        """Return the user's named scores. Tasks that start at one step share one call."""
        if self._starting_scores is None:
            with self.evaluator.measuring():
                self._starting_scores = self.engine.named_scores(self.model)
        return self._starting_scores

    def note_update(self) -> None:
        self._starting_scores = None

    def evaluate_new(self, test: TestSet, task: int, must_be_finite: bool = True) -> Evaluation:
        """Score a task that is not among `tests` yet, or raise `InputError`."""
        _refuse_shards(self.model)
        if any(map(nn.parameter.is_lazy, tensors(self.model))):
            raise InputError("The model has lazy layers. Call it once before the first task.")
        score = self.engine.score
        scores = {} if test.key is None else self.starting_scores()
        if scores and not self.tests:
            refuse_fractions(scores, score)
        with self.evaluator.measuring():
            evaluation = self.engine.evaluate_task(self.model, test, task, scores)
        _refuse_void_label(test.batches, evaluation)
        if must_be_finite and test.is_evaluated and not math.isfinite(evaluation.value):
            raise InputError(
                f"The {score.name} of task {task + 1} is {evaluation.value} at its first "
                "evaluation. Look for values that are not finite in the model and the test data."
            )
        return evaluation

    def evaluate_all(self, at: Snapshot | None = None) -> list[Evaluation]:
        """Score every task so far, with the model as it is now or as it was `at` a snapshot."""
        return self.evaluator.evaluate(self.tests, at)

    def first_predictions(self, at: Snapshot | None = None) -> list[list[float]]:
        """Summarise the outputs on each task's first batch, as far as the score depends on them."""
        with self.evaluator.measuring(at):
            return [
                self._summarise(next(self.engine.predictions(self.model, test, task)))
                for task, test in enumerate(self.tests)
                if test.batches
            ]

    def _summarise(self, prediction: Prediction) -> list[float]:
        if self.engine.score == ACCURACY and prediction.has_logits:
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


def _refuse_void_label(batches: list[TestBatch], evaluation: Evaluation) -> None:
    """Raise `InputError` if an accuracy would count unlabelled pixels as wrong."""
    if evaluation.largest_prediction is None:
        return
    labels = torch.cat([batch.labels.unique() for batch in batches]).unique().tolist()
    if evaluation.outputs is not None:
        classes = evaluation.outputs
    elif batches[0].labels.ndim > 2:  # The model gives class numbers, for each pixel.
        classes = max([evaluation.largest_prediction, *labels[:-1]]) + 1
    else:
        return
    only_void_is_unknown = labels[-1] == _VOID and all(label < classes for label in labels[:-1])
    if only_void_is_unknown and classes < _VOID:
        raise InputError(
            f"A test label is {_VOID}, and the model has only the classes 0 to {classes - 1}. If "
            f"it marks what has no class, pass ignore_index={_VOID}."
        )


class LabelChecks:
    """Watch each task's labels until it has had its warning."""

    def __init__(self) -> None:
        self._checks: dict[int, _LabelCheck] = {}

    def watch(self, task: int, batches: list[TestBatch]) -> None:
        self._checks[task] = _LabelCheck(batches)

    def update(self, task: int, evaluation: Evaluation) -> None:
        if task in self._checks:
            self._checks[task].update(evaluation)

    def warn(self) -> None:
        for task, check in list(self._checks.items()):
            if problem := check.problem():
                del self._checks[task]
                message = (
                    f"Task {task + 1}'s test labels {problem}, so its accuracy may be wrong. "
                    "Labels must count from 0, as the model's outputs do."
                )
                warnings.warn(message, RunWarning, stacklevel=3)


class _LabelCheck:
    """Compare one task's labels with what the model puts out for it."""

    def __init__(self, batches: list[TestBatch]) -> None:
        labels = torch.cat([batch.labels[batch.labels != IGNORED] for batch in batches])
        self._smallest = int(labels.min())
        self._largest = int(labels.max())
        self._outputs: int | None = None
        self._largest_prediction = 0

    def update(self, evaluation: Evaluation) -> None:
        """Take in an evaluation. The latest number of outputs counts, since a head may grow."""
        self._outputs = evaluation.outputs
        self._largest_prediction = max(self._largest_prediction, evaluation.largest_prediction or 0)

    def problem(self) -> str | None:
        """Say why some labels cannot be predicted, or return None."""
        labels = f"go from {self._smallest} to {self._largest}"
        if self._outputs is not None:
            if self._largest >= self._outputs:
                return f"{labels}, but the model scores only the classes 0 to {self._outputs - 1}"
        elif self._smallest > 0 and self._largest > self._largest_prediction:
            return f"{labels}, but the model never predicted more than {self._largest_prediction}"
        return None
