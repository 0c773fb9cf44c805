"""Turn a test set's predictions into one value, whatever the sizes of its batches."""

import inspect
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stability_gap.errors import InputError
from stability_gap.evaluation.batches import IGNORED
from stability_gap.evaluation.evaluator import Evaluation
from stability_gap.evaluation.predictions import FORWARD_ADVICE, Prediction
from stability_gap.metrics.scores import ACCURACY, PERPLEXITY, SCORES, Score, as_score

_NOT_IN_NAME = ("num_classes", "num_labels", "validate_args")
_VALUES_AT_ONCE = 2**22  # So that the loss never makes a copy of a language model's logits.


class UnknownClass(InputError):
    """A label has no logit. That may change, since a head can grow before its task."""


def checked_score(score: Any, needs_function: bool = True) -> Score:
    """Return the score that a user has named, described or given as a torchmetrics metric."""
    if _is_metric(score) and score.higher_is_better is not None:
        return Score(_metric_name(score), higher_is_better=score.higher_is_better, function=score)
    score = as_score(score)
    is_built_in = score in SCORES.values()
    if score.function and is_built_in:
        raise InputError(f"The score '{score.name}' is built in: choose another name.")
    if needs_function and not (score.function or is_built_in):
        raise InputError(f"To be recorded on test data, the score '{score.name}' needs a function.")
    return score


@dataclass(frozen=True)
class Sums:
    """What a built-in score needs of one batch."""

    total: float  # Of the right answers, or of the losses.
    count: int
    has_nan: bool = False
    logits: int | None = None  # Per example.
    largest_prediction: int = 0
    are_probabilities: bool = False


def evaluate(score: Score, predictions: Iterable[Prediction]) -> Evaluation:
    """Score one task. Only one batch's outputs are held at a time, where the score allows that."""
    return combine(score, (summarise(score, prediction) for prediction in predictions))


def summarise(score: Score, prediction: Prediction) -> Sums | Prediction:
    """Reduce one batch to its sums. A user's function needs the outputs themselves."""
    if not prediction.count:
        return Sums(0, 0)
    if score.function:
        return prediction
    return _right_answers(prediction) if score == ACCURACY else _losses(prediction)


def combine(score: Score, summaries: Iterable[Any]) -> Evaluation:
    """Score one task from what `summarise` has made of each batch."""
    counted = (summary for summary in summaries if summary.count)
    first = next(counted, None)
    if first is None:
        raise InputError(f"The test data are empty: every label is padding or {IGNORED}.")
    if score.function:
        compute = _compute_metric if _is_metric(score.function) else _apply
        arguments = _arguments(score.function, first, counted)
        value = _number(score, compute(score.function, arguments))
        return Evaluation(value, diverged=not math.isfinite(value))
    batches = [first, *counted]
    total = sum(batch.total for batch in batches)
    count = sum(batch.count for batch in batches)
    if score == ACCURACY:
        has_nan = any(batch.has_nan for batch in batches)
        largest = max(batch.largest_prediction for batch in batches)
        return Evaluation(100 * total / count, has_nan, batches[-1].logits, largest)
    # A row or two of logits may look like probabilities by chance.
    if count > 2 and all(batch.are_probabilities for batch in batches):
        raise InputError(f"The model gives probabilities. {FORWARD_ADVICE} their logarithms.")
    value = total / count
    if score == PERPLEXITY:
        value = torch.tensor(value, dtype=torch.float64).exp().item()  # `math.exp` may overflow.
    return Evaluation(value, diverged=not math.isfinite(value))


def _right_answers(prediction: Prediction) -> Sums:
    prediction = prediction.without_ignored()
    if not (prediction.has_logits or prediction.has_classes):
        raise _wrong_shape(prediction, "such scores or class numbers")
    outputs = prediction.outputs
    classes = outputs.argmax(1) if prediction.has_logits else outputs
    return Sums(
        total=int((classes == prediction.labels).sum()),
        count=len(classes),
        has_nan=bool(outputs.isnan().any()),
        logits=outputs.shape[1] if prediction.has_logits else None,
        largest_prediction=int(classes.max()),
    )


def _losses(prediction: Prediction) -> Sums:
    outputs = prediction.outputs
    if outputs.ndim == 0:  # The model's own mean over this batch.
        return Sums(float(outputs) * prediction.count, prediction.count)
    if not prediction.has_logits:
        raise _wrong_shape(prediction, "such logits")
    if (largest := int(prediction.labels.max())) >= outputs.shape[1]:
        raise UnknownClass(
            f"A test label is {largest}, but the model scores only the classes 0 to "
            f"{outputs.shape[1] - 1}, so the loss is infinite. If that label does not count, "
            f"pass ignore_index={largest}."
        )
    rows = math.ceil(_VALUES_AT_ONCE / outputs.shape[1])
    losses = [
        functional.cross_entropy(_at_least_float32(logits), labels, reduction="none")
        for logits, labels in zip(outputs.split(rows), prediction.labels.split(rows), strict=True)
    ]
    total = float(torch.cat(losses).cpu().double().sum())
    return Sums(total, prediction.count, are_probabilities=_are_probabilities(outputs))


def _are_probabilities(outputs: Tensor) -> bool:
    some = _at_least_float32(outputs[:16])
    return bool((some >= 0).all() and ((some.sum(1) - 1).abs() < 0.01).all())


def _wrong_shape(prediction: Prediction, wanted: str) -> InputError:
    outputs = prediction.outputs
    labels = prediction.labels
    is_binary = labels.ndim == 1 and int(labels.max()) <= 1
    if is_binary and outputs.is_floating_point() and outputs.shape == labels.shape:
        return InputError(
            "The model gives one number for two classes, which may be a logit or a probability. "
            "For an accuracy, threshold it: pass forward=lambda model, inputs, task: "
            "(model(inputs) > 0).long(), or > 0.5 for a probability. For a loss, pass "
            'score=Score("bce", higher_is_better=False, '
            "function=torch.nn.functional.binary_cross_entropy_with_logits)."
        )
    return InputError(
        f"For labels of the shape {list(prediction.labels.shape)} the model gave "
        f"{list(prediction.outputs.shape)}, not scores [examples, classes]. Each label must be a "
        "class number with one row of scores; one-hot rows and several labels per example need a "
        f"Score of your own. {FORWARD_ADVICE} {wanted}."
    )


def _at_least_float32(outputs: Tensor) -> Tensor:
    return outputs.float() if outputs.dtype in (torch.float16, torch.bfloat16) else outputs


def _arguments(
    function: Any, first: Prediction, others: Iterator[Prediction]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each batch's outputs and labels, as a score's function gets them."""
    predictions: Iterator[Prediction] = itertools.chain([first], others)
    if first.is_sequence:
        sequences = list(predictions)
        if _takes_sequences(function, sequences):
            yield from (_with_equal_padding(p.outputs, p.labels) for p in sequences)
            return
        predictions = iter(sequences)
    for counted in map(Prediction.without_ignored, predictions):
        yield _at_least_float32(counted.outputs), counted.labels.clone()


def _with_equal_padding(outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    is_ignored = labels == IGNORED
    if is_ignored.any():
        outputs = outputs.long().masked_fill(is_ignored, IGNORED)
    return outputs, labels.clone()


def _takes_sequences(function: Any, sequences: list[Prediction]) -> bool:
    """Say whether a function can be given whole sequences, as an exact match must be.

    One that would count their padding gets a row per token instead. It is found out by padding
    a sequence that has one wrong token.
    """
    if all(p.count == p.labels.numel() for p in sequences):
        return True
    if _is_metric(function):
        return getattr(function, "ignore_index", None) == IGNORED
    labels = sequences[0].labels
    outputs = labels.clone()
    place = tuple((labels != IGNORED).nonzero()[0])
    outputs[place] = int(labels[place] == 0)
    longer = [functional.pad(part, (0, 1), value=IGNORED) for part in (outputs, labels)]
    try:
        values = function(outputs, labels.clone()), function(*longer)
    except (ValueError, RuntimeError, IndexError, TypeError):
        return False
    return torch.equal(*map(torch.as_tensor, values))


def _is_metric(function: Any) -> bool:
    """Recognise a torchmetrics metric without importing that package."""
    return isinstance(function, nn.Module) and hasattr(function, "higher_is_better")


def _metric_name(metric: Any) -> str:
    """Name a metric by its class and the arguments that differ from their defaults."""
    words = [type(metric).__name__]
    for key, parameter in inspect.signature(type(metric).__init__).parameters.items():
        value = getattr(metric, key, None)
        is_plain = isinstance(value, int | float | str) and key not in _NOT_IN_NAME
        if is_plain and value != parameter.default:
            words += [key, str(value)]
    return "_".join(words)


def _compute_metric(template: Any, batches: Iterator[tuple[Tensor, Tensor]]) -> Any:
    metric = template.clone()  # The user's own may be counting for their training.
    metric.reset()
    for part in filter(_is_metric, metric.modules()):
        part.sync_on_compute = part._to_sync = False  # Each process has all outputs.
    first = next(batches)
    batches = itertools.chain([first], batches)
    if first[0].ndim == 1:  # A binary metric guesses at each update whether it is given logits.
        batches = iter([_joined(batches)])
    for outputs, labels in batches:
        if type(metric).__name__ == "Perplexity":  # It insists on [texts, tokens, classes].
            outputs = outputs[None]
            labels = labels[None]
        metric.to(outputs.device).update(outputs, labels)
    return metric.compute()


def _apply(function: Any, batches: Iterator[tuple[Tensor, Tensor]]) -> Any:
    """Average a function's values per row. One that gives a single number gets all rows at once.

    The mean of its numbers per batch would be wrong for an F1 score or a root mean square.
    """
    first = next(batches)
    batches = itertools.chain([first], batches)
    if not _is_per_row(function, *first):
        return function(*_joined(batches))
    parts = [torch.as_tensor(function(*batch)).flatten().cpu() for batch in batches]
    return torch.cat(parts).double().mean()


def _is_per_row(function: Any, outputs: Tensor, labels: Tensor) -> bool:
    if outputs.ndim == 2 and len(outputs) == outputs.shape[1]:  # A value per class looks the same.
        outputs = torch.cat([outputs, outputs])
        labels = torch.cat([labels, labels])
    return torch.as_tensor(function(outputs.clone(), labels.clone())).shape[:1] == (len(labels),)


def _joined(batches: Iterator[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    outputs, labels = zip(*batches, strict=True)
    try:
        return torch.cat(outputs), torch.cat(labels)
    except RuntimeError as error:
        raise InputError(
            f"The batches' outputs cannot be joined for the score's function: {error} "
            "Let it return a value per example instead."
        ) from error


def _number(score: Score, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"The score '{score.name}' must give one number, or one per example, not {value!r}."
        ) from error
