"""A user's model with the test sets of its tasks: score them, and notice what is wrong."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from stability_gap.errors import InputError, RunWarning
from stability_gap.evaluation.batch_engine import BatchEngine, refuse_fractions
from stability_gap.evaluation.batches import IGNORED, map_tensors
from stability_gap.evaluation.evaluator import Evaluation, Evaluator
from stability_gap.evaluation.predictions import Prediction, unwrapped
from stability_gap.evaluation.testset import TestSet
from stability_gap.metrics.scores import ACCURACY
from stability_gap.recording.optimizers import OptimizerWatch
from stability_gap.utils.isolation import Snapshot, Weights, swapped, tensors

_VOID = 255  # What datasets for segmentation give a pixel without a class.


class RecordedTasks:
    """Score a model in training on `tests`, the test sets of the tasks so far.

    Args:
        model: The user's model.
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
        self._named_scores: dict[str, float] | None = None

    def named_scores(self) -> dict[str, float]:
        """Return the scores of the user's `evaluate`. Tasks that start at one step share a call."""
        if self._named_scores is None:
            with self.evaluator.measuring():
                self._named_scores = self.engine.named_scores(self.model)
        return self._named_scores

    def note_update(self) -> None:
        self._named_scores = None

    def evaluate_new(self, test: TestSet, task: int, must_be_finite: bool = True) -> Evaluation:
        """Score a task that is not among `tests` yet, or raise `InputError`."""
        _refuse_shards(self.model)
        if any(map(nn.parameter.is_lazy, tensors(self.model))):
            raise InputError("The model has lazy layers. Call it once before the first task.")
        score = self.engine.score
        scores = {} if test.key is None else self.named_scores()
        if scores and not self.tests:
            refuse_fractions(scores, score)
        with self.evaluator.measuring():
            evaluation = self.engine.evaluate_task(self.model, test, task, scores)
        _refuse_void_label(test, evaluation)
        if must_be_finite and test.is_evaluated and not math.isfinite(evaluation.value):
            raise InputError(
                f"The {score.name} of task {task + 1} is {evaluation.value} at its first "
                "evaluation. Look for values that are not finite in the model and the test data."
            )
        return evaluation

    def evaluate_all(self, at: Snapshot | None = None) -> list[Evaluation]:
        """Score every task so far, with the model as it is now or as it was `at` a snapshot."""
        return self.evaluator.evaluate(self.tests, at)

    def snapshot(self) -> Snapshot:
        return self.evaluator.snapshot()

    def copy_weights(self) -> dict[str, Any]:
        """Return the model's state dict at the weights that are evaluated, on the CPU."""
        with swapped(self.evaluator.weights()):
            weights = unwrapped(self.model).state_dict()
            return map_tensors(lambda tensor: tensor.to("cpu", copy=True), weights)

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
