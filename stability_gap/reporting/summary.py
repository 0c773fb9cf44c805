"""The metrics of one run as text."""

import math
from collections.abc import Mapping, Sequence

from stability_gap.metrics.collapse import has_collapsed
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.definitions import (
    DECIMALS,
    GAP_METRICS,
    MAIN_METRICS,
    SWING_METRICS,
    VARIANTS,
    Metrics,
)
from stability_gap.metrics.noise import FLOORED, Sampling, measure_curves
from stability_gap.reporting.tables import UNDEFINED, align

_MEANING = {
    "ACC": "final accuracy, %",
    "FORG": "forgetting, points",
    "min-ACC": "lowest accuracy on old tasks, %",
    "TBP": "time below the earlier accuracy, steps",
    "GD": "gap depth, points",
    "DS": "decrease slope, points per step",
    "RS": "recovery slope, points per step",
    "WC-ACC": "worst-case accuracy, %",
    "WF-10": "largest drop within 10 evaluations",
    "WF-100": "largest drop within 100 evaluations",
    "WP-10": "largest rise within 10 evaluations",
    "WP-100": "largest rise within 100 evaluations",
    "depth": "drop to the lowest value, points",
    "rel-depth": "depth as a share of the earlier accuracy",
    "area": "the dip without lasting forgetting, point-steps",
    "anytime-ACC": "mean accuracy over all steps, %",
}
_PER_WINDOW = (*GAP_METRICS, "depth", "rel-depth", "area")


def number(value: float, metric: str) -> str:
    return UNDEFINED if math.isnan(value) else f"{value:z.{DECIMALS[metric]}f}"


def summarise(curves: Curves, sampling: Sequence[Sampling] | None = None) -> str:
    """Return a run's metrics under both variants, its windows, and what could mislead."""
    metrics = {variant: measure_curves(curves, sampling, variant) for variant in VARIANTS}
    parts = [_overview(metrics)]
    parts += [_windows(variant, m) for variant, m in metrics.items() if m.counts["windows"]]
    parts.append(_swings(metrics))
    return "\n\n".join(parts + cautions(curves, list(metrics.values())))


def cautions(curves: Curves, measured: Sequence[Metrics]) -> list[str]:
    """Return a sentence on each thing that could mislead a reader of these metrics."""
    found = _coverage(curves, measured)
    if has_collapsed(curves):
        found.append("The run ends near chance, so a small gap says nothing.")
    if plunges := [plunge for m in measured for plunge in m.missed_plunges.items()]:
        (old, new), gap = max(plunges, key=lambda plunge: plunge[1].depth - plunge[1].GD)
        found.append(
            f"GD misses a plunge: task {old} drops by {gap.depth:.2f} points during task {new}, "
            f"where GD is {gap.GD:z.2f}. GD is placed by a smoothed curve; depth is not."
        )
    if any(0 < m.counts["windows"] == m.counts["never_recovered"] for m in measured):
        found.append(
            "No window recovers, so TBP is at its ceiling. The area is the dip alone, and FORG "
            "what stays lost."
        )
    return found


def _coverage(curves: Curves, measured: Sequence[Metrics]) -> list[str]:
    if curves.tasks == 1:
        return [f"One task has no switch, so the gap metrics are undefined ({UNDEFINED})."]
    if any(m.counts["windows"] < len(m.windows) for m in measured):
        return [f"Evaluation was too sparse to see the gap: its metrics are {UNDEFINED}."]
    if (resolution := measured[0].resolution) > 1:
        return [
            f"Evaluations are up to {resolution} steps apart and can miss the bottom of a gap. "
            "Compare only with runs evaluated alike."
        ]
    return []


def _row(name: str, metrics: Mapping[str, Metrics]) -> list[str]:
    return [name, *(number(m.overall[name], name) for m in metrics.values()), _MEANING[name]]


def _overview(metrics: Mapping[str, Metrics]) -> str:
    rows = [["metric", *metrics, ""]]
    for name in (*MAIN_METRICS, "WC-ACC"):
        rows.append(_row(name, metrics))
        if name in FLOORED and metrics["thesis"].floor["GD_floor"] > 0:
            floors = (number(m.floor[f"{name}_floor"], name) for m in metrics.values())
            rows.append(["  noise floor", *floors, "what a frozen model would show"])
    never = ["{never_recovered} of {windows}".format(**m.counts) for m in metrics.values()]
    rows.append(["never recovered", *never, "windows; their TBP is only a lower bound"])
    return align(rows, left=(0, 3))


def _windows(variant: str, metrics: Metrics) -> str:
    rows = [[f"window ({variant})", *_PER_WINDOW, "recovered"]]
    for (old, new), gap in metrics.windows.items():
        recovered = {True: "yes", False: "never", None: UNDEFINED}[gap.recovered]
        values = (number(gap.metric(name), name) for name in _PER_WINDOW)
        rows.append([f"task {old} during task {new}", *values, recovered])
    return align(rows, left=(0, len(_PER_WINDOW) + 1))


def _swings(metrics: Mapping[str, Metrics]) -> str:
    rows = [["swings", *metrics, "anywhere, also while a task is first learnt: not the gap"]]
    return align(rows + [_row(name, metrics) for name in SWING_METRICS], left=(0, 3))
