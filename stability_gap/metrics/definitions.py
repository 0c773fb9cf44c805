"""Every metric of a run, from its curves. docs/metrics.md defines them; NaN means undefined."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from stability_gap.errors import InputError, suggest
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.windows import FIRST_TIME, Gap, Steps, Values, measure_window

VARIANTS = tuple(FIRST_TIME)
GAP_METRICS = ("TBP", "GD", "DS", "RS")
THESIS_METRICS = ("ACC", "FORG", "min-ACC", *GAP_METRICS)
METRICS = (*THESIS_METRICS, "WC-ACC", "WF-10", "WF-100", "WP-10", "WP-100")
# 1 where more is better and -1 where less is. The slopes are neither.
DIRECTION = dict.fromkeys(("ACC", "min-ACC", "WC-ACC", "WP-10", "WP-100"), 1) | dict.fromkeys(
    ("FORG", "TBP", "GD", "WF-10", "WF-100"), -1
)
DECIMALS = dict.fromkeys(METRICS, 2) | {"TBP": 1, "DS": 3, "RS": 3}


@dataclass(frozen=True)
class Metrics:
    overall: dict[str, float]
    windows: dict[tuple[int, int], Gap]  # By (old task, task in training), counted from 1.
    resolution: int  # The most steps between two evaluations of a task.
    floor: dict[str, float] = field(default_factory=dict)  # See `noise.measure_curves`.

    @property
    def counts(self) -> dict[str, int]:
        """How many windows were measured, and how many of them never recovered."""
        recovered = [gap.recovered for gap in self.windows.values() if gap.recovered is not None]
        return {"windows": len(recovered), "never_recovered": recovered.count(False)}


def checked_metrics(names: Iterable[str]) -> list[str]:
    for name in (listed := list(dict.fromkeys(names))):
        if name not in METRICS:
            raise InputError(f"There is no metric '{name}'. {suggest(name.upper(), METRICS)}")
    return listed


def check_variant(variant: str) -> None:
    if variant not in VARIANTS:
        raise InputError(f"There is no metric variant '{variant}'. {suggest(variant, VARIANTS)}")


def compute_metrics(curves: Curves, variant: str = "thesis") -> Metrics:
    """A task that was never evaluated is left out of the means over old tasks."""
    check_variant(variant)
    bounds, count = curves.bounds, curves.tasks
    tasks = [curves.task(task) for task in range(count)]
    old_tasks = [old for old in range(count - 1) if len(tasks[old][0])]
    by_task = [
        [
            measure_window(*tasks[old], bounds[new], bounds[new + 1], variant)
            for new in range(old + 1, count)
        ]
        for old in old_tasks
    ]
    windows = {
        (old + 1, new): gap
        for old, gaps in zip(old_tasks, by_task, strict=True)
        for new, gap in enumerate(gaps, old + 2)
    }

    def after(task: int, phase: int) -> float:
        return _last_value(*tasks[task], bounds[phase], bounds[phase + 1], variant)

    final = [after(task, count - 1) for task in range(count)]
    overall = {
        "ACC": _mean(final),
        "FORG": _mean(after(task, task) - final[task] for task in old_tasks),
        "min-ACC": _mean(float(np.min([gap.lowest for gap in gaps])) for gaps in by_task),
    }
    measured = all(gap.recovered is not None for gap in windows.values())
    for name in GAP_METRICS:
        means = (_mean_of_defined(getattr(gap, name) for gap in gaps) for gaps in by_task)
        overall[name] = _mean_of_defined(means) if measured else math.nan
    worst = (1 - 1 / count) * overall["min-ACC"] if count > 1 else 0
    overall["WC-ACC"] = final[-1] / count + worst
    seen = [values[steps < bounds[-1] + FIRST_TIME[variant]] for steps, values in tasks]
    for name, sign in (("WF", 1), ("WP", -1)):
        for width in (10, 100):
            drops = (_largest_drop(sign * values, width) for values in seen)
            overall[f"{name}-{width}"] = _mean(drops) if measured else math.nan
    resolution = max(int(np.diff(steps).max(initial=1)) for steps, _ in tasks)
    return Metrics(overall, windows, resolution)


def _last_value(steps: Steps, values: Values, start: int, end: int, variant: str) -> float:
    """A curve's value at the end of a phase.

    A log may lack that step. Its last evaluation in the phase then stands in, unless the curve
    had stopped by then.
    """
    exact = np.flatnonzero(steps == end - 1 + FIRST_TIME[variant])
    if len(exact):
        return float(values[exact[0]])
    last = np.searchsorted(steps, end, side="right") - 1
    if last < 0 or steps[last] <= start or end - steps[last] > np.diff(steps).max(initial=0):
        return math.nan
    return float(values[last])


def _mean(values: Iterable[float]) -> float:
    listed = list(values)
    return math.fsum(listed) / len(listed) if listed else math.nan


def _mean_of_defined(values: Iterable[float]) -> float:
    return _mean(value for value in values if not math.isnan(value))


def _largest_drop(values: Values, width: int) -> float:
    """From an earlier to a later value within `width` consecutive ones."""
    if not len(values):
        return math.nan
    peak, span = values.copy(), 1  # The highest of the `span` values that end at each one.
    while span < width:
        shift = min(span, width - span)
        peak[shift:] = np.maximum(peak[shift:], peak[:-shift])
        span += shift
    return float((peak - values).max())
