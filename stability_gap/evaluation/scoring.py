"""Turn a test set's predictions into one value, whatever the sizes of its batches."""

import inspect
import itertools
import math
from collections.abc import Iterator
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


def evaluate(score: Score, predictions: Iterator[Prediction]) -> Evaluation:
    """Score one task. Only one batch's outputs are held at a time, where the score allows that."""
    predictions = _not_all_ignored(predictions)
    if score == ACCURACY:
        return _accuracy(predictions)
    if score.function is None:
        loss = _cross_entropy(predictions)
        value = (
            torch.tensor(loss, dtype=torch.float64).exp().item() if score == PERPLEXITY else loss
        )
    else:
        compute = _compute_metric if _is_metric(score.function) else _apply
        value = _number(score, compute(score.function, _arguments(score.function, predictions)))
    return Evaluation(value, diverged=not math.isfinite(value))


def _not_all_ignored(predictions: Iterator[Prediction]) -> Iterator[Prediction]:
    found = False
    for prediction in predictions:
        if prediction.count:
            found = True
            yield prediction
    if not found:
        raise InputError(f"The test data are empty: every label is padding or {IGNORED}.")


def _accuracy(predictions: Iterator[Prediction]) -> Evaluation:
    correct = total = largest = 0
    diverged = False
    for prediction in map(Prediction.without_ignored, predictions):
        if not (prediction.has_logits or prediction.has_classes):
            raise _wrong_shape(prediction, "such scores or class numbers")
        outputs = prediction.outputs
        classes = outputs.argmax(1) if prediction.has_logits else outputs
        correct += int((classes == prediction.labels).sum())
        total += len(classes)
        largest = max(largest, int(classes.max()))
        diverged = diverged or bool(outputs.isnan().any())
    width = outputs.shape[1] if prediction.has_logits else None
    return Evaluation(100 * correct / total, diverged, width, largest)


def _cross_entropy(predictions: Iterator[Prediction]) -> float:
    total = 0.0
    count = 0
    are_probabilities = True
    for prediction in predictions:
        outputs = _at_least_float32(prediction.outputs)
        labels = prediction.labels
        count += prediction.count
        if outputs.ndim == 0:  # The model's own mean over this batch.
            total = total + float(outputs) * prediction.count
            are_probabilities = False
            continue
        if not prediction.has_logits:
            raise _wrong_shape(prediction, "such logits")
        if (largest := int(labels.max())) >= outputs.shape[1]:
            raise UnknownClass(
                f"A test label is {largest}, but the model scores only the classes 0 to "
                f"{outputs.shape[1] - 1}, so the loss is infinite. If that label does not count, "
                f"pass ignore_index={largest}."
            )
        are_probabilities = are_probabilities and _are_probabilities(outputs)
        total += float(
            functional.cross_entropy(outputs, labels, reduction="none").cpu().double().sum()
        )
    if are_probabilities and count > 2:  # A row or two of logits may look like them by chance.
        raise InputError(f"The model gives probabilities. {FORWARD_ADVICE} their logarithms.")
    return total / count


def _are_probabilities(outputs: Tensor) -> bool:
    some = outputs[:16]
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


def _arguments(function: Any, predictions: Iterator[Prediction]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each batch's outputs and labels, as a score's function gets them."""
    first = next(predictions)
    predictions = itertools.chain([first], predictions)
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
        part.sync_on_compute = part._to_sync = False  # The other processes do not evaluate.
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
