"""The stored runs that a figure shows: measured, pooled, named and styled."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stability_gap.analysis.collect import collect
from stability_gap.analysis.conditions import with_direction
from stability_gap.analysis.filters import Tasks, Where
from stability_gap.analysis.pooling import Group
from stability_gap.analysis.summary import Summary, summarise_items
from stability_gap.errors import InputError
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.definitions import Metrics
from stability_gap.metrics.scores import Score
from stability_gap.reporting.names import Names, name_groups
from stability_gap.reporting.probe_panels import ProbeSeries, probe_series
from stability_gap.reporting.styles import LineStyle, line_styles
from stability_gap.runs.measuring import measure_run


class CannotDraw(InputError):
    """The request is valid, but these runs do not allow a figure of that kind."""


@dataclass(frozen=True)
class Selection:
    """The configurations to draw, each with its name and style, and their runs' data."""

    summary: Summary
    names: dict[Group[Metrics], str]  # In the order of the legend.
    styles: dict[Group[Metrics], LineStyle]
    curves: dict[Path, Curves]  # By the run's folder.
    probes: dict[Path, dict[str, ProbeSeries]]

    def score(self) -> Score:
        """Return the score that all runs share, as one pair of axes needs."""
        first, *others = self.summary.scores
        if others:
            listed = "; ".join(map(with_direction, self.summary.scores))
            raise CannotDraw(
                f"Different scores cannot share a figure: {listed}. "
                f"Keep one with a filter, such as score={first.name}."
            )
        return first

    def drawable(self, most: float = math.inf) -> list[Group[Metrics]]:
        """Return the configurations that have a run to draw, unless there are over `most`."""
        groups = [group for group in self.names if group.runs]
        if not groups:
            raise CannotDraw("These runs have all diverged.")
        if len(groups) > most:
            raise CannotDraw(
                f"{len(groups)} configurations cannot be told apart in this figure, which takes "
                f"{most}. Keep fewer with a filter, or only each optimizer's best."
            )
        return groups

    def with_curves(self, group: Group[Metrics]) -> Group[Any]:
        return replace(group, runs=[run.with_value(self.curves[run.folder]) for run in group.runs])

    def labels(self, groups: Sequence[Group[Metrics]]) -> list[str]:
        """Name `groups` for a legend, with their faults, and their seeds if those vary."""
        varies = len({len(group.runs) for group in groups}) > 1
        labels = []
        for group in groups:
            remarks = [f"n = {len(group.runs)}", *group.faults] if varies else group.faults
            labels.append(self.names[group] + (f" ({', '.join(remarks)})" if remarks else ""))
        return labels


def select(
    roots: Iterable[Path],
    variant: str = "equations",
    where: Where | None = None,
    best: str | None = None,
    tasks: Tasks = None,
    names: Names | None = None,
) -> Selection:
    """Read, measure and pool the runs below `roots`, and keep their curves."""
    items, problems = collect(
        roots, lambda run: (measure_run(run, variant, tasks), run), where, tasks
    )
    measured = [item.with_value(item.value[0]) for item in items]
    summary = summarise_items(measured, problems, best, tasks=tasks)
    return Selection(
        summary,
        name_groups(summary.groups, names),
        dict(zip(summary.groups, line_styles(summary.groups), strict=True)),
        {item.folder: item.value[1].curves for item in items},
        {item.folder: probe_series(item.value[1].probes, item.score) for item in items},
    )


def error_caption(groups: Sequence[Group[Any]]) -> str:
    """Say what the bands or bars of `groups` show."""
    n, *others = {len(group.runs) for group in groups}
    if others:
        return "Mean ± standard error of n seeds"
    return "One seed, so no standard error" if n == 1 else f"Mean ± standard error of {n} seeds"
