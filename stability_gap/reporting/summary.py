"""The metrics of one run as text."""

import math
from collections.abc import Sequence

from stability_gap.metrics.curves import Curves
from stability_gap.metrics.definitions import DECIMALS, GAP_METRICS, METRICS, VARIANTS, Metrics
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
}


def number(value: float, metric: str) -> str:
    return UNDEFINED if math.isnan(value) else f"{value:z.{DECIMALS[metric]}f}"


def summarise(curves: Curves, sampling: Sequence[Sampling] | None = None) -> str:
    metrics = {variant: measure_curves(curves, sampling, variant) for variant in VARIANTS}
    rows = [["metric", *VARIANTS, ""]]
    for name in METRICS:
        rows.append(
            [name, *(number(m.overall[name], name) for m in metrics.values()), _MEANING[name]]
        )
        if name in FLOORED and metrics["thesis"].floor["GD_floor"] > 0:
            floors = (number(m.floor[f"{name}_floor"], name) for m in metrics.values())
            rows.append(["  noise floor", *floors, "what a frozen model would show"])
    never = ["{never_recovered} of {windows}".format(**m.counts) for m in metrics.values()]
    rows.append(["never recovered", *never, "windows; their TBP is only a lower bound"])
    parts = [align(rows, left=(0, 3))]
    parts += [_windows(variant, m) for variant, m in metrics.items() if m.counts["windows"]]
    return "\n\n".join(parts + cautions(curves, list(metrics.values())))


def cautions(curves: Curves, measured: Sequence[Metrics]) -> list[str]:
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


def _windows(variant: str, metrics: Metrics) -> str:
    rows = [[f"window ({variant})", *GAP_METRICS, "recovered"]]
    for (old, new), gap in metrics.windows.items():
        recovered = {True: "yes", False: "never", None: UNDEFINED}[gap.recovered]
        values = (number(getattr(gap, name), name) for name in GAP_METRICS)
        rows.append([f"task {old} during task {new}", *values, recovered])
    return align(rows, left=(0, 5))
