"""Refuse curves that are not known to be accuracies, or whose values contradict --score."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stability_gap.errors import InputError
from stability_gap.logs import score_columns, words
from stability_gap.logs.families import listing
from stability_gap.logs.series import Choices, Tasks
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.scores import ACCURACY, LOSS, PERPLEXITY, Score

# In points of accuracy.
_LEARNING = 5  # The least rise that counts as learning a task.
_LOW = 8  # Below chance among ten classes, where losses and standard errors lie.
_CLEARLY = 15

_ROUNDING = 1e-6
_ADVICE = "If they are accuracies, give their --unit. Measure losses with --score loss."


def check_accuracies(names: Sequence[str], curves: Curves, choices: Choices) -> None:
    """Raise `InputError` unless the curves are known to be accuracies.

    A name can say so. Names like `task_1` will do unless the values look like a loss. Any other
    names need values that rise as each task is learned, or curves that start one by one.
    """
    stated = all(words.kind(name) == words.Kind.ACCURACY for name in names)
    if choices.score or (stated and not words.shared_unknown(names)):
        return
    phases = [_until_trained(curves, task) for task in range(len(names))]
    rising = [_rises(values) for values in phases]
    if choices.unit is None and not any(rising):
        _check_level(names, curves.values)
        trained = phases[curves.past_tasks :]
        if not stated and 2 * sum(v[-1] < 0.8 * v[0] for v in trained) > len(trained):
            raise InputError(f"{listing(names)} fall while their tasks train. {_ADVICE}")
    if stated or choices.columns or words.only_name_tasks(names):
        return
    for task, name in enumerate(names):
        if choices.unit is None and not rising[task]:
            _check_level([name], curves.values[:, task])
    if any(rising) and 2 * sum(rising) >= len(names) - curves.past_tasks:
        reason = "they rise as their tasks are learned"
    elif _start_one_by_one(curves, len(names)) and not _share_a_quantity(names):
        reason = "they start one by one"
    else:
        raise InputError(
            f"neither their names nor their values show that {listing(names)} are accuracies. "
            "If they are, name them with --columns. Otherwise say what they are with --score."
        )
    choices.notes.append(f"{listing(names)} count as accuracies, since {reason}")


def check_range(tasks: Tasks, score: Score) -> None:
    """Raise `InputError` for values that no loss or perplexity has."""
    advice = "Correct --score or --columns."
    for name, points in tasks.items():
        if points.percent and score in (LOSS, PERPLEXITY):
            raise InputError(f"'{name}' is in %, which no {score.name} is. {advice}")
        if score.name == PERPLEXITY.name and (low := points.values < 1 - _ROUNDING).any():
            raise InputError(
                f"'{name}' is {points.values[low][0]:g} at step {points.steps[low][0]}, but no "
                f"perplexity is below 1. {advice}"
            )


def check_losses(names: Sequence[str], curves: Curves, choices: Choices) -> None:
    """Refuse a loss or a perplexity that nothing names so, and that behaves as an accuracy."""
    named = any(score_columns.states(name, curves.score) for name in names)
    if named or choices.columns or curves.score.name not in (LOSS.name, PERPLEXITY.name):
        return
    if np.nanmin(curves.values) < 0 or np.nanmax(curves.values) > 100:
        return
    trained = [_until_trained(curves, task) for task in range(curves.past_tasks, len(names))]
    if 2 * sum(np.median(v[len(v) // 2 :]) > 1.25 * v[0] for v in trained) > len(trained):
        raise InputError(
            f"{listing(names)} rise while their tasks train, as accuracies do. Leave out --score, "
            f"or name them with --columns if they are the {curves.score.name} all the same."
        )


def _until_trained(curves: Curves, task: int) -> NDArray[np.float64]:
    """Return a task's values up to the end of its own phase."""
    values = curves.values[curves.steps <= curves.bounds[task + 1], task]
    return values[~np.isnan(values)]


def _rises(values: NDArray[np.float64]) -> bool:
    """Whether the values end well above their start, by more than jitter, and unlike a clock."""
    changes = np.diff(values)
    if len(changes) >= 10:
        steady = changes.min() > 0 and changes.max() < 2 * changes.min()
        if steady or values[-1] - values[0] < 4 * np.median(np.abs(changes)):
            return False
    return bool(values[-1] - values[0] >= _LEARNING)


def _check_level(names: Sequence[str], values: NDArray[np.float64]) -> None:
    if (level := np.nanmedian(values)) < _LOW:
        raise InputError(f"as accuracies, {listing(names)} would stay near {level:.2g}%. {_ADVICE}")


def _start_one_by_one(curves: Curves, count: int) -> bool:
    starts = np.isnan(curves.values[:, :count]).argmin(axis=0)
    return count > 1 and bool((np.diff(starts) > 0).all())


def _share_a_quantity(names: Sequence[str]) -> bool:
    """Whether all names have one unknown word, as `a_rate` and `b_rate` do. `rot80` is a task."""
    if all(len(found := words.words(name)) == 2 and found[1].isdigit() for name in names):
        return False
    return bool(words.shared_unknown(names))


def check_orientation(curves: Curves, choices: Choices) -> None:
    """Refuse a task matrix whose tasks are better before their training than after it."""
    matrix = curves.values[curves.steps > 0]
    if choices.rows or curves.score != ACCURACY or matrix.shape != (curves.tasks,) * 2:
        return
    before, after = np.triu_indices(curves.tasks, 1), np.tril_indices(curves.tasks, -1)
    if curves.tasks > 1 and matrix[before].mean() > matrix[after].mean() + _CLEARLY:
        raise InputError(
            "its tasks are better before their training than after it, as if it were transposed. "
            "Give --rows tasks if each row is a task, or --rows steps if each is an evaluation."
        )
