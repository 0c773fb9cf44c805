"""Every metric of a run, from its curves. docs/metrics.md defines them; NaN means undefined."""

import difflib
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from stability_gap.errors import InputError, suggest
from stability_gap.metrics.curves import Curves, Steps, Values
from stability_gap.metrics.scores import ACCURACY, Score
from stability_gap.metrics.sums import has_stopped, sum_over_steps
from stability_gap.metrics.windows import FIRST_TIME, TIE, Gap, is_evaluated, measure_window

VARIANTS = tuple(FIRST_TIME)
GAP_METRICS = ("TBP", "GD", "DS", "RS")
THESIS_METRICS = ("ACC", "FORG", "min-ACC", *GAP_METRICS)
SWING_METRICS = ("WF-10", "WF-100", "WP-10", "WP-100")
# What tables show by default. The first is the headline.
MAIN_METRICS = ("depth", "rel-depth", "area", *THESIS_METRICS, "anytime-ACC")
METRICS = (*MAIN_METRICS, "old-ACC", "new-ACC", "WC-ACC", *SWING_METRICS)
# These are values of the score itself, with what people call them where that is no accuracy.
# All others are changes, which have one direction whatever the score.
LEVELS = {
    "ACC": "final",
    "old-ACC": "final-old",
    "new-ACC": "final-new",
    "min-ACC": "worst",
    "WC-ACC": "worst-case",
    "anytime-ACC": "anytime",
}
# 1 where more is better and -1 where less is, for an accuracy. The slopes are neither.
DIRECTION = {
    **dict.fromkeys((*LEVELS, "WP-10", "WP-100"), 1),
    **dict.fromkeys(("FORG", "TBP", "GD", "WF-10", "WF-100", "depth", "rel-depth", "area"), -1),
}
DECIMALS = dict.fromkeys(METRICS, 2) | {"TBP": 1, "DS": 3, "RS": 3, "rel-depth": 4, "area": 1}
SPARSE_BIAS = (
    "depth, GD and the worst value can miss the bottom of a gap, TBP sees a recovery late, RS and "
    "area are interpolated, and WF and WP span more steps"
)
# GD misses a plunge if it is short of `depth` by so many points (of other scores, so many
# percent of a typical value), and by this share of `depth`.
_MISSED_POINTS = 2
_MISSED_SHARE = 1 / 3


@dataclass(frozen=True)
class Metrics:
    overall: dict[str, float]
    windows: dict[tuple[int, int], Gap]  # By (old task, task in training), counted from 1.
    resolution: int  # The most steps between two evaluations of a task.
    floor: dict[str, float] = field(default_factory=dict)  # See `noise.measure_curves`.
    score: Score = ACCURACY
    magnitude: float = 1.0  # Of the score's values.
    names: tuple[str | None, ...] = ()  # Of the tasks.

    @property
    def counts(self) -> dict[str, int]:
        """How many windows were measured, and how many of them never recovered."""
        recovered = [gap.recovered for gap in self.windows.values() if gap.recovered is not None]
        return {"windows": len(recovered), "never_recovered": recovered.count(False)}

    @property
    def record(self) -> dict[str, float]:
        """The metrics, the counts and the floors, in the order that programs get them in."""
        return self.overall | self.counts | self.floor

    @property
    def missed_plunges(self) -> dict[tuple[int, int], Gap]:
        """The windows in which GD is far below `depth`, further than sampling noise explains."""
        noise = np.nan_to_num(self.floor.get("depth_floor", 0) - self.floor.get("GD_floor", 0))
        least = _MISSED_POINTS if self.score.unit == "%" else _MISSED_POINTS / 100 * self.magnitude
        return {
            window: gap
            for window, gap in self.windows.items()
            if gap.depth - max(gap.GD, 0) - noise >= max(least, _MISSED_SHARE * gap.depth)
        }


def direction(metric: str, score: Score) -> int:
    """Return 1 where more of a metric is better, -1 where less is, and 0 for a slope."""
    return score.sign if metric in LEVELS else DIRECTION.get(metric, 0)


def heading(metric: str, score: Score) -> str:
    """Name a metric for people, to whom the ACC of a loss is its "final" value."""
    return metric if score == ACCURACY else LEVELS.get(metric, metric)


def decimals(metric: str, score: Score = ACCURACY, magnitude: float = 1.0) -> int:
    """Return how many decimals to show: enough for five digits of a value of `magnitude`."""
    if score.unit == "%" or metric in ("TBP", "rel-depth"):
        return DECIMALS[metric]
    return max(DECIMALS[metric] + 2 - math.floor(math.log10(magnitude)), 0)


def checked_metrics(names: Iterable[str]) -> list[str]:
    for name in (listed := list(dict.fromkeys(names))):
        if name not in METRICS:
            spellings = {metric.lower(): metric for metric in METRICS}
            nearest = difflib.get_close_matches(name.lower(), spellings, n=1)
            advice = suggest(spellings[nearest[0]] if nearest else name, METRICS)
            raise InputError(f"There is no metric '{name}'. {advice}")
    return listed


def check_variant(variant: str) -> None:
    if variant not in VARIANTS:
        raise InputError(f"There is no metric variant '{variant}'. {suggest(variant, VARIANTS)}")


def tie_of(curves: Curves) -> float:
    """Return the difference up to which two values of these curves count as equal."""
    return TIE if curves.score == ACCURACY else TIE * curves.magnitude / 100


def compute_metrics(
    curves: Curves, variant: str = "equations", tasks: Collection[int] | None = None
) -> Metrics:
    """Compute every metric of one run, averaged over all tasks or over `tasks`, counted from 1.

    A task that was never evaluated is left out of the means over old tasks.
    """
    check_variant(variant)
    bounds = curves.bounds
    count = curves.tasks
    tie = tie_of(curves)
    chosen = {t: curves.oriented(t) for t in range(count) if tasks is None or t + 1 in tasks}
    old_tasks = [t for t, (steps, _) in chosen.items() if t < count - 1 and len(steps)]
    by_task = [
        [
            measure_window(*chosen[old], bounds[new], bounds[new + 1], variant, tie)
            for new in curves.later_tasks(old)
        ]
        for old in old_tasks
    ]
    windows = {
        (old + 1, new + 1): gap.with_sign(curves.score.sign)
        for old, gaps in zip(old_tasks, by_task, strict=True)
        for new, gap in zip(curves.later_tasks(old), gaps, strict=True)
    }
    measured = all(gap.recovered is not None for gap in windows.values())

    def after(task: int, phase: int) -> float:
        return _last_value(*chosen[task], bounds[phase], bounds[phase + 1], variant)

    def over_windows(name: str, mean: Callable[[Iterable[float]], float]) -> float:
        means = (mean(gap.metric(name) for gap in gaps) for gaps in by_task)
        return mean(means) if measured else math.nan

    final = {task: after(task, count - 1) for task in chosen}
    overall = {
        "ACC": _mean(final.values()),
        "old-ACC": _mean(final[task] for task in old_tasks),
        "new-ACC": final.get(count - 1, math.nan),
        "FORG": _mean(after(task, task) - final[task] for task in old_tasks),
        "min-ACC": _mean(float(np.min([gap.lowest for gap in gaps])) for gaps in by_task),
    }
    overall |= {name: over_windows(name, _mean_of_defined) for name in GAP_METRICS}
    worst = (1 - 1 / count) * overall["min-ACC"] if count > 1 else 0
    overall["WC-ACC"] = final[count - 1] / count + worst if len(chosen) == count else math.nan
    seen = [values[steps < bounds[-1] + FIRST_TIME[variant]] for steps, values in chosen.values()]
    for name, sign in (("WF", 1), ("WP", -1)):
        for width in (10, 100):
            drops = (_largest_drop(sign * values, width) for values in seen)
            overall[f"{name}-{width}"] = _mean(drops) if measured else math.nan
    overall["depth"] = over_windows("depth", _mean)
    overall["rel-depth"] = over_windows("rel-depth", _mean_of_defined)
    overall["area"] = over_windows("area", _mean)
    overall["anytime-ACC"] = _anytime_accuracy(chosen, bounds, variant)
    overall |= {name: curves.score.sign * overall[name] for name in LEVELS}
    resolution = max(int(np.diff(steps).max(initial=1)) for steps, _ in chosen.values())
    overall = {name: overall[name] for name in METRICS}
    return Metrics(overall, windows, resolution, {}, curves.score, curves.magnitude, curves.names)


def _anytime_accuracy(
    tasks: Mapping[int, tuple[Steps, Values]], bounds: Sequence[int], variant: str
) -> float:
    """Average over the steps the mean score on those of `tasks` that have begun by then."""
    begin = min(tasks)
    total = 0.0
    for phase in range(begin, len(bounds) - 1):
        start, end = bounds[phase], bounds[phase + 1]
        if start == end:  # A task of the past.
            continue
        seen = (curve for task, curve in tasks.items() if task <= phase)
        total += _mean(_sum_over_phase(*curve, start, end, variant) for curve in seen)
    return total / (bounds[-1] - bounds[begin])


def _sum_over_phase(steps: Steps, values: Values, start: int, end: int, variant: str) -> float:
    """Sum a curve over a phase's steps. NaN unless its evaluations cover the phase."""
    first, last = start + FIRST_TIME[variant], end - 1 + FIRST_TIME[variant]
    begin, stop, past_end = np.searchsorted(steps, [first, last + 1, end + 1])
    if not is_evaluated(steps[begin:stop] - start, end - start):
        return math.nan
    begins_late = steps[0] > first and steps[0] - first > np.diff(steps).max(initial=1)
    if begins_late or has_stopped(steps, end):
        return math.nan
    rows = slice(max(begin - 1, 0), past_end)
    return sum_over_steps(steps[rows], values[rows], first, last)


def _last_value(steps: Steps, values: Values, start: int, end: int, variant: str) -> float:
    """Return a curve's value at the end of a phase.

    A log may lack that step. Its last evaluation in the phase then stands in, unless the curve
    had stopped by then.
    """
    exact = np.flatnonzero(steps == max(end - 1 + FIRST_TIME[variant], 0))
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
    """Find the largest drop from an earlier to a later value within `width` consecutive ones."""
    if not len(values):
        return math.nan
    peak = values.copy()  # The highest of the `span` values that end at each one.
    span = 1
    while span < width:
        shift = min(span, width - span)
        peak[shift:] = np.maximum(peak[shift:], peak[:-shift])
        span += shift
    return float((peak - values).max())
