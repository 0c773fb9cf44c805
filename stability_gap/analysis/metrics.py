"""Every metric of a run, from its curves. docs/metrics.md defines them; NaN means undefined."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from stability_gap.analysis.windows import FIRST_TIME, Gap, Values, measure_window
from stability_gap.errors import InputError, suggest
from stability_gap.runs.curves import Curves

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

    @property
    def counts(self) -> dict[str, int]:
        """How many windows were measured, and how many of them never recovered."""
        recovered = [gap.recovered for gap in self.windows.values() if gap.recovered is not None]
        return {"windows": len(recovered), "never_recovered": recovered.count(False)}


def compute_metrics(curves: Curves, variant: str = "thesis") -> Metrics:
    if variant not in VARIANTS:
        raise InputError(f"There is no metric variant '{variant}'. {suggest(variant, VARIANTS)}")
    bounds, count = curves.bounds, curves.tasks
    phase_ends = [end - 1 + FIRST_TIME[variant] for end in bounds[1:]]
    tasks = [curves.task(task) for task in range(count)]
    by_task = [
        [
            measure_window(*tasks[old], bounds[new], bounds[new + 1], variant)
            for new in range(old + 1, count)
        ]
        for old in range(count - 1)
    ]
    windows = {
        (old, new): gap
        for old, gaps in enumerate(by_task, 1)
        for new, gap in enumerate(gaps, old + 1)
    }

    def at(task: int, step: int) -> float:
        steps, values = tasks[task]
        return _mean(values[steps == step])

    final = [at(task, phase_ends[-1]) for task in range(count)]
    overall = {
        "ACC": _mean(final),
        "FORG": _mean(at(task, phase_ends[task]) - final[task] for task in range(count - 1)),
        "min-ACC": _mean(float(np.min([gap.lowest for gap in gaps])) for gaps in by_task),
    }
    measured = all(gap.recovered is not None for gap in windows.values())
    for name in GAP_METRICS:
        means = (_mean_of_defined(getattr(gap, name) for gap in gaps) for gaps in by_task)
        overall[name] = _mean_of_defined(means) if measured else math.nan
    old_tasks = (1 - 1 / count) * overall["min-ACC"] if count > 1 else 0
    overall["WC-ACC"] = final[-1] / count + old_tasks
    seen = [values[steps <= phase_ends[-1]] for steps, values in tasks]
    for name, sign in (("WF", 1), ("WP", -1)):
        for width in (10, 100):
            drops = (_largest_drop(sign * values, width) for values in seen)
            overall[f"{name}-{width}"] = _mean(drops) if measured else math.nan
    resolution = max(int(np.diff(steps).max(initial=1)) for steps, _ in tasks)
    return Metrics(overall, windows, resolution)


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
