"""Configurations with their intervals, and the paired differences between them."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from stability_gap.analysis.collect import Item, Problem
from stability_gap.analysis.conditions import SCORE_NAME, score_columns, with_direction
from stability_gap.analysis.default_metrics import tested
from stability_gap.analysis.filters import Where, matches
from stability_gap.analysis.pooling import Group, count, magnitude, paired
from stability_gap.analysis.ranking import differing_aspects, is_bound
from stability_gap.analysis.statistics import (
    Interval,
    bootstrap_interval,
    holm,
    median_recovery,
    p_value,
    symmetric_interval,
)
from stability_gap.analysis.summary import Summary
from stability_gap.analysis.task_names import names_in, task_columns
from stability_gap.errors import InputError
from stability_gap.metrics.definitions import Metrics
from stability_gap.metrics.scores import ACCURACY, Score
from stability_gap.metrics.windows import TIE

LEVEL = 0.05
MOST_PAIRS = 2000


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
    caution: str  # Why the difference may not be that of the settings, or nothing.
    score: Score
    tasks: dict[str, str]  # The names of the old tasks and of the new one.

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
            "caution": self.caution,
        }


def interval(group: Group[Metrics], metric: str) -> Interval:
    """Return a metric's mean with its interval.

    The ends are NaN if some runs are copies. The upper end is infinite if the mean is only a lower
    bound.
    """
    found = bootstrap_interval([run.value.overall[metric] for run in group.runs])
    if group.copies:
        found = _without_ends(found)
    return found._replace(high=math.inf) if is_bound(group.runs, metric) else found


def _without_ends(value: Interval) -> Interval:
    return value._replace(low=math.nan, high=math.nan)


def recovery(group: Group[Metrics]) -> float:
    """Return the median recovery time of all windows of a configuration."""
    gaps = [g for run in group.runs for g in run.value.windows.values() if g.recovered is not None]
    return median_recovery([gap.TBP for gap in gaps], [bool(gap.recovered) for gap in gaps])


def configuration_records(summary: Summary, metrics: Sequence[str]) -> list[dict[str, Any]]:
    """Return a flat row per configuration, with the interval of each metric."""
    rows = []
    for group in summary.groups:
        row: dict[str, Any] = {"configuration": group.label(summary.keys), "n": len(group.runs)}
        for metric in metrics:
            mean, low, high, _ = interval(group, metric)
            row |= {metric: mean, f"{metric}_low": low, f"{metric}_high": high}
        median = recovery(group)
        row["median_recovery"] = median if math.isfinite(median) else None
        row |= {what: count(group, what) for what in ("windows", "never_recovered")}
        row["flags"] = group.flags
        rows.append(row | summary.about(group))
    return rows


def difference_records(summary: Summary, differences: Sequence[Difference]) -> list[dict[str, Any]]:
    """Return a flat row per difference."""
    return [
        d.record() | (d.tasks if summary.has_names else {}) | score_columns(d.score, summary.scores)
        for d in differences
    ]


def is_baseline(group: Group[Metrics], baseline: Where) -> bool:
    return bool(baseline) and matches(group.conditions | group.settings, baseline)


def choose_pairs(
    summary: Summary, baseline: Where | None
) -> list[tuple[Group[Metrics], Group[Metrics]]]:
    groups = summary.groups
    if baseline:
        chosen = [group for group in groups if is_baseline(group, baseline)]
        chosen = [group for group in chosen if not group.outdated] or chosen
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
    summary: Summary, metrics: Sequence[str] | None = None, baseline: Where | None = None
) -> tuple[list[Difference], list[Problem]]:
    """Test the paired differences within each score, as one family for Holm's correction."""
    if len(summary.scores) > 1:
        _refuse_across_scores(summary, baseline)
    differences = []
    notes = []
    for score, part in summary.parts.items():
        found, texts = _compare_one_score(part, metrics or tested(part.groups), baseline)
        differences += found
        notes += summary.notes_on(score, texts)
    return differences, notes


def _refuse_across_scores(summary: Summary, baseline: Where | None) -> None:
    """Raise `InputError` if the request could be met only by comparing different scores."""
    for score, part in summary.parts.items():
        if baseline and not any(is_baseline(group, baseline) for group in part.groups):
            raise InputError(
                "Different scores cannot be compared, and the baseline names no configuration with "
                f"the score {score.label}. Keep one score with --where {SCORE_NAME}=NAME."
            )
    if len(summary.groups) == len(summary.scores):
        raise InputError(
            "Different scores cannot be compared, and no two of these configurations share one: "
            f"{'; '.join(map(with_direction, summary.scores))}."
        )


def _compare_one_score(
    summary: Summary, metrics: Sequence[str], baseline: Where | None
) -> tuple[list[Difference], list[str]]:
    pairs = choose_pairs(summary, baseline)
    tests = [
        (metric, first, second, *paired_test(first, second, metric))
        for metric in metrics
        for first, second in pairs
    ]
    corrected = holm([p for *_, p in tests]).tolist()
    cautions = {pair: _caution(*pair) for pair in pairs}
    tasks = {pair: _tasks(*pair) for pair in pairs}
    differences = [
        Difference(
            metric=metric,
            first=first.label(summary.keys),
            second=second.label(summary.keys),
            interval=found,
            p=p,
            p_holm=p_holm,
            censored=_censored(first, second) if metric == "TBP" else 0,
            caution=cautions[first, second],
            score=first.score,
            tasks=tasks[first, second],
        )
        for (metric, first, second, found, p), p_holm in zip(tests, corrected, strict=True)
    ]
    return differences, _notes(pairs, differences)


def paired_test(
    first: Group[Metrics], second: Group[Metrics], metric: str
) -> tuple[Interval, float]:
    """Return the paired difference and its p-value. With copies, its ends and p are NaN."""
    sample = paired(first, second, metric)
    tie = TIE
    if first.score != ACCURACY and metric not in ("TBP", "rel-depth"):  # It has the score's unit.
        tie *= magnitude([first, second]) / 100
    found = symmetric_interval(sample, tie)
    p = float(p_value(sample, tie))
    if first.copies or second.copies:
        found = _without_ends(found)
        p = math.nan
    if is_bound(_paired_runs(first, second), metric):
        found = found._replace(high=math.inf)
    if is_bound(_paired_runs(second, first), metric):
        found = found._replace(low=-math.inf)
    return found, p


def _paired_runs(group: Group[Metrics], other: Group[Metrics]) -> list[Item[Metrics]]:
    seeds = {run.seed for run in other.runs}
    return [run for run in group.runs if run.seed in seeds]


def _tasks(first: Group[Metrics], second: Group[Metrics]) -> dict[str, str]:
    measured = {*first.conditions["tasks_measured"], *second.conditions["tasks_measured"]}
    return task_columns(names_in([first, second]), sorted(measured))


def _caution(first: Group[Metrics], second: Group[Metrics]) -> str:
    parts = {
        "unlike in": differing_aspects(first, second),
        "first:": first.faults,
        "second:": second.faults,
    }
    return "; ".join(f"{title} {', '.join(words)}" for title, words in parts.items() if words)


def _censored(first: Group[Metrics], second: Group[Metrics]) -> int:
    runs = (*_paired_runs(first, second), *_paired_runs(second, first))
    return sum(run.value.counts["never_recovered"] for run in runs)


def _notes(
    pairs: Sequence[tuple[Group[Metrics], Group[Metrics]]], differences: Sequence[Difference]
) -> list[str]:
    notes = []
    seeds = [[{run.seed for run in group.runs} for group in pair] for pair in pairs]
    if few := sum(len(a & b) < 2 for a, b in seeds):
        notes.append(f"{few} of the pairs cannot be tested, for lack of two shared seeds")
    if uneven := sum(a != b and len(a & b) >= 2 for a, b in seeds):
        notes.append(f"{uneven} of the pairs differ in seeds; only the shared ones are compared")
    for aspect, number in Counter(a for pair in pairs for a in differing_aspects(*pair)).items():
        notes.append(f"{number} pairs differ in {aspect}, which by itself moves the metrics")
    if any(difference.censored for difference in differences):
        notes.append(
            "TBP is censored where a window never recovers, which leaves an end of its interval "
            "open. Its test is one of the time below the baseline within a window"
        )
    return notes
