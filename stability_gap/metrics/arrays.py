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
from stability_gap.metrics.scores import ACCURACY, Score, as_score
from stability_gap.metrics.units import check_percent


def _whole(name: str, values: Any) -> Any:
    numbers = np.asarray(values, float)
    if numbers.ndim != 1 or not (np.abs(numbers) < 2**53).all() or (numbers % 1).any():
        raise InputError(f"{name} must be a list of whole numbers.")
    return numbers.astype(np.int64)


def checked_curves(
    accuracy: ArrayLike,
    switches: Sequence[int],
    steps: ArrayLike | None,
    unit: str | None,
    score: str | Score,
) -> Curves:
    """Make curves of a user's arrays, or raise `InputError`."""
    score = as_score(score)
    if unit not in (None, "percent"):
        raise InputError(f'unit must be "percent" or None, not {unit!r}.')
    if unit and score != ACCURACY:
        raise InputError(f'unit="percent" vouches for an accuracy, and the score is {score.name}.')
    try:
        table: Any = np.ma.filled(np.ma.asarray(accuracy, float), np.nan)
        marks = tuple(_whole("switches", switches).tolist())
        if table.ndim != 2 or table.shape[1] != len(marks) + 1:
            kind = "an accuracy" if score == ACCURACY else "values"
            raise InputError(
                f"{len(marks)} switches need {kind} of shape [evaluations, {len(marks) + 1}], "
                f"not {list(table.shape)}."
            )
        times = np.arange(len(table)) if steps is None else _whole("steps", steps)
        curves = Curves(times, table, marks, score)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"These curves cannot be measured: {error}.") from error
    if unit is None and score == ACCURACY:
        check_percent(curves)
    return curves


def checked_control(control: ArrayLike, curves: Curves, unit: str | None) -> Curves:
    """Make curves of a control's array, which may lack the columns of the last tasks."""
    table: Any = np.ma.filled(np.ma.column_stack([np.ma.asarray(control, float)]), np.nan)
    rows, columns = table.shape[:2]
    if table.ndim != 2 or rows != len(curves.steps) or columns > curves.tasks:
        raise InputError(
            f"The control needs the run's {len(curves.steps)} rows and at most {curves.tasks} "
            f"columns, not the shape {list(table.shape)}."
        )
    table = np.pad(table, [(0, 0), (0, curves.tasks - columns)], constant_values=np.nan)
    return checked_curves(table, curves.switches, curves.steps, unit, curves.score)


def _checked_metrics(curves: Curves, variant: str) -> Metrics:
    if variant == "thesis" and curves.has_one_step_per_task:
        raise InputError(
            "Each task lasts one step, so the thesis's metrics, which are read a step before the "
            "end, would come a whole task early. For a row per task, use the default variant."
        )
    return compute_metrics(curves, variant)


def gap_metrics(
    accuracy: ArrayLike,
    switches: Sequence[int],
    *,
    steps: ArrayLike | None = None,
    variant: str = "equations",
    unit: str | None = None,
    score: str | Score = "accuracy",
) -> dict[str, float]:
    """Compute every metric of one run from its curves.

    Args:
        accuracy: `accuracy[i, t]` is task t's score after `steps[i]` updates, or NaN where it
            was not evaluated. An accuracy is in percent.
        switches: The steps at which the second and each later task start. Tasks may differ in
            length. A switch at 0 puts the task before it in the past, as for a pretrained model.
        steps: The step of each row. By default 0, 1, 2, ...
        variant: "equations" or "thesis", which docs/metrics.md defines.
        unit: "percent" vouches for the values. By default, curves that look like a loss or like
            fractions raise `InputError`.
        score: "accuracy", "loss", "perplexity" or a `Score`.

    Returns:
        Each metric by its name, NaN where it is undefined, and the counts `windows` and
        `never_recovered`. The names are the same for every score: a loss's ACC is its final
        value. A gap is positive when the score got worse.

    Example:
        >>> old = [90] * 11 + [70] + [90] * 9
        >>> accuracy = np.column_stack([old, [80] * 21])
        >>> gap_metrics(accuracy, switches=[10])["depth"]
        20.0
    """
    curves = checked_curves(accuracy, switches, steps, unit, score)
    return _checked_metrics(curves, variant).record


def window_metrics(
    accuracy: ArrayLike,
    switches: Sequence[int],
    *,
    steps: ArrayLike | None = None,
    variant: str = "equations",
    unit: str | None = None,
    score: str | Score = "accuracy",
) -> list[dict[str, Any]]:
    """Compute the gap of each old task during each later one.

    Args:
        accuracy: The curves, of shape [evaluations, tasks], as for `gap_metrics`.
        switches: The steps at which the second and each later task start.
        steps: The step of each row. By default 0, 1, 2, ...
        variant: "equations" or "thesis".
        unit: "percent" vouches for values that look like a loss or like fractions.
        score: "accuracy", "loss", "perplexity" or a `Score`.

    Returns:
        A dict per window: `task` and `during`, counted from 1, then `depth`, `base`, `lowest`,
        `time_of_minimum`, `TBP`, `GD`, `DS`, `RS`, `recovered`, `rel-depth` and `area`.
        `lowest` is the worst value, which for a loss is the highest.

    Example:
        >>> old = [90] * 11 + [70, 80] + [90] * 8
        >>> (window,) = window_metrics(np.column_stack([old, [80] * 21]), switches=[10])
        >>> window["task"], window["during"], window["area"]
        (1, 2, 30.0)
    """
    curves = checked_curves(accuracy, switches, steps, unit, score)
    return window_records(_checked_metrics(curves, variant))


def window_records(metrics: Metrics) -> list[dict[str, Any]]:
    """Return a dict per window, with the keys that users know."""
    return [
        {"task": old, "during": new}
        | {"task_name": metrics.names[old - 1], "during_name": metrics.names[new - 1]}
        | {"depth": gap.depth}
        | {"rel-depth" if key == "rel_depth" else key: value for key, value in asdict(gap).items()}
        for (old, new), gap in metrics.windows.items()
    ]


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
    variant: str = "equations",
    unit: str | None = None,
    score: str | Score = "accuracy",
) -> dict[str, float]:
    """Simulate the gap that a frozen model would show, through its sampled test images alone.

    Args:
        accuracy: The curves, of shape [evaluations, tasks], as for `gap_metrics`.
        switches: The steps at which the second and each later task start.
        samples: How many images each evaluation draws afresh.
        test_size: How many images they are drawn from. None draws with replacement.
        steps: The step of each row. By default 0, 1, 2, ...
        variant: "equations" or "thesis".
        unit: "percent" vouches for values that look like a loss or like fractions.
        score: Only an accuracy has a floor that follows from its curves. Others are refused.

    Returns:
        `GD_floor`, `min-ACC_floor`, `TBP_floor` and `depth_floor`. A metric near its floor is no
        evidence of a gap.

    Example:
        >>> floor = noise_floor(np.full((1001, 2), 96.0), [500], samples=2048, test_size=10_000)
        >>> round(floor["depth_floor"], 1)
        1.2
    """
    curves = checked_curves(accuracy, switches, steps, unit, score)
    if curves.score != ACCURACY:
        raise InputError(
            f"The noise of the {curves.score.name} depends on its spread over the examples, which "
            "the curves do not hold. `verdicts` estimates noise from the curves' own jitter."
        )
    sampling = [checked_sampling(samples, test_size)] * curves.tasks
    return measure_curves(curves, sampling, variant).floor
