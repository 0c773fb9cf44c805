"""Sums and means over every step of a curve that is linear between its evaluations.

They cost time per evaluation, not per step. Before its first evaluation and after its last, a
curve keeps that value.
"""

import math

import numpy as np

from stability_gap.metrics.curves import Steps, Values


def sum_over_steps(steps: Steps, values: Values, first: int, last: int) -> float:
    """Sum the curve over the steps from `first` to `last`, both included."""
    knots = np.concatenate([[first], steps[(steps > first) & (steps < last)], [last]])
    heights = np.interp(knots, steps, values)
    trapezoids = np.diff(knots) * (heights[:-1] + heights[1:]) / 2
    return float(trapezoids.sum() + (heights[0] + heights[-1]) / 2)


def mean_over_steps(steps: Steps, values: Values, first: int, last: int) -> float:
    """Average the curve over the steps from `first` to `last`, both included."""
    return sum_over_steps(steps, values, first, last) / (last - first + 1)


def sum_below(level: float, steps: Steps, values: Values, first: int, last: int) -> float:
    """Sum the curve's shortfall below `level` over the steps from `first` to `last`."""
    shortfall = level - values
    at = np.flatnonzero(shortfall[:-1] * shortfall[1:] < 0)
    share = shortfall[at] / (shortfall[at] - shortfall[at + 1])
    # With a knot at the step on each side of a crossing, the clipped curve is linear too.
    before = steps[at] + np.floor(share * (steps[at + 1] - steps[at])).astype(np.int64)
    knots = np.union1d(steps, np.concatenate([before, before + 1]))
    return sum_over_steps(knots, np.interp(knots, steps, shortfall).clip(min=0), first, last)


def has_stopped(steps: Steps, end: int) -> bool:
    """Return whether the evaluations break off before `end`, by more than they ever pause."""
    pause = end - steps[np.searchsorted(steps, end, side="right") - 1]
    return bool(pause > 0 and pause > np.diff(steps).max(initial=0))


def last_tenth(first: int, last: int) -> tuple[int, int]:
    """Return the first and last step of the last tenth of a span, rounded up to whole steps."""
    return last + 1 - math.ceil((last - first + 1) / 10), last
