"""Turn logged numbers into accuracies in percent."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from stability_gap.errors import InputError
from stability_gap.logs.series import Tasks

UNITS = ("percent", "fraction", "per-task")
_FLOAT32 = 2.0**-23  # Its relative rounding error, twice over.
_LARGEST_SET = 200_000


def in_percent(tasks: Tasks, unit: str | None) -> tuple[Tasks, str]:
    """Return the tasks in percent, and which of `UNITS` they were in. `unit` is --unit."""
    for name, points in tasks.items():
        limit = 1 if unit == "fraction" and not points.percent else 100
        wrong = (points.values < 0) | (points.values > limit * (1 + _FLOAT32))
        if wrong.any():
            raise InputError(
                f"'{name}' is {points.values[wrong][0]:g} at step {points.steps[wrong][0]}, which "
                f"is no accuracy from 0 to {limit}. Check --columns and --unit. For a loss or "
                "another score, give --score."
            )
    tops = {name: points.values.max() for name, points in tasks.items() if not points.percent}
    small = {name for name, top in tops.items() if top <= 1 + _FLOAT32}
    doubtful = [name for name in tops if name in small and tops[name] > 0]
    if unit is None and doubtful and len(small) < len(tops):
        raise InputError(
            f"'{doubtful[0]}' never exceeds 1, while another task is in percent. Give --unit "
            "per-task if it holds fractions, or --unit percent."
        )
    fractions = set() if unit == "percent" else small
    converted = {
        name: replace(points, values=_exact(points.values * (100 if name in fractions else 1)))
        for name, points in tasks.items()
    }
    if len(fractions) == len(tasks):
        return converted, "fraction"
    return converted, "per-task" if fractions and doubtful else "percent"


def _exact(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Undo a rounding to float32, which breaks the ties that TBP depends on.

    If all values lie within that rounding of k correct out of n, they become exactly that.
    """
    sizes = np.arange(1.0, _LARGEST_SET + 1)
    distinct = np.unique(values) / 100
    for share in distinct[:: max(1, len(distinct) // 200)]:
        counts = sizes * share
        sizes = sizes[np.abs(counts - counts.round()) <= _FLOAT32 * counts]
    for size in sizes[:1]:
        counts = values / 100 * size
        if (np.abs(counts - counts.round()) <= _FLOAT32 * counts).all():
            return 100 * counts.round() / size
    return values.clip(max=100)
