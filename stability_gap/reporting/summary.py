"""All metrics of one run as text. `brief` has the few that a first look needs."""

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np

from stability_gap.metrics.collapse import has_collapsed
from stability_gap.metrics.curves import Curves, window_name
from stability_gap.metrics.definitions import (
    GAP_METRICS,
    MAIN_METRICS,
    SPARSE_BIAS,
    SWING_METRICS,
    VARIANTS,
    Metrics,
    heading,
)
from stability_gap.metrics.noise import FLOORED, Sampling, measure_curves
from stability_gap.metrics.verdicts import EARLY, judge
from stability_gap.reporting.meanings import direction_words, format_value, meaning_with_unit
from stability_gap.reporting.tables import UNDEFINED, align
from stability_gap.reporting.verdicts import describe, headline

_PER_WINDOW = ("depth", "rel-depth", "area", *GAP_METRICS)
_WIDTH = 100  # Of a verdict's lines.


def summarise(
    curves: Curves,
    sampling: Sequence[Sampling] | None = None,
    diverged_at: int | None = None,
    tolerance: float | None = None,
    variant: str = "equations",
    control: Curves | None = None,
) -> str:
    """Return a run's metrics under both variants, `variant`'s verdicts, and what could mislead."""
    judged = judge(curves, variant, diverged_at, tolerance, control)
    variants = dict.fromkeys((variant, *VARIANTS))
    metrics = {name: measure_curves(curves, sampling, name) for name in variants}
    parts = [_overview(metrics)]
    parts += [_windows(curves, name, m) for name, m in metrics.items() if m.counts["windows"]]
    parts.append(_swings(metrics))
    if judged:
        texts = [headline(judged, curves), *describe(judged, curves)]
        parts.append("\n".join(textwrap.fill(t, _WIDTH, subsequent_indent="  ") for t in texts))
    return "\n\n".join(parts + cautions(curves, metrics[variant], diverged_at))


def cautions(curves: Curves, metrics: Metrics, diverged_at: int | None = None) -> list[str]:
    """Return a sentence on each thing that could mislead a reader of these metrics."""
    found = _coverage(curves, metrics)
    if diverged_at is not None:
        found.append(
            f"Training diverged at step {diverged_at}, so these numbers describe a broken model."
        )
    if has_collapsed(curves):
        found.append("The run ends near chance, so a small gap says nothing.")
    if plunges := metrics.missed_plunges.items():
        (old, new), gap = max(plunges, key=lambda plunge: plunge[1].depth - plunge[1].GD)
        depth = f"{format_value(gap.depth, 'depth', metrics)} {curves.score.difference_unit}"
        drop = direction_words(curves.score)["drop"]
        found.append(
            f"GD misses a plunge: {window_name(curves.names, old, new)} {drop}s by "
            f"{depth.rstrip()}, where GD is {format_value(gap.GD, 'GD', metrics)}. "
            "GD is placed by a smoothed curve; depth is not."
        )
    if 0 < metrics.counts["windows"] == metrics.counts["never_recovered"]:
        found.append(
            "No window recovers, so TBP is at its ceiling. The area is the "
            f"{direction_words(curves.score)['dip']} alone, and FORG what stays lost."
        )
    return found


def _coverage(curves: Curves, metrics: Metrics) -> list[str]:
    if curves.tasks == 1:
        return [f"One task has no switch, so the gap metrics are undefined ({UNDEFINED})."]
    if metrics.counts["windows"] < len(metrics.windows):
        return [f"Evaluation was too sparse to see the gap: its metrics are {UNDEFINED}."]
    if (resolution := metrics.resolution) == 1:
        return []
    spacing = f"up to {resolution} steps apart"
    dense = min((_dense_steps(curves, *window) for window in metrics.windows), default=0)
    if dense >= EARLY:
        spacing = f"at each of the {dense} steps after a switch, and elsewhere {spacing}"
    return [f"Evaluations are {spacing}: {SPARSE_BIAS}. Compare only with runs evaluated alike."]


def _dense_steps(curves: Curves, old: int, new: int) -> int:
    """Count the steps in a row at which task `old` was evaluated once task `new` had begun."""
    times = curves.task(old - 1)[0] - curves.bounds[new - 1]
    times = times[times > 0]
    return int((times == np.arange(1, len(times) + 1)).sum())


def _row(name: str, metrics: Mapping[str, Metrics]) -> list[str]:
    score = metrics["equations"].score
    values = (format_value(m.overall[name], name, m) for m in metrics.values())
    return [heading(name, score), *values, meaning_with_unit(name, score)]


def _overview(metrics: Mapping[str, Metrics]) -> str:
    rows = [["metric", *metrics, ""]]
    for name in (*MAIN_METRICS, "old-ACC", "new-ACC", "WC-ACC"):
        rows.append(_row(name, metrics))
        if name in FLOORED and metrics["equations"].floor["GD_floor"] > 0:
            floors = (format_value(m.floor[f"{name}_floor"], name, m) for m in metrics.values())
            rows.append(["  noise floor", *floors, "what a frozen model would show"])
    never = ["{never_recovered} of {windows}".format(**m.counts) for m in metrics.values()]
    rows.append(["never recovered", *never, "windows; their TBP is only a lower bound"])
    return align(rows, left=(0, 3))


def _windows(curves: Curves, variant: str, metrics: Metrics) -> str:
    rows = [[f"window ({variant})", *_PER_WINDOW, "recovered"]]
    for (old, new), gap in metrics.windows.items():
        recovered = {True: "yes", False: "never", None: UNDEFINED}[gap.recovered]
        values = (format_value(gap.metric(name), name, metrics) for name in _PER_WINDOW)
        rows.append([window_name(curves.names, old, new), *values, recovered])
    return align(rows, left=(0, len(_PER_WINDOW) + 1))


def _swings(metrics: Mapping[str, Metrics]) -> str:
    rows = [["swings", *metrics, "anywhere, also while a task is first learnt: not the gap"]]
    return align(rows + [_row(name, metrics) for name in SWING_METRICS], left=(0, 3))
