"""The user's own evaluation, `evaluate(model)`, which gives a score for each task by its name."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from stability_gap.config.secrets import without_secrets
from stability_gap.errors import InputError
from stability_gap.metrics.scores import ACCURACY, Score

Evaluate = Callable[[nn.Module], Mapping[str, Any]]
_OTHER_SCORE = "score=stability_gap.Score(name, higher_is_better=..., unit=...)"


def task_name(name: Any) -> str | None:
    """Return a task's name as it is stored."""
    return None if name is None else without_secrets(str(name)) or None


def checked_scores(returned: Any, score: Score) -> dict[str, float]:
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
