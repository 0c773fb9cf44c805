"""The docs page that sets our results beside the published ones. page.md holds its prose."""

from collections.abc import Sequence
from pathlib import Path

from stability_gap.analysis.pooling import Estimate, estimate, mean_and_se, paired
from stability_gap.metrics.definitions import DECIMALS, THESIS_METRICS
from stability_gap.reporting.tables import Cell, Number, Parts, Table, fill, to_markdown
from studies.thesis.agreement import (
    LIMIT,
    Comparison,
    compare,
    initialisation_spread,
    spread,
)
from studies.thesis.hypotheses import hypotheses
from studies.thesis.results import CHOSEN, TABLE6, TABLE7, Results, Setting
from studies.thesis.tables import Groups, metrics_table, table1


def _number(value: Estimate, metric: str) -> Number:
    return Number(value.mean, value.se, DECIMALS[metric])


def _in_full(setting: Setting) -> str:
    return ", ".join(part for part in (setting.name, setting.detail, f"lr {setting.lr:g}") if part)


def _cells(comparisons: Sequence[Comparison]) -> Table:
    rows: list[list[Cell]] = [
        [
            _in_full(c.setting),
            c.metric,
            _number(c.ours, c.metric),
            _number(c.published, c.metric),
            Number(c.plain, decimals=1),
            Number(c.allowed, decimals=1, bold=abs(c.allowed) > LIMIT),
        ]
        for c in comparisons
    ]
    header = ["Configuration", "Metric", "Ours", "Published", "z, plain", "z, allowed"]
    return Table(header, rows)


def agreement(results: Results) -> Table:
    six = compare(results.benchmark, TABLE6)
    seven = compare(results.grid, TABLE7)
    rows: list[list[Cell]] = []
    for name, cells in (("Table 6", six), ("Table 7", seven), ("Both", six + seven)):
        plain = sum(abs(cell.plain) <= LIMIT for cell in cells)
        allowed = sum(abs(cell.allowed) <= LIMIT for cell in cells)
        rows.append([name, *(Number(n, decimals=0) for n in (len(cells), plain, allowed))])
    return Table(["", "Cells", f"Within {LIMIT}, plain", f"Within {LIMIT}, allowed"], rows)


def _initialisation(results: Results) -> Table:
    rows: list[list[Cell]] = []
    for setting, group in results.one_initialisation.items():
        varied = estimate(results.grid[setting], "ACC")
        pinned = estimate(group, "ACC")
        published = TABLE7[setting]["ACC"]
        spreads = [spread(value) for value in (varied, pinned, published)]
        spreads += [initialisation_spread(varied, other) for other in (pinned, published)]
        rows.append([_in_full(setting), *map(Number, spreads)])
    header = ["Varied", "Pinned", "Published", "σ from pinned", "σ from published"]
    return Table(["Configuration", *header], rows)


def _hypotheses(groups: Groups) -> str:
    parts = []
    for h in hypotheses(groups):
        rows: list[list[Cell]] = [
            [
                c.metric,
                f"{c.first.label} minus {c.second.label}",
                "above 0" if c.expected > 0 else "below 0",
                Number(c.difference, c.margin, DECIMALS[c.metric]),
                c.finding,
            ]
            for c in h.claims
        ]
        table = Table(["Metric", "Difference", "Predicted", "Measured", "As predicted"], rows)
        parts.append(f"**{h.name} {h.verdict}:** {h.statement}.\n\n{to_markdown(table)}")
    return "\n".join(parts)


def _verdicts(groups: Groups) -> str:
    return ", ".join(f"{h.name} {h.verdict}" for h in hypotheses(groups))


def _changes(changed: Groups, default: Groups, settings: Sequence[Setting]) -> Table:
    """Tabulate the mean under a change minus that without it, over the seeds that both have."""
    rows: list[list[Cell]] = []
    for setting in settings:
        pair = changed[setting], default[setting]
        changes = {metric: mean_and_se(paired(*pair, metric)) for metric in THESIS_METRICS}
        rows.append([setting.label, *(_number(value, m) for m, value in changes.items())])
    return Table(["Optimizer", *THESIS_METRICS], rows)


def render_page(results: Results) -> str:
    six = compare(results.benchmark, TABLE6)
    seven = compare(results.grid, TABLE7)
    outliers = [cell for cell in six + seven if abs(cell.allowed) > LIMIT]
    five = list(CHOSEN.values())
    twelve = list(TABLE6)
    parts: Parts = {
        "agreement": agreement(results),
        "initialisation": _initialisation(results),
        "selection": table1(results),
        "three_layers": metrics_table(results.three_layers, [five]),
        "three_layers_changes": _changes(results.three_layers, results.benchmark, five),
        "equations": metrics_table(results.equations, [twelve]),
        "equations_changes": _changes(results.equations, results.benchmark, five),
        "outliers": _cells(outliers) if outliers else "There are none.",
        "hypotheses": _hypotheses(results.benchmark),
        "equations_verdicts": _verdicts(results.equations),
        "table6": _cells(six),
        "table7": _cells(seven),
    }
    return fill(Path(__file__).with_name("page.md"), parts)
