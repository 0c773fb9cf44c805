"""The metrics as functions of plain NumPy arrays, for curves from anywhere."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stability_gap.errors import InputError
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.definitions import Metrics, compute_metrics
from stability_gap.metrics.noise import Sampling, measure_curves


def _whole(name: str, values: Any) -> Any:
    numbers = np.asarray(values, float)
    if numbers.ndim != 1 or not (np.abs(numbers) < 2**53).all() or (numbers % 1).any():
        raise InputError(f"{name} must be a list of whole numbers.")
    return numbers.astype(np.int64)


def _curves(accuracy: ArrayLike, switches: Sequence[int], steps: ArrayLike | None) -> Curves:
    try:
        table: Any = np.ma.filled(np.ma.asarray(accuracy, float), np.nan)
        marks = tuple(_whole("switches", switches).tolist())
        if table.ndim != 2 or table.shape[1] != len(marks) + 1:
            raise InputError(
                f"{len(marks)} switches need an accuracy of shape [evaluations, {len(marks) + 1}], "
                f"not {list(table.shape)}."
            )
        if 0 < np.nanmax(table, initial=0) <= 1:
            raise InputError("No accuracy is above 1. Multiply fractions by 100.")
        times = np.arange(len(table)) if steps is None else _whole("steps", steps)
        return Curves(times, table, marks)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"These curves cannot be measured: {error}.") from error


def gap_metrics(
    accuracy: ArrayLike,
    switches: Sequence[int],
    *,
    steps: ArrayLike | None = None,
    variant: str = "thesis",
) -> dict[str, float]:
    """Every metric of one run, and the counts `windows` and `never_recovered`.

    `accuracy[i, t]` is task t's accuracy in percent after `steps[i]` updates, or NaN where it was
    not evaluated. `steps` is 0, 1, 2, ... by default. `switches` are the steps at which the second
    and each later task start, so tasks may differ in length.
    """
    metrics = compute_metrics(_curves(accuracy, switches, steps), variant)
    return metrics.overall | metrics.counts


def window_metrics(
    accuracy: ArrayLike,
    switches: Sequence[int],
    *,
    steps: ArrayLike | None = None,
    variant: str = "thesis",
) -> list[dict[str, Any]]:
    """The gap of each old `task` `during` each later one. The arguments are `gap_metrics`'s."""
    return window_records(compute_metrics(_curves(accuracy, switches, steps), variant))


def window_records(metrics: Metrics) -> list[dict[str, Any]]:
    windows = metrics.windows.items()
    return [{"task": old, "during": new, **asdict(gap)} for (old, new), gap in windows]


def checked_sampling(samples: int, test_size: int | None) -> Sampling:
    largest = 10**9 - 1 if test_size is None else min(test_size, 10**9 - 1)
    if samples != int(samples) or not 1 <= samples <= largest or largest < (test_size or 0):
        raise InputError(
            f"Cannot draw {samples} samples from a test set of {test_size or 'any size'}."
        )
    return Sampling(int(samples), None if test_size is None else int(test_size))


def noise_floor(
    accuracy: ArrayLike,
    switches: Sequence[int],
    *,
    samples: int,
    test_size: int | None = None,
    steps: ArrayLike | None = None,
    variant: str = "thesis",
) -> dict[str, float]:
    """`GD_floor`, `min-ACC_floor` and `TBP_floor`: what a frozen model would show.

    Each evaluation draws `samples` images afresh, out of `test_size` or with replacement.
    """
    curves = _curves(accuracy, switches, steps)
    sampling = [checked_sampling(samples, test_size)] * curves.tasks
    return measure_curves(curves, sampling, variant).floor
