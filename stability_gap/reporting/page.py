"""Fill page.html. Jinja escapes all text, and the charts' data go in as JSON."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from stability_gap import __version__
from stability_gap.analysis import comparisons
from stability_gap.analysis.collect import Item, Problem, collect, note
from stability_gap.analysis.conditions import OUTDATED
from stability_gap.analysis.filters import Tasks, Where
from stability_gap.analysis.pooling import by_score, pool
from stability_gap.analysis.summary import Summary, summarise_items
from stability_gap.config.identity import show
from stability_gap.config.overrides import command_for
from stability_gap.errors import InputError, printable
from stability_gap.metrics.definitions import MAIN_METRICS, Metrics, heading
from stability_gap.reporting import charts
from stability_gap.reporting.comparison_tables import (
    differences_table,
    intervals_table,
)
from stability_gap.reporting.formats import caption, summary_table
from stability_gap.reporting.table_columns import decimals_of
from stability_gap.reporting.tables import Cell, Number, Table
from stability_gap.runs.measuring import measure_run
from stability_gap.runs.store import Run, without_nan


@dataclass(frozen=True)
class _Shown:
    metrics: Metrics
    command: str
    lines: dict[str, Any]


def _cell(cell: Cell) -> dict[str, Any]:
    if isinstance(cell, str):
        return {"text": printable(cell)}
    key = "" if math.isnan(cell.mean) else repr(float(cell.mean))
    return {"text": cell.text(), "key": key, "bold": cell.bold}


def _view(table: Table) -> dict[str, Any]:
    return {"header": table.header, "rows": [list(map(_cell, row)) for row in table.rows]}


def _state(run: Item[_Shown]) -> str:
    flags = {"diverged": run.diverged, "collapsed": run.collapsed, "copy": run.copy}
    flags[OUTDATED] = run.conditions[OUTDATED]
    return ", ".join(flag for flag, is_set in flags.items() if is_set)


def _runs_table(
    summary: Summary, labels: Sequence[str], runs: Sequence[Sequence[Item[_Shown]]]
) -> Table:
    (score,) = summary.scores
    digits = {metric: decimals_of(summary.groups, metric) for metric in MAIN_METRICS}
    rows: list[list[Cell]] = [
        [
            label,
            show(run.seed),
            *(Number(run.value.metrics.overall[m], decimals=digits[m]) for m in MAIN_METRICS),
            _state(run),
            str(run.folder),
            run.value.command,
        ]
        for label, own in zip(labels, runs, strict=True)
        for run in own
    ]
    headings = [heading(metric, score) for metric in MAIN_METRICS]
    return Table(["configuration", "seed", *headings, "state", "folder", "command"], rows)


def _chart_run(run: Item[_Shown]) -> dict[str, Any]:
    overall = run.value.metrics.overall
    facts = {"seed": show(run.seed), "diverged": run.diverged}
    return facts | {name: overall[name] for name in ("ACC", "GD", "depth")} | run.value.lines


def _compare(
    summary: Summary, metrics: Sequence[str], baseline: Where
) -> tuple[list[comparisons.Difference], list[Problem]]:
    try:
        return comparisons.compare(summary, metrics, baseline)
    except InputError as error:
        if baseline:
            raise
        return [], [note(f"no comparisons were made. {error}")]


def build_page(
    folders: Sequence[Path],
    title: str,
    variant: str,
    where: Where,
    metrics: Sequence[str] | None,
    baseline: Where,
    tasks: Tasks = None,
) -> tuple[str, list[Problem]]:
    lines = charts.Lines()

    def measure(run: Run) -> _Shown:
        return _Shown(measure_run(run, variant, tasks), command_for(run.record), lines.of_run(run))

    items, problems = collect(folders, measure, where, tasks)
    measured = [item.with_value(item.value.metrics) for item in items]
    summary = summarise_items(measured, problems, tasks=tasks)
    pools = by_score(pool(items, include_diverged=True))
    differences, notes = _compare(summary, metrics or comparisons.COMPARED, baseline)
    problems = summary.problems + notes
    parts, drawings = [], []
    for score, part in summary.parts.items():
        runs = [group.runs for group in pools[score]]
        labels = [printable(group.label(part.keys)) for group in part.groups]
        tables = {
            "summary": summary_table(part, metrics, floors=True),
            "intervals": intervals_table(part, metrics or comparisons.DESCRIBED),
            "differences": differences_table(part, differences),
            "runs": _runs_table(part, labels, runs),
        }
        views = {name: _view(table) for name, table in tables.items()}
        parts.append({"caption": caption(summary, score), "labels": labels, "tables": views})
        drawn = [[_chart_run(run) for run in own] for own in runs]
        drawings.append(charts.of_score(part, labels, drawn))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    page = environment.from_string(_asset("page.html")).render(
        title=title,
        variant=variant,
        version=__version__,
        runs=len(items),
        configurations=len(summary.groups),
        only_accuracy=summary.only_accuracy,
        warnings=[printable(str(problem)) for problem in problems],
        parts=parts,
        compared=bool(differences),
        data=without_nan({"steps": list(lines.steps), "scores": drawings}),
        style=_asset("page.css"),
        scripts=[get_plotlyjs(), _asset("page.js")],
    )
    return page, problems


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
