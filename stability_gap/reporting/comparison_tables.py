"""Intervals and paired differences, in each output format of the compare command."""

import math
from collections.abc import Sequence
from dataclasses import asdict

from stability_gap.analysis.collect import Problem
from stability_gap.analysis.comparisons import (
    LEVEL,
    Difference,
    configuration_records,
    difference_records,
    interval,
    recovery,
)
from stability_gap.analysis.default_metrics import described
from stability_gap.analysis.statistics import Interval
from stability_gap.analysis.summary import Summary
from stability_gap.metrics.definitions import DECIMALS, heading
from stability_gap.reporting.summary_table import captioned, decimals_of, never_recovered
from stability_gap.reporting.tables import TABLE_FORMATS, Cell, Number, Table, to_csv, to_json


def with_interval(value: Interval, metric: str, decimals: int | None = None) -> Number:
    """Return a mean with its interval, by default with the decimals of an accuracy."""
    digits = DECIMALS[metric] if decimals is None else decimals
    return Number(value.mean, decimals=digits, ends=(value.low, value.high))


def intervals_table(summary: Summary, metrics: Sequence[str]) -> Table:
    """Return a row per configuration of a `summary` with one score."""
    (score,) = summary.scores
    digits = {metric: decimals_of(summary.groups, metric) for metric in metrics}
    rows: list[list[Cell]] = []
    for group in summary.groups:
        median = recovery(group)
        rows.append(
            [
                group.label(summary.keys),
                Number(len(group.runs), decimals=0),
                *(with_interval(interval(group, m), m, digits[m]) for m in metrics),
                "not reached" if math.isinf(median) else Number(median, decimals=0),
                never_recovered(group),
            ]
        )
    headings = [heading(metric, score) for metric in metrics]
    table = Table(["configuration", "n", *headings, "median recovery", "never recovered"], rows)
    return table.with_remarks("flags", [", ".join(group.flags) for group in summary.groups])


def conclusion(difference: Difference) -> str:
    """Say whether the two sides differ, in words that do not contradict the interval."""
    if math.isnan(difference.p):
        return "not tested"
    if difference.p_holm < LEVEL:
        return "yes"
    if difference.p < LEVEL:
        return "only before correction"
    _, low, high, _ = difference.interval
    if difference.p < 1 and (math.isnan(low) or math.isnan(high)):  # All seeds differ alike.
        return "too few seeds to tell"
    return "not shown"


def differences_table(summary: Summary, differences: Sequence[Difference]) -> Table:
    """Return a row for each of the `differences` that has the one score of `summary`."""
    (score,) = summary.scores
    differences = [d for d in differences if d.score == score]
    digits = {m: decimals_of(summary.groups, m) for m in {d.metric for d in differences}}
    rows: list[list[Cell]] = [
        [
            heading(d.metric, score),
            d.first,
            d.second,
            Number(d.interval.n, decimals=0),
            with_interval(d.interval, d.metric, digits[d.metric]),
            Number(d.p_holm, decimals=4, least=1e-4),
            conclusion(d),
        ]
        for d in differences
    ]
    table = Table(["metric", "first", "second", "n", "first - second", "p (Holm)", "differs"], rows)
    return table.with_remarks("caution", [d.caution for d in differences])


def render_comparison(
    summary: Summary,
    differences: Sequence[Difference],
    notes: Sequence[Problem],
    form: str,
    variant: str,
    metrics: Sequence[str] | None,
) -> str:
    """Return the intervals of `metrics` and the `differences`, in one of `FORMATS`."""
    if form in TABLE_FORMATS:
        shown = []
        for score, part in summary.parts.items():
            intervals = intervals_table(part, metrics or described(part.groups))
            for table in (intervals, differences_table(part, differences)):
                if table.rows:
                    shown.append(captioned(table, summary, score))
        return "\n".join(map(TABLE_FORMATS[form], shown))
    records = difference_records(summary, differences)
    if form == "csv":
        return to_csv(records) if records else ""
    content = {
        "variant": variant,
        "configurations": configuration_records(summary, metrics or described(summary.groups)),
        "differences": records,
        "problems": [asdict(problem) for problem in (*summary.problems, *notes)],
        "tasks": summary.tasks,
    }
    return to_json(content)
