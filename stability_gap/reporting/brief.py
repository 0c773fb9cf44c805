"""A first look at one run: its verdict and a few numbers, for a terminal of 80 by 24."""

import math
import textwrap
from collections import Counter
from collections.abc import Sequence

import numpy as np

from stability_gap.metrics.collapse import has_collapsed
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.definitions import Metrics, heading
from stability_gap.metrics.noise import FLOORED, Sampling, measure_curves
from stability_gap.metrics.verdicts import Verdict, judge
from stability_gap.reporting.meanings import format_value, meaning, unit
from stability_gap.reporting.tables import align
from stability_gap.reporting.verdicts import KIND_WORDS, describe, headline, severity, verdict_text

WIDTH = 80
_SHOWN = ("depth", "FORG", "old-ACC", "new-ACC", "ACC")


def summarise_briefly(
    curves: Curves,
    sampling: Sequence[Sampling] | None = None,
    diverged_at: int | None = None,
    tolerance: float | None = None,
    variant: str = "equations",
    control: Curves | None = None,
) -> str:
    """Return the verdict, the main metrics, and what could mislead.

    It gives one depth: the mean over the windows or, against a `control`, the worst window's.
    """
    metrics = measure_curves(curves, sampling, variant)
    if diverged_at is None:
        verdict = _verdict(judge(curves, variant, None, tolerance, control), curves)
    else:
        verdict = [f"DIVERGED at step {diverged_at}, so these numbers describe a broken model."]
    lines = [textwrap.fill(text, WIDTH) for text in verdict]
    table = _table(metrics, _SHOWN if control is None else _SHOWN[1:])
    return "\n".join([*lines, "", table, *_tasks(curves), *_notes(curves, metrics)])


def _verdict(judged: Sequence[Verdict], curves: Curves) -> list[str]:
    if len(judged) < 2:
        return [headline(judged, curves), *describe(judged, curves)]
    counts = Counter(verdict.kind for verdict in judged)
    found = ", ".join(f"{KIND_WORDS[kind]} ({count})" for kind, count in counts.most_common())
    worst = max(judged, key=severity)
    return [
        headline(judged, curves),
        f"{len(judged)} checks of a task after a switch found: {found}.",
        f"Worst: {verdict_text(worst, curves, with_sizes=worst.against_control)}",
    ]


def _tasks(curves: Curves) -> list[str]:
    """Return lines that say which named tasks the table takes as old, and which as the last."""
    if not any(curves.names):
        return []
    *old, last = map(curves.label, range(curves.tasks))
    lines = [f"Old tasks: {', '.join(old)}."] if old else []
    return [textwrap.shorten(line, WIDTH) for line in (*lines, f"Last task: {last}.")]


def _table(metrics: Metrics, shown: Sequence[str]) -> str:
    score = metrics.score
    has_floor = metrics.floor["GD_floor"] > 0
    rows = [["means over tasks", "value", "noise floor" if has_floor else "", ""]]
    for name in shown:
        value = format_value(metrics.overall[name], name, metrics)
        floor = ""
        if has_floor and name in FLOORED:
            floor = format_value(metrics.floor[f"{name}_floor"], name, metrics)
        label = f"{meaning(name, score)} ({heading(name, score)})"
        rows.append([label, value, floor, unit(name, score)])
    return align(rows, left=(0, 3))


def _notes(curves: Curves, metrics: Metrics) -> list[str]:
    """Return a line on the noise floor, and on each thing that could mislead."""
    notes = []
    floor = metrics.floor["GD_floor"]
    if floor > 0:
        notes.append(
            "The noise floor is what a frozen model would show, as its test sample changes."
        )
    elif math.isnan(floor) and not math.isnan(metrics.overall["depth"]):
        notes.append("The noise floor is unknown: it depends on how test examples were drawn.")
    if metrics.counts["windows"] < len(metrics.windows):
        notes.append("Evaluation was too sparse to see the gap.")
    elif metrics.windows and (spacing := _window_spacing(curves)) > 1:
        notes.append(f"Evaluations up to {spacing} steps apart can miss the gap's bottom.")
    if has_collapsed(curves):
        notes.append("The run ends near chance, so a small gap says nothing.")
    return notes


def _window_spacing(curves: Curves) -> int:
    """Return the most steps between two evaluations of a task after its own training."""
    spacing = 1
    for task, switch in enumerate(curves.switches):
        steps, _ = curves.task(task)
        spacing = np.diff(steps[steps >= switch]).max(initial=spacing)
    return int(spacing)
