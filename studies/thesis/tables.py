"""Tables 1 to 7, with the thesis's numbering."""

from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise

from stability_gap.analysis.pooling import Group, estimate
from stability_gap.metrics.definitions import DECIMALS, GAP_METRICS, THESIS_METRICS, Metrics
from stability_gap.reporting.summary_table import metric_column, never_recovered
from stability_gap.reporting.tables import Cell, Number, Table
from studies.thesis.results import (
    ADAPTIVE,
    NAMES,
    TABLE6,
    TABLE7,
    Results,
    Setting,
    momenta,
)

GENERAL = ("ACC", "FORG", "min-ACC")
Groups = Mapping[Setting, Group[Metrics]]


def best_in_grid(results: Results, like: Setting) -> Setting:
    """Pick the best by final ACC. Each momentum of SGD and NAG gets its own learning rate."""
    rivals = [
        setting
        for setting in TABLE7
        if setting.optimizer == like.optimizer
        and (like.optimizer not in ("sgd", "nag") or setting.extra == like.extra)
    ]
    return max(rivals, key=lambda setting: estimate(results.grid[setting], "ACC").mean)


def table1(results: Results) -> Table:
    rows: list[list[Cell]] = []
    for used in TABLE6:
        best = best_in_grid(results, used)
        scores = (estimate(results.grid[setting], "ACC") for setting in (best, used))
        ours, theirs = (Number(score.mean, score.se) for score in scores)
        rows.append(
            [used.name, f"{best.lr:g}", best.detail, ours, f"{used.lr:g}", used.detail, theirs]
        )
    header = ["Optimizer", "Best lr", "Best setting", "ACC", "Used lr", "Used setting", "ACC"]
    return Table(header, rows)


def _trends(results: Results, metrics: Sequence[str]) -> Table:
    rows = []
    for metric in metrics:
        row: list[Cell] = [metric]
        for optimizer in ("sgd", "nag"):
            settings = [setting for setting in momenta(optimizer) if setting.extra >= 0.3]
            means = [estimate(results.benchmark[setting], metric).mean for setting in settings]
            rises = {later > earlier for earlier, later in pairwise(means)}
            peak = settings[means.index(max(means))].detail
            trend = (
                f"highest at {peak}" if len(rises) > 1 else "rises" if True in rises else "falls"
            )
            row += [
                *(Number(mean, decimals=DECIMALS[metric]) for mean in (means[0], means[-1])),
                trend,
            ]
        rows.append(row)
    columns = [
        f"{name}{end}" for name in ("SGD", "NAG") for end in (", μ = 0.3", ", μ = 0.9", " trend")
    ]
    return Table(["Metric", *columns], rows)


def _adaptive(results: Results, metrics: Sequence[str]) -> Table:
    groups = [results.benchmark[setting] for setting in ADAPTIVE]
    rows: list[list[Cell]] = [[metric, *metric_column(groups, metric)] for metric in metrics]
    if "TBP" in metrics:
        rows.append(["never recovered", *map(never_recovered, groups)])
    return Table(["Metric", *(setting.name for setting in ADAPTIVE)], rows)


def metrics_table(groups: Groups, blocks: Sequence[Sequence[Setting]]) -> Table:
    """Tabulate every metric of the thesis, with the best of each block in bold."""
    rows: list[list[Cell]] = []
    for block in blocks:
        columns = [metric_column([groups[s] for s in block], metric) for metric in THESIS_METRICS]
        for setting, *numbers in zip(block, *columns, strict=True):
            group = groups[setting]
            n = Number(len(group.runs), decimals=0)
            rows.append([setting.label, n, *numbers, never_recovered(group)])
    return Table(["Optimizer", "n", *THESIS_METRICS, "never recovered"], rows)


def table7(results: Results) -> Table:
    rates = sorted({setting.lr for setting in TABLE7})
    winners = {best_in_grid(results, setting) for setting in TABLE6}

    def row_of(setting: Setting) -> tuple[int, str]:
        return list(NAMES).index(setting.optimizer), setting.detail

    rows = []
    for _, settings in groupby(sorted(TABLE7, key=row_of), row_of):
        cells: dict[float, Cell] = dict.fromkeys(rates, "")
        for setting in settings:
            value = estimate(results.grid[setting], "ACC")
            cells[setting.lr] = Number(value.mean, value.se, bold=setting in winners)
        diverged = sum(g.diverged for s, g in results.grid.items() if row_of(s) == row_of(setting))
        rows.append([setting.name, setting.detail, *cells.values(), Number(diverged, decimals=0)])
    return Table(["Optimizer", "Setting", *(f"lr {rate:g}" for rate in rates), "diverged"], rows)


def all_tables(results: Results) -> list[tuple[str, Table]]:
    """Return each caption and table, in the thesis's order. Values are mean ± standard error."""
    blocks = [momenta("sgd"), momenta("nag"), ADAPTIVE]
    return [
        ("Best settings in our grid search, and the thesis's, which we use", table1(results)),
        ("The gap as momentum rises", _trends(results, GAP_METRICS)),
        ("Accuracy and forgetting as momentum rises", _trends(results, GENERAL)),
        ("The gap under the adaptive optimizers", _adaptive(results, GAP_METRICS)),
        ("Accuracy and forgetting under the adaptive optimizers", _adaptive(results, GENERAL)),
        ("All metrics of all configurations", metrics_table(results.benchmark, blocks)),
        ("Final accuracy over the grid", table7(results)),
    ]
