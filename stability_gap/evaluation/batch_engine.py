"""The engine for a user's own test data: any batches, any model's outputs and any score."""

import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from stability_gap.config.secrets import without_secrets
from stability_gap.errors import InputError
from stability_gap.evaluation.batches import TestBatch, map_tensors
from stability_gap.evaluation.evaluator import Evaluation
from stability_gap.evaluation.predictions import (
    Predict,
    Prediction,
    TokenLayout,
    find_layout,
    line_up,
    main_tensor,
    unwrapped,
    without_virtual_tokens,
)
from stability_gap.evaluation.scoring import combine, summarise
from stability_gap.evaluation.testset import TestSet
from stability_gap.metrics.scores import ACCURACY, Score

Evaluate = Callable[[nn.Module], Mapping[str, Any]]
_OTHER_SCORE = "score=stability_gap.Score(name, higher_is_better=..., unit=...)"


class BatchEngine:
    """Score a model on each task's `TestSet`.

    Args:
        predict: Calls the model on a batch of a task.
        score: What is computed from the outputs and the labels.
        function: The user's `evaluate`, which gives scores by name in place of test data.
        share_out: Works as `map` does, and may have other processes do a part of the work.
    """

    def __init__(
        self,
        predict: Predict,
        score: Score,
        function: Evaluate | None = None,
        share_out: Callable[..., Iterable[Any]] = map,
    ) -> None:
        self.score = score
        self.function = function
        self._predict = predict
        self._share_out = share_out
        # By task, with the test set that the layout is of.
        self._layouts: dict[int, tuple[weakref.ref[TestSet], TokenLayout]] = {}

    def evaluate(self, model: nn.Module, tests: Sequence[TestSet]) -> list[Evaluation]:
        scores = self.named_scores(model) if any(test.key for test in tests) else {}
        return [self.evaluate_task(model, test, task, scores) for task, test in enumerate(tests)]

    def evaluate_task(
        self, model: nn.Module, test: TestSet, task: int, named_scores: Mapping[str, float]
    ) -> Evaluation:
        """Score one task on its batches, or look its score up among `named_scores`."""
        if test.key is not None:
            if test.key not in named_scores:
                names = list(named_scores)
                raise InputError(f"evaluate has returned {names}, without '{test.key}'.")
            value = named_scores[test.key]
            return Evaluation(value, diverged=not math.isfinite(value))
        if not test.batches:
            return Evaluation(math.nan)

        def summary(batch: TestBatch) -> Any:
            return summarise(self.score, self.prediction(model, test, task, batch))

        return combine(self.score, self._share_out(summary, test.batches))

    def prediction(
        self, model: nn.Module, test: TestSet, task: int, batch: TestBatch
    ) -> Prediction:
        """Return the outputs on one batch of a task, lined up with their labels."""
        if task not in self._layouts or self._layouts[task][0]() is not test:
            self._layouts[task] = weakref.ref(test), find_layout(model, test.batches)
        outputs = main_tensor(self._predict(model, on_device(batch, model), task))
        return line_up(without_virtual_tokens(model, outputs, batch), batch, self._layouts[task][1])

    def named_scores(self, model: nn.Module) -> dict[str, float]:
        """Call the user's `evaluate`, and return its scores as numbers or raise `InputError`."""
        assert self.function
        return _checked_scores(self.function(unwrapped(model)), self.score)


def device_of(model: nn.Module) -> torch.device | None:
    """Return where a model's inputs go. An offloaded layer's parameters are on no device."""
    return next((p.device for p in model.parameters() if not p.is_meta), None)


def on_device(batch: TestBatch, model: nn.Module) -> TestBatch:
    """Return a batch for the model. Its inputs are copies, since a model may write into them."""
    device = device_of(model)
    return replace(batch, inputs=map_tensors(lambda x: x.to(device, copy=True), batch.inputs))


def task_name(name: Any) -> str | None:
    """Return a task's name as it is stored."""
    return None if name is None else without_secrets(str(name)) or None


def _checked_scores(returned: Any, score: Score) -> dict[str, float]:
    """Return what `evaluate` has returned as plain numbers, or raise `InputError`."""
    if not isinstance(returned, Mapping) or not returned:
        raise InputError(
            'evaluate must return a dict with a number for each task, as in {"math": 41.5}, but '
            f"has returned a {type(returned).__name__} without any."
        )
    scores = {}
    for key, value in returned.items():
        name = str(task_name(key))
        try:
            scores[name] = float(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"evaluate has returned no single number for '{name}'.") from error
        if score == ACCURACY and math.isfinite(scores[name]) and not 0 <= scores[name] <= 100:
            raise InputError(
                f"evaluate has returned {scores[name]:g} for '{name}', which is no accuracy in "
                f"percent. Say what it is, with {_OTHER_SCORE}."
            )
    return scores


def refuse_fractions(scores: Mapping[str, float], score: Score) -> None:
    """Raise `InputError` if what is to be accuracies in percent looks like fractions."""
    if score == ACCURACY and 0 < max(scores.values()) <= 1:
        raise InputError(
            "evaluate has returned no value above 1, but an accuracy is in percent. Multiply "
            f'fractions by 100, or say what they are, with score="loss" or {_OTHER_SCORE}.'
        )
