"""The tables of one experiment, and the paired tests that they show.

Each table starts with the configuration's name, which stays in view as the user scrolls.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from stability_gap.analysis import comparisons
from stability_gap.analysis.collect import Item, Problem, note
from stability_gap.analysis.comparisons import Difference, is_baseline
from stability_gap.analysis.conditions import OUTDATED
from stability_gap.analysis.default_metrics import described, leading, tabulated
from stability_gap.analysis.filters import Where
from stability_gap.analysis.ranking import is_bound
from stability_gap.analysis.summary import Summary
from stability_gap.config.identity import show
from stability_gap.errors import InputError, printable
from stability_gap.metrics.definitions import LEVELS, METRICS, heading
from stability_gap.reporting.comparison_tables import conclusion, intervals_table, with_interval
from stability_gap.reporting.meanings import unit
from stability_gap.reporting.page.experiments import Experiment
from stability_gap.reporting.page.findings import KINDS, count_kinds
from stability_gap.reporting.page.run_data import Details
from stability_gap.reporting.page.table_data import VERDICTS, headings_of, table_data
from stability_gap.reporting.summary_table import (
    build_table,
    decimals_of,
    result_column,
    result_columns,
    task_lines,
)
from stability_gap.reporting.tables import Cell, Number, Table


@dataclass(frozen=True)
class Tests:
    differences: list[Difference]
    notes: list[Problem]
    why_none: str = ""

    @property
    def count(self) -> int:
        """How many tests Holm's method corrects for."""
        return sum(not math.isnan(difference.p) for difference in self.differences)


def check_baseline(whole: Summary, baseline: Where) -> None:
    """Refuse a baseline that some score lacks, in the words of the compare command."""
    for part in whole.parts.values():
        if baseline and not any(is_baseline(group, baseline) for group in part.groups):
            comparisons.compare(whole, baseline=baseline)


def run_tests(experiment: Experiment, metrics: Sequence[str] | None, baseline: Where) -> Tests:
    """Test every pair of configurations, or each configuration against the baseline."""
    if reason := _why_untested(experiment, baseline):
        return Tests([], [], reason)
    try:
        differences, notes = comparisons.compare(experiment.summary, metrics, baseline)
    except InputError as error:
        if baseline:
            raise
        return Tests([], [note(f"no comparisons were made. {error}")], str(error))
    measured = experiment.defined(METRICS)
    differences = [d for d in differences if d.metric in measured]
    return Tests(differences, notes, "These runs have no values to compare.")


def _why_untested(experiment: Experiment, baseline: Where) -> str:
    baselines = sum(is_baseline(group, baseline) for group in experiment.groups)
    if experiment.is_overlay and baselines != 1:
        return "Unlike experiments are tested only against a --baseline that just one of them has."
    if baseline and not baselines:
        return "The baseline is in another experiment."
    if len(experiment.configurations) == 1:
        return "There is only one configuration."
    return ""


def about(experiment: Experiment) -> list[str]:
    """Say in sentences what an experiment's tables are about, beyond what their headings say."""
    lines = [f"Experiment: {experiment.title}."] if experiment.title else []
    if experiment.summary.has_names:
        lines += task_lines(experiment.summary)
    return [printable(line) for line in lines]


def tables_of(
    experiment: Experiment, metrics: Sequence[str] | None, tests: Tests
) -> dict[str, dict[str, Any]]:
    """Return the data of each table that has rows, by its id in page.html."""
    headings = headings_of(experiment.summary)
    caption = about(experiment)
    ranked = replace(experiment.summary, groups=experiment.groups)
    row_subjects = [[index] for index in range(len(experiment.configurations))]
    tables = {
        "key": table_data(_key_metrics_table(experiment, ranked), headings, caption, row_subjects)
    }
    if tests.differences:
        table, pairs = _differences_table(experiment, tests)
        tables["differences"] = table_data(table, headings, caption, pairs)
    if experiment.is_overlay:
        return tables

    # The table of `aggregate` is wider than a screen, so its two halves are separate tables.
    everything = dict.fromkeys(
        [*ranked.columns.values(), *result_columns(ranked, metrics, floors=True)]
    )
    whole = build_table(ranked, everything)
    settings = _slice_columns(whole, 0, whole.header.index("n"))
    means = _slice_columns(whole, whole.header.index("n"))
    intervals = _slice_columns(intervals_table(ranked, metrics or described(ranked.groups)), 1)
    tables["summary"] = table_data(_with_names(experiment, means), headings, caption)
    tables["intervals"] = table_data(_with_names(experiment, intervals), headings, caption)
    tables["verdicts"] = table_data(
        _with_names(experiment, _verdicts_table(experiment)), VERDICTS, caption
    )
    tables["settings"] = table_data(_with_names(experiment, settings), {}, caption)
    tables["runs"] = table_data(_runs_table(experiment), headings, caption)
    return tables


def _slice_columns(table: Table, start: int, stop: int | None = None) -> Table:
    return Table(table.header[start:stop], [row[start:stop] for row in table.rows])


def _with_names(experiment: Experiment, table: Table) -> Table:
    """Put the names before a table that has a row per configuration."""
    pairs = zip(experiment.configurations, table.rows, strict=True)
    return Table(["configuration", *table.header], [[c.name, *row] for c, row in pairs])


def _key_metrics_table(experiment: Experiment, ranked: Summary) -> Table:
    metrics = [] if experiment.is_overlay else leading(ranked.groups)
    columns = [result_column(ranked, metric) for metric in metrics]
    rows = [[column[i] for column in columns] for i in range(len(ranked.groups))]
    table = Table([heading(metric, experiment.score) for metric in metrics], rows)
    flags = [", ".join(g.flags) or ("low" if g in ranked.low else "") for g in ranked.groups]
    return _with_names(experiment, table).with_remarks("flags", flags)


def _verdicts_table(experiment: Experiment) -> Table:
    counts = [count_kinds(configuration) for configuration in experiment.configurations]
    rows = [
        [Number(number, decimals=0) for number in (kinds.total(), *(kinds[k] for k in KINDS))]
        for kinds in counts
    ]
    return Table(["cases", *KINDS.values()], rows)


def _differences_table(experiment: Experiment, tests: Tests) -> tuple[Table, list[list[int]]]:
    """Return the table, and the two configurations of each row."""
    score = experiment.score
    labels = [group.label(experiment.summary.keys) for group in experiment.groups]
    index_of = {label: index for index, label in enumerate(labels)}
    metrics = {difference.metric for difference in tests.differences}
    digits = {metric: decimals_of(experiment.groups, metric) for metric in metrics}
    size = Number(tests.count, decimals=0)
    rows: list[list[Cell]] = []
    pairs = []
    for difference in tests.differences:
        metric = difference.metric
        pairs.append([index_of[difference.first], index_of[difference.second]])
        rows.append(
            [
                *(experiment.configurations[index].name for index in pairs[-1]),
                heading(metric, score),
                Number(difference.interval.n, decimals=0),
                with_interval(difference.interval, metric, digits[metric]),
                score.difference_unit if metric in LEVELS else unit(metric, score),
                Number(difference.p, decimals=4, least=1e-4),
                Number(difference.p_holm, decimals=4, least=1e-4),
                size,
                conclusion(difference),
            ]
        )
    header = ["first", "second", "metric", "n", "first - second", "unit", "p", "p (Holm)", "tests"]
    cautions = [difference.caution for difference in tests.differences]
    return Table([*header, "differs"], rows).with_remarks("caution", cautions), pairs


def _runs_table(experiment: Experiment) -> Table:
    metrics = tabulated(experiment.groups)
    digits = {metric: decimals_of(experiment.groups, metric) for metric in metrics}
    rows: list[list[Cell]] = [
        [
            configuration.name,
            show(run.seed),
            *(_value(run, metric, digits[metric]) for metric in metrics),
            _state(run),
            str(run.folder),
            _command(run, configuration.group.label(experiment.summary.keys)),
        ]
        for configuration in experiment.configurations
        for run in configuration.runs
    ]
    header = [heading(metric, experiment.score) for metric in metrics]
    return Table(["configuration", "seed", *header, "state", "folder", "command"], rows)


def _value(run: Item[Details], metric: str, decimals: int) -> Number:
    number = Number(run.value.metrics.overall[metric], decimals=decimals)
    return number.as_bound() if is_bound([run.with_value(run.value.metrics)], metric) else number


def _command(run: Item[Details], settings: str) -> str:
    """Return the run's command. A user's program may make many runs, so a comment names the run."""
    if "source" not in run.settings:
        return run.value.command
    return f"{run.value.command} # {settings} seed={show(run.seed)}".lstrip()


def _state(run: Item[Details]) -> str:
    flags = run.flags | {OUTDATED: run.conditions[OUTDATED]}
    return ", ".join(flag for flag, is_set in flags.items() if is_set)
