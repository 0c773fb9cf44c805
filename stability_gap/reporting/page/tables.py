"""The tables of one experiment. Each starts with the configuration's name, which stays in view."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stability_gap.analysis.collect import Item
from stability_gap.analysis.comparisons import DESCRIBED
from stability_gap.analysis.conditions import OUTDATED
from stability_gap.analysis.summary import Summary
from stability_gap.config.identity import show
from stability_gap.metrics.definitions import MAIN_METRICS, heading
from stability_gap.reporting.comparison_tables import conclusion, intervals_table, with_interval
from stability_gap.reporting.formats import summary_table
from stability_gap.reporting.page.cells import table_data
from stability_gap.reporting.page.details import Details
from stability_gap.reporting.page.differences import Tests, number_of_tests
from stability_gap.reporting.page.experiments import Experiment
from stability_gap.reporting.page.findings import KINDS, count_kinds
from stability_gap.reporting.page.headings import headings_of
from stability_gap.reporting.table_columns import decimals_of, metric_column
from stability_gap.reporting.tables import Cell, Number, Table

_LEADING = ("depth", "ACC")  # A depth says little without the level that was reached.


def tables_of(
    experiment: Experiment, metrics: Sequence[str] | None, tests: Tests
) -> dict[str, dict[str, Any]]:
    """Return the data of each table that has rows, by its id in page.html."""
    headings = headings_of(experiment.score)
    each_own = [[index] for index in range(len(experiment.configurations))]
    tables = {"key": table_data(_key(experiment), headings, each_own)}
    if any(tests.families):
        table, pairs = _differences(experiment, tests)
        tables["differences"] = table_data(table, headings, pairs)
    if experiment.is_overlay:
        return tables

    ranked = replace(experiment.summary, groups=experiment.groups)
    settings, means = _settings_and_means(ranked, metrics or _shown(experiment, MAIN_METRICS))
    intervals = intervals_table(ranked, metrics or _shown(experiment, DESCRIBED))
    tables["summary"] = table_data(_named(experiment, means), headings)
    tables["intervals"] = table_data(_named(experiment, _columns(intervals, 1)), headings)
    tables["verdicts"] = table_data(_named(experiment, _verdicts(experiment)), {})
    tables["settings"] = table_data(_named(experiment, settings), {})
    tables["runs"] = table_data(_runs(experiment), headings)
    return tables


def _shown(experiment: Experiment, metrics: Sequence[str]) -> list[str]:
    return experiment.defined(list(dict.fromkeys([*_LEADING, *metrics])))


def _columns(table: Table, start: int, stop: int | None = None) -> Table:
    return Table(table.header[start:stop], [row[start:stop] for row in table.rows])


def _named(experiment: Experiment, table: Table) -> Table:
    """Put the names before a table that has a row per configuration."""
    pairs = zip(experiment.configurations, table.rows, strict=True)
    return Table(["configuration", *table.header], [[c.name, *row] for c, row in pairs])


def _key(experiment: Experiment) -> Table:
    metrics = [] if experiment.is_overlay else experiment.defined(_LEADING)
    columns = [metric_column(experiment.groups, metric) for metric in metrics]
    rows = [[column[i] for column in columns] for i in range(len(experiment.groups))]
    table = Table([heading(metric, experiment.score) for metric in metrics], rows)
    flags = [", ".join(group.flags) for group in experiment.groups]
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
    metrics = {difference.metric for family in tests.families for difference in family}
    digits = {metric: decimals_of(experiment.groups, metric) for metric in metrics}
    rows: list[list[Cell]] = []
    pairs, cautions = [], []
    for family in tests.families:
        size = Number(number_of_tests(family), decimals=0)
        for difference in family:
            pair = [index_of[difference.first], index_of[difference.second]]
            rows.append(
                [
                    *(experiment.configurations[index].name for index in pair),
                    heading(difference.metric, experiment.score),
                    Number(difference.interval.n, decimals=0),
                    with_interval(
                        difference.interval, difference.metric, digits[difference.metric]
                    ),
                    Number(difference.p, decimals=4, least=1e-4),
                    Number(difference.p_holm, decimals=4, least=1e-4),
                    size,
                    conclusion(difference),
                ]
            )
            pairs.append(pair)
            cautions.append(difference.caution)
    header = ["first", "second", "metric", "n", "first - second", "p", "p (Holm)", "tests"]
    return Table([*header, "differs"], rows).with_remarks("caution", cautions), pairs


def _runs(experiment: Experiment) -> Table:
    metrics = _shown(experiment, MAIN_METRICS)
    digits = {metric: decimals_of(experiment.groups, metric) for metric in metrics}
    rows: list[list[Cell]] = [
        [
            configuration.name,
            show(run.seed),
            *(Number(run.value.metrics.overall[m], decimals=digits[m]) for m in metrics),
            _state(run),
            str(run.folder),
            run.value.command,
        ]
        for configuration in experiment.configurations
        for run in configuration.runs
    ]
    header = [heading(metric, experiment.score) for metric in metrics]
    return Table(["configuration", "seed", *header, "state", "folder", "command"], rows)


def _state(run: Item[Details]) -> str:
    flags = run.flags | {OUTDATED: run.conditions[OUTDATED]}
    return ", ".join(flag for flag, is_set in flags.items() if is_set)
