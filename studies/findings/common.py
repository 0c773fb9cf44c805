"""The runs of a study, and the cells and marks that all studies make of them."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stability_gap.analysis.collect import collect
from stability_gap.analysis.comparisons import LEVEL, interval, paired_test
from stability_gap.analysis.filters import matches
from stability_gap.analysis.pooling import Group, pool
from stability_gap.analysis.statistics import holm
from stability_gap.errors import InputError
from stability_gap.metrics.definitions import Metrics
from stability_gap.reporting.comparison_tables import with_interval
from stability_gap.reporting.tables import Cell, Number, Parts, Table
from stability_gap.runs.measuring import measure_run
from stability_gap.runs.store import Run

Measured = Group[Metrics]
Pair = tuple[Measured, Measured]


@dataclass(frozen=True)
class Section:
    """What a study puts into its page's template, by name."""

    parts: Parts
    figures: Mapping[str, Figure]


class Study:
    """The stored runs of one experiment file. Diverged runs count like the others."""

    def __init__(
        self,
        root: Path,
        name: str,
        where: Mapping[str, Any] | None = None,
        variant: str = "equations",
    ) -> None:
        if not (root / name).is_dir():
            raise InputError(f"{root / name} does not exist. Make it with experiment={name}.")
        items, problems = collect([root / name], lambda run: run, where)
        for problem in problems:
            print(problem, file=sys.stderr)
        self._runs = {item.folder: item.value for item in items}
        measured = [item.with_value(measure_run(item.value, variant)) for item in items]
        self.groups = pool(measured, include_diverged=True)

    def one(self, where: Mapping[str, Any]) -> Measured:
        wanted = {key: [value] for key, value in where.items()}
        found = [group for group in self.groups if matches(group.settings, wanted)]
        if len(found) != 1:
            raise InputError(f"Expected one stored configuration with {where}, not {len(found)}.")
        return found[0]

    def runs(self, group: Measured) -> list[Run]:
        return [self._runs[item.folder] for item in group.runs]


def cell(group: Measured, metric: str) -> Number:
    return with_interval(interval(group, metric), metric)


def difference(first: Measured, second: Measured, metric: str) -> Number:
    found, _ = paired_test(first, second, metric)
    return with_interval(found, metric)


def means(title: str, groups: Mapping[str, Measured], metrics: Sequence[str]) -> Table:
    rows: list[list[Cell]] = [[name, *(cell(g, m) for m in metrics)] for name, g in groups.items()]
    return Table([title, *metrics], rows)


def differences(pairs: Mapping[str, Pair], metrics: Sequence[str]) -> Table:
    """Tabulate differences, in bold where they survive Holm's correction over the table."""
    p = holm([paired_test(*pair, m)[1] for pair in pairs.values() for m in metrics])
    rows: list[list[Cell]] = []
    for (name, pair), own in zip(pairs.items(), p.reshape(len(pairs), -1), strict=True):
        cells = (difference(*pair, metric) for metric in metrics)
        marked = (replace(c, bold=x < LEVEL) for c, x in zip(cells, own, strict=True))
        rows.append([name, *marked])
    return Table(["Difference", *metrics], rows)


def marks(
    axes: Axes, x: Sequence[float], groups: Sequence[Measured], metric: str, **look: Any
) -> None:
    """Draw means with their intervals."""
    found = [interval(group, metric) for group in groups]
    errors = [[v.mean - v.low for v in found], [v.high - v.mean for v in found]]
    style: dict[str, Any] = {"marker": "o", "markersize": 4, "linewidth": 1, "capsize": 2} | look
    axes.errorbar(x, [value.mean for value in found], errors, **style)
