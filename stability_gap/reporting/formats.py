"""A summary of runs in each output format of the aggregator."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from stability_gap.analysis.scores import with_direction
from stability_gap.analysis.summary import Summary
from stability_gap.analysis.task_names import OF_ALL_TASKS, TASK_COLUMNS, tasks_of
from stability_gap.metrics.definitions import METRICS, heading
from stability_gap.metrics.scores import Score
from stability_gap.reporting import tables
from stability_gap.reporting.table_columns import column, result_columns
from stability_gap.reporting.tables import Table
from stability_gap.runs.store import without_nan

FOR_READING = {"text": tables.to_text, "markdown": tables.to_markdown, "latex": tables.to_latex}
FORMATS = (*FOR_READING, "csv", "json")


def captioned(table: Table, summary: Summary, score: Score) -> Table:
    """Say what a table on one score of `summary` shows, unless all are accuracies without names."""
    part, lines = summary.parts[score], []
    if not summary.only_accuracy:
        unit = f", in {score.difference_unit}," if score.unit else ""
        lines.append(f"Score: {with_direction(score)}. A gap{unit} is positive when it got worse.")
    if part.has_names:
        lines += task_lines(part)
    if lines and not summary.tasks:
        shown = {*table.header, *(row[0] for row in table.rows)}
        means = [name for metric in OF_ALL_TASKS if (name := heading(metric, score)) in shown]
        lines += [f"Means of all tasks, old and new: {', '.join(means)}."] if means else []
    return replace(table, caption=lines)


def task_lines(summary: Summary) -> list[str]:
    """Say which tasks are old, and which is new."""
    rows = [tasks_of(group) for group in summary.groups]
    lines = []
    for key, title in zip(TASK_COLUMNS, ("Old tasks", "New task"), strict=True):
        if names := " or ".join(dict.fromkeys(row[key] for row in rows if row[key])):
            lines.append(f"{title}: {names}.")
    return lines


def summary_table(
    summary: Summary, metrics: Sequence[str] | None = None, floors: bool = False
) -> Table:
    """Return a row per configuration of one score, by default with the main metrics it defines.

    `floors` adds the noise floors, if any run has sampling noise.
    """
    keys = [*summary.columns.values(), *result_columns(summary, metrics, floors)]
    header, body = zip(*(column(summary, key) for key in keys), strict=True)
    return Table(header, list(zip(*body, strict=True)))


def render(
    summary: Summary, form: str, variant: str, metrics: Sequence[str] | None, floors: bool
) -> str:
    if form in FOR_READING:
        shown = (
            captioned(summary_table(part, metrics, floors), summary, score)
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
