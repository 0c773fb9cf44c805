"""A first look at one run: its verdict and a few numbers, for a terminal of 80 by 24."""

import math
import textwrap
from collections import Counter
from collections.abc import Sequence

from stability_gap.metrics.collapse import has_collapsed
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.definitions import Metrics, heading
from stability_gap.metrics.noise import FLOORED, Sampling, measure_curves
from stability_gap.metrics.verdicts import ALPHA, FALLS, Verdict, judge
from stability_gap.reporting.meanings import format_value, meaning, unit
from stability_gap.reporting.tables import align
from stability_gap.reporting.verdicts import KIND_WORDS, severity, verdict_text

WIDTH = 80
_SHOWN = ("depth", "GD", "FORG", "ACC")


def summarise_briefly(
    curves: Curves, sampling: Sequence[Sampling] | None = None, diverged_at: int | None = None
) -> str:
    """Return the verdict, the main metrics in the thesis's variant, and what could mislead."""
    metrics = measure_curves(curves, sampling, "equations")
    if diverged_at is None:
        verdict = _verdict(curves)
    else:
        verdict = [f"DIVERGED at step {diverged_at}, so these numbers describe a broken model."]
    lines = [textwrap.fill(text, WIDTH) for text in verdict]
    return "\n".join([*lines, "", _table(metrics), *_notes(curves, metrics)])


def _verdict(curves: Curves) -> list[str]:
    judged = judge(curves)
    if not judged:
        return ["Verdict: no old task was evaluated after a switch, so there is no gap to measure."]
    worst = verdict_text(max(judged, key=severity), curves)
    if len(judged) == 1:
        return [f"Verdict: {_headline(judged)}.", worst]
    return [f"Verdict: {_headline(judged)}. {_tally(judged)}", f"Worst: {worst}"]


def _headline(judged: Sequence[Verdict]) -> str:
    kinds = {verdict.kind for verdict in judged}
    if kinds & {"recovered", "partly recovered"}:
        return "there is a stability gap"
    if "forgetting" in kinds:
        return "there is forgetting, but no gap that closes"
    return "there is no gap beyond the curves' jitter" if kinds == {"no gap"} else "undecided"


def _tally(judged: Sequence[Verdict]) -> str:
    counts = Counter(verdict.kind for verdict in judged)
    found = ", ".join(f"{count} found {KIND_WORDS[kind]}" for kind, count in counts.most_common())
    text = f"Of {len(judged)} checks of an old task after a switch, {found}."
    if 0 < sum(verdict.kind in FALLS for verdict in judged) < len(judged) / 2:
        text += f" About 1 check in {round(1 / ALPHA)} is a false alarm."
    return text


def _table(metrics: Metrics) -> str:
    score, has_floor = metrics.score, metrics.floor["GD_floor"] > 0
    rows = [["mean over tasks", "value", "noise floor" if has_floor else "", ""]]
    for name in _SHOWN:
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
    elif floor == 0:
        notes.append("The noise floor is 0: sampling the test examples adds no noise here.")
    elif not math.isnan(metrics.overall["GD"]):
        notes.append("The noise floor is unknown: it depends on how test examples were drawn.")
    if metrics.counts["windows"] < len(metrics.windows):
        notes.append("Evaluation was too sparse to see the gap.")
    elif metrics.windows and metrics.resolution > 1:
        notes.append(
            f"Evaluations up to {metrics.resolution} steps apart can miss the gap's bottom."
        )
    if metrics.missed_plunges:
        notes.append(
            "GD is placed by a smoothed curve and misses a brief plunge here. Go by depth."
        )
    if has_collapsed(curves):
        notes.append("The run ends near chance, so a small gap says nothing.")
    return notes
