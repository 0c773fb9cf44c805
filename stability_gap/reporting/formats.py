"""A summary of runs in each output format of the aggregator."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from stability_gap.analysis.scores import with_direction
from stability_gap.analysis.summary import Summary
from stability_gap.metrics.definitions import METRICS
from stability_gap.metrics.scores import Score
from stability_gap.reporting import tables
from stability_gap.reporting.table_columns import column, result_columns
from stability_gap.reporting.tables import Table
from stability_gap.runs.store import without_nan

FOR_READING = {"text": tables.to_text, "markdown": tables.to_markdown, "latex": tables.to_latex}
FORMATS = (*FOR_READING, "csv", "json")


def caption(summary: Summary, score: Score) -> str:
    """Say which score a table shows, unless the whole `summary` is of accuracies."""
    if summary.only_accuracy:
        return ""
    unit = f", in {score.difference_unit}," if score.unit else ""
    return f"Score: {with_direction(score)}. A gap{unit} is positive when it got worse."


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
