"""A log's values: accuracies in percent, the range of other scores, and what NaN means."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stability_gap.errors import InputError
from stability_gap.logs.series import Choices, Tasks
from stability_gap.metrics.scores import ACCURACY, LOSS, PERPLEXITY, Score

UNITS = ("percent", "fraction", "per-task")
NANS = ("diverged", "missing")
_FLOAT32 = 2.0**-23  # Its relative rounding error, twice over.
_LARGEST_TEST_SET = 200_000


def evaluations(points: pd.DataFrame, choices: Choices) -> pd.DataFrame:
    """Drop each NaN that only marks a step without an evaluation, as before a task's start."""
    if choices.measured == ACCURACY or choices.nan == "missing":
        return points.dropna()
    has_begun = np.isfinite(points["value"]).cummax()
    return points[has_begun | points["value"].notna()]


def finite_part(title: str, tasks: Tasks, choices: Choices) -> tuple[Tasks, int | None]:
    """Return the tasks' finite values, and the first step of any other: the run diverged there."""
    finite = {}
    diverged = []
    for name, points in tasks.items():
        is_finite = np.isfinite(points["value"])
        finite[name] = points[is_finite]
        if not is_finite.any():
            raise InputError(f"'{name}' has no finite values. Choose the tasks with --columns.")
        if is_finite.all():
            continue
        first = next(points[~is_finite].itertuples())
        found = f"'{name}' is {first.value} at step {first.step}"
        if choices.measured == ACCURACY:
            raise InputError(f"{found}, which is no accuracy. Check --columns and --score.")
        advice = "; if nan only marks a step without an evaluation, give --nan missing"
        choices.notes.append(
            f"{title}: {found}, so the run diverged; its values that are not finite "
            f"({(~is_finite).sum()}) are left out{advice if np.isnan(first.value) else ''}"
        )
        diverged.append(int(first.step))
    return finite, min(diverged, default=None)


def check_range(tasks: Tasks, score: Score) -> None:
    """Raise `InputError` for values that no loss or perplexity has."""
    advice = "Correct --score or --columns."
    for name, points in tasks.items():
        if _has_percent_signs(name, points) and score in (LOSS, PERPLEXITY):
            raise InputError(f"'{name}' is in %, which no {score.name} is. {advice}")
        too_low = points[points["value"] < 1 - 1e-6]
        if score.name == PERPLEXITY.name and len(too_low):
            raise InputError(f"{_first(name, too_low)}, but no perplexity is below 1. {advice}")


def in_percent(tasks: Tasks, unit: str | None) -> tuple[Tasks, str]:
    """Return accuracies in percent, and which of `UNITS` they were in. `unit` is --unit."""
    highest = {}  # Of each task that has no % signs.
    for name, points in tasks.items():
        if not _has_percent_signs(name, points):
            highest[name] = points["value"].max()
        limit = 1 if unit == "fraction" and name in highest else 100
        wrong = points[~points["value"].between(0, limit * (1 + _FLOAT32))]
        if len(wrong):
            raise InputError(
                f"{_first(name, wrong)}, which is no accuracy from 0 to {limit}. Check --columns "
                "and --unit. For a loss or another score, give --score."
            )
    small = [name for name in highest if highest[name] <= 1 + _FLOAT32]
    doubtful = [name for name in small if highest[name] > 0]
    if unit is None and doubtful and len(small) < len(highest):
        raise InputError(
            f"'{doubtful[0]}' never exceeds 1, while another task is in percent. Give --unit "
            "per-task if it holds fractions, or --unit percent."
        )
    fractions = [] if unit == "percent" else small
    converted = {}
    for name, points in tasks.items():
        percent = points["value"].to_numpy() * (100 if name in fractions else 1)
        converted[name] = points.assign(value=_exact_shares(percent))
    if len(fractions) == len(tasks):
        return converted, "fraction"
    return converted, "per-task" if fractions and doubtful else "percent"


def _first(name: str, points: pd.DataFrame) -> str:
    return f"'{name}' is {points['value'].iloc[0]:g} at step {points['step'].iloc[0]}"


def _has_percent_signs(name: str, points: pd.DataFrame) -> bool:
    unsigned = points["value"][~points["percent"]]
    if points["percent"].any() and unsigned.between(0, 1, inclusive="right").any():
        raise InputError(f"'{name}' mixes values in % with what may be fractions.")
    return bool(points["percent"].any())


def _exact_shares(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Undo a rounding to float32, which breaks the ties that TBP depends on.

    If all values lie within that rounding of k correct out of n, they become exactly that.
    """
    sizes = np.arange(1.0, _LARGEST_TEST_SET + 1)
    distinct = np.unique(values) / 100
    for share in distinct[:: max(1, len(distinct) // 200)]:
        counts = sizes * share
        sizes = sizes[np.abs(counts - counts.round()) <= _FLOAT32 * counts]
    for size in sizes[:1]:
        counts = values / 100 * size
        if (np.abs(counts - counts.round()) <= _FLOAT32 * counts).all():
            return 100 * counts.round() / size
    return values.clip(max=100)
