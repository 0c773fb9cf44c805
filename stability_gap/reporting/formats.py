"""A summary of runs in each output format of the aggregator."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from stability_gap.analysis.pooling import Group, count, estimate, magnitude, noise_floor
from stability_gap.analysis.ranking import best_groups
from stability_gap.analysis.scores import with_direction
from stability_gap.analysis.summary import Summary
from stability_gap.config.identity import show
from stability_gap.metrics.definitions import MAIN_METRICS, METRICS, Metrics, decimals, heading
from stability_gap.metrics.noise import FLOORED
from stability_gap.metrics.scores import Score
from stability_gap.reporting import tables
from stability_gap.reporting.tables import Cell, Number, Table
from stability_gap.runs.store import without_nan

FOR_READING = {"text": tables.to_text, "markdown": tables.to_markdown, "latex": tables.to_latex}
FORMATS = (*FOR_READING, "csv", "json")


def caption(summary: Summary, score: Score) -> str:
    """Say which score a table shows, unless the whole `summary` is of accuracies."""
    if summary.only_accuracy:
        return ""
    unit = f", in {score.difference_unit}," if score.unit else ""
    return f"Score: {with_direction(score)}. A gap{unit} is positive when it got worse."


def decimals_of(groups: Sequence[Group[Metrics]], metric: str) -> int:
    """Return the decimals of a metric in a table of `groups`, which share their score."""
    return decimals(metric, groups[0].score, magnitude(groups))


def metric_column(groups: Sequence[Group[Metrics]], metric: str) -> list[Number]:
    """Return mean ± SE per group, with the best among like groups in bold."""
    best, digits = set(best_groups(groups, metric)), decimals_of(groups, metric)
    estimates = {group: estimate(group, metric) for group in groups}
    return [Number(e.mean, e.se, digits, g in best) for g, e in estimates.items()]


def _text(value: Any) -> str:
    return "" if value is None else show(value)


def never_recovered(group: Group[Metrics]) -> str:
    windows = count(group, "windows")
    return f"{count(group, 'never_recovered')} of {windows}" if windows else tables.UNDEFINED


def summary_table(
    summary: Summary, metrics: Sequence[str] | None = None, floors: bool = False
) -> Table:
    """Return a row per configuration of one score, by default with the main metrics it defines.

    `floors` adds the noise floors, if any run has sampling noise.
    """
    groups, (score,) = summary.groups, summary.scores
    columns: list[tuple[str, Sequence[Cell]]] = [
        (column, [_text(group.setting(key)) for group in groups])
        for key, column in summary.columns.items()
    ]
    columns += [(key, [_text(g.conditions[key]) for g in groups]) for key in summary.conditions]
    columns.append(("n", [Number(len(group.runs), decimals=0) for group in groups]))
    defined = (name for name in MAIN_METRICS if any(estimate(g, name).n for g in groups))
    noisy = floors and any(noise_floor(group, "GD") > 0 for group in groups)
    for name in metrics or defined:
        columns.append((heading(name, score), metric_column(groups, name)))
        if noisy and name in FLOORED:
            digits = decimals_of(groups, name)
            cells = [Number(noise_floor(group, name), decimals=digits) for group in groups]
            columns.append((f"{heading(name, score)} floor", cells))
    if any(count(group, "windows") for group in groups):
        columns.append(("never recovered", [never_recovered(group) for group in groups]))
    if any(group.diverged for group in groups):
        columns.append(("diverged", [Number(group.diverged, decimals=0) for group in groups]))
    header, body = zip(*columns, strict=True)
    table = Table(header, list(zip(*body, strict=True)))
    return table.with_remarks("flags", [", ".join(group.flags) for group in groups])


def render(
    summary: Summary, form: str, variant: str, metrics: Sequence[str] | None, floors: bool
) -> str:
    if form in FOR_READING:
        shown = (
            replace(summary_table(part, metrics, floors), caption=caption(summary, score))
            for score, part in summary.parts.items()
        )
        return "\n".join(map(FOR_READING[form], shown))
    records = summary.records(metrics or METRICS)
    if form == "csv":
        return tables.to_csv(records)
    problems = [asdict(problem) for problem in summary.problems]
    content = {"variant": variant, "configurations": records, "problems": problems}
    return to_json(content | {"tasks": summary.tasks})


def to_json(content: dict[str, Any]) -> str:
    return json.dumps(without_nan(content), indent=1) + "\n"
