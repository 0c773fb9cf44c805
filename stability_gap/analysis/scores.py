"""How a run's score appears among its settings, and in the rows for programs."""

from collections.abc import Iterable
from typing import Any

from stability_gap.config.identity import flatten
from stability_gap.metrics.scores import ACCURACY, Score

SCORE_COLUMNS = ("score", "higher_is_better", "unit")
SCORE_NAME = "eval.score.name"


def score_settings(score: Score) -> dict[str, Any]:
    """Return a score under the dotted keys of a stored config."""
    return flatten(score.to_config(), "eval.score.")


SCORE_KEYS = frozenset(score_settings(ACCURACY))


def score_columns(score: Score, among: Iterable[Score]) -> dict[str, Any]:
    """Return the columns that name a row's score: none, if it stands `among` accuracies only."""
    if all(other == ACCURACY for other in among):
        return {}
    return dict(zip(SCORE_COLUMNS, (score.name, score.higher_is_better, score.unit), strict=True))


def score_order(score: Score) -> tuple[bool, str, str, bool]:
    """Make a sort key that puts accuracy first."""
    return score != ACCURACY, score.name, score.unit, score.higher_is_better


def with_direction(score: Score) -> str:
    """Name a score in full, as in "loss (nats), lower is better"."""
    return f"{score.label}, {'higher' if score.higher_is_better else 'lower'} is better"
