"""Configurations with their intervals, and the paired differences between them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from stability_gap.analysis.collect import Problem, Where, matches
from stability_gap.analysis.pooling import Group, Summary, paired
from stability_gap.analysis.statistics import (
    Interval,
    bootstrap_interval,
    holm,
    median_recovery,
    p_value,
)
from stability_gap.errors import InputError
from stability_gap.metrics.definitions import Metrics

COMPARED = ("ACC", "min-ACC", "GD", "TBP")
LEVEL = 0.05
MOST_PAIRS = 2000
_MEASURING = ("eval.every", "eval.samples", "eval.resample", "eval.split", "bounds")


@dataclass(frozen=True)
class Difference:
    """`first` minus `second`, over the seeds that both have."""

    metric: str
    first: str
    second: str
    interval: Interval
    p: float
    p_holm: float
    censored: int  # Windows that never recovered, if the metric is TBP.

    def record(self) -> dict[str, Any]:
        mean, low, high, n = self.interval
        return {
            "metric": self.metric,
            "first": self.first,
            "second": self.second,
            "n": n,
            "difference": mean,
            "low": low,
            "high": high,
            "p": self.p,
            "p_holm": self.p_holm,
            "significant": self.p_holm < LEVEL,
            "censored": self.censored,
        }


def interval(group: Group[Metrics], metric: str) -> Interval:
    return bootstrap_interval([run.value.overall[metric] for run in group.runs])


def recovery(group: Group[Metrics]) -> float:
    """The median recovery time of all windows of a configuration."""
    gaps = [g for run in group.runs for g in run.value.windows.values() if g.recovered is not None]
    return median_recovery([gap.TBP for gap in gaps], [bool(gap.recovered) for gap in gaps])


def choose_pairs(
    summary: Summary, baseline: Where | None
) -> list[tuple[Group[Metrics], Group[Metrics]]]:
    groups = summary.groups
    if baseline:
        chosen = [group for group in groups if matches(group.settings, baseline)]
        if len(chosen) != 1:
            labels = "; ".join(group.label(summary.keys) for group in chosen or groups)
            raise InputError(f"The baseline must be one configuration, not {len(chosen)}: {labels}")
        return [(group, chosen[0]) for group in groups if group is not chosen[0]]
    if math.comb(len(groups), 2) > MOST_PAIRS:
        raise InputError(
            f"{len(groups)} configurations make more than {MOST_PAIRS} pairs. "
            "Name one with --baseline, or keep fewer with --where."
        )
    return list(combinations(groups, 2))


def compare(
    summary: Summary, metrics: Sequence[str] = COMPARED, baseline: Where | None = None
) -> tuple[list[Difference], list[Problem]]:
    """All of the returned tests form one family for Holm's correction."""
    pairs = choose_pairs(summary, baseline)
    cases = [(metric, *pair) for metric in metrics for pair in pairs]
    samples = [paired(first, second, metric) for metric, first, second in cases]
    p = np.array([p_value(sample) for sample in samples])
    differences = [
        Difference(
            metric,
            first.label(summary.keys),
            second.label(summary.keys),
            bootstrap_interval(sample),
            float(plain),
            float(adjusted),
            _censored(first, second) if metric == "TBP" else 0,
        )
        for (metric, first, second), sample, plain, adjusted in zip(
            cases, samples, p, holm(p), strict=True
        )
    ]
    return differences, [Problem("", "note", note) for note in _notes(pairs, differences)]


def _censored(first: Group[Metrics], second: Group[Metrics]) -> int:
    shared = {run.seed for run in first.runs} & {run.seed for run in second.runs}
    runs = (run for run in (*first.runs, *second.runs) if run.seed in shared)
    return sum(run.value.counts["never_recovered"] for run in runs)


def _notes(
    pairs: Sequence[tuple[Group[Metrics], Group[Metrics]]], differences: Sequence[Difference]
) -> list[str]:
    notes = []
    seeds = [[{run.seed for run in group.runs} for group in pair] for pair in pairs]
    if few := sum(len(a & b) < 2 for a, b in seeds):
        notes.append(f"{few} pairs of configurations share under two seeds and cannot be tested")
    if uneven := sum(a != b and len(a & b) >= 2 for a, b in seeds):
        notes.append(f"{uneven} pairs differ in their seeds; only the shared ones are compared")
    for key in _MEASURING:
        if any(a.setting(key) != b.setting(key) for a, b in pairs):
            what = "the lengths of their tasks" if key == "bounds" else key
            notes.append(f"some pairs differ in {what}, which by itself moves the gap metrics")
    if any(difference.censored for difference in differences):
        notes.append(
            "TBP is censored where a window never recovers: its differences are those of the "
            "time below the baseline within a window, not of the full time to recover"
        )
    return notes
