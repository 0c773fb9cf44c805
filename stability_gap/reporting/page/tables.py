"""The tables of one experiment. Each starts with the configuration's name, which stays in view."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stability_gap.analysis.collect import Item
from stability_gap.analysis.conditions import OUTDATED
from stability_gap.analysis.default_metrics import described, leading, tabulated
from stability_gap.analysis.ranking import is_bound
from stability_gap.analysis.summary import Summary
from stability_gap.config.identity import show
from stability_gap.errors import printable
from stability_gap.metrics.definitions import LEVELS, heading
from stability_gap.reporting.comparison_tables import conclusion, intervals_table, with_interval
from stability_gap.reporting.formats import summary_table, task_lines
from stability_gap.reporting.meanings import unit
from stability_gap.reporting.page.cells import table_data
from stability_gap.reporting.page.details import Details
from stability_gap.reporting.page.differences import Tests
from stability_gap.reporting.page.experiments import Experiment
from stability_gap.reporting.page.findings import KINDS, count_kinds
from stability_gap.reporting.page.headings import VERDICTS, headings_of
from stability_gap.reporting.table_columns import decimals_of, result_column
from stability_gap.reporting.tables import Cell, Number, Table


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
    headings = headings_of(experiment.score)
    caption = about(experiment)
    ranked = replace(experiment.summary, groups=experiment.groups)
    each_own = [[index] for index in range(len(experiment.configurations))]
    tables = {"key": table_data(_key(experiment, ranked), headings, caption, each_own)}
    if tests.differences:
        table, pairs = _differences(experiment, tests)
        tables["differences"] = table_data(table, headings, caption, pairs)
    if experiment.is_overlay:
        return tables

    settings, means = _settings_and_means(ranked, metrics or tabulated(ranked.groups))
    intervals = _columns(intervals_table(ranked, metrics or described(ranked.groups)), 1)
    tables["summary"] = table_data(_named(experiment, means), headings, caption)
    tables["intervals"] = table_data(_named(experiment, intervals), headings, caption)
    tables["verdicts"] = table_data(_named(experiment, _verdicts(experiment)), VERDICTS, caption)
    tables["settings"] = table_data(_named(experiment, settings), {}, caption)
    tables["runs"] = table_data(_runs(experiment), headings, caption)
    return tables


def _columns(table: Table, start: int, stop: int | None = None) -> Table:
    return Table(table.header[start:stop], [row[start:stop] for row in table.rows])


def _named(experiment: Experiment, table: Table) -> Table:
    """Put the names before a table that has a row per configuration."""
    pairs = zip(experiment.configurations, table.rows, strict=True)
    return Table(["configuration", *table.header], [[c.name, *row] for c, row in pairs])


def _key(experiment: Experiment, ranked: Summary) -> Table:
    metrics = [] if experiment.is_overlay else leading(ranked.groups)
    columns = [result_column(ranked, metric) for metric in metrics]
    rows = [[column[i] for column in columns] for i in range(len(ranked.groups))]
    table = Table([heading(metric, experiment.score) for metric in metrics], rows)
    flags = [", ".join(group.flags or ["low"] * (group in ranked.low)) for group in ranked.groups]
    return _named(experiment, table).with_remarks("flags", flags)


def _settings_and_means(summary: Summary, metrics: Sequence[str]) -> tuple[Table, Table]:
    """Cut the aggregator's table in two, since it is wider than a screen."""
    table = summary_table(summary, metrics, floors=True)
    cut = table.header.index("n")
    return _columns(table, 0, cut), _columns(table, cut)


def _verdicts(experiment: Experiment) -> Table:
    counts = [count_kinds(configuration) for configuration in experiment.configurations]
    rows = [
        [Number(number, decimals=0) for number in (kinds.total(), *(kinds[k] for k in KINDS))]
        for kinds in counts
    ]
    return Table(["cases", *KINDS.values()], rows)


def _differences(experiment: Experiment, tests: Tests) -> tuple[Table, list[list[int]]]:
    """Return the table, and the two configurations of each row."""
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
                heading(metric, experiment.score),
                Number(difference.interval.n, decimals=0),
                with_interval(difference.interval, metric, digits[metric]),
                experiment.score.difference_unit
                if metric in LEVELS
                else unit(metric, experiment.score),
                Number(difference.p, decimals=4, least=1e-4),
                Number(difference.p_holm, decimals=4, least=1e-4),
                size,
                conclusion(difference),
            ]
        )
    header = ["first", "second", "metric", "n", "first - second", "unit", "p", "p (Holm)", "tests"]
    cautions = [difference.caution for difference in tests.differences]
    return Table([*header, "differs"], rows).with_remarks("caution", cautions), pairs


def _runs(experiment: Experiment) -> Table:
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
    """One program of the user's may make many runs, so a comment says which of them this is."""
    if "source" not in run.settings:
        return run.value.command
    return f"{run.value.command} # {settings} seed={show(run.seed)}".lstrip()


def _state(run: Item[Details]) -> str:
    flags = run.flags | {OUTDATED: run.conditions[OUTDATED]}
    return ", ".join(flag for flag, is_set in flags.items() if is_set)
