"""The mean curves of stored runs as one figure, for Python."""

import math
from collections.abc import Sequence
from itertools import chain

from matplotlib.figure import Figure, SubFigure

from stability_gap.analysis.collect import collect
from stability_gap.analysis.filters import Where
from stability_gap.analysis.frames import Folders, as_filter, as_paths, warn_about
from stability_gap.analysis.pooling import Group, by_score, pool
from stability_gap.analysis.task_names import names_in, task_label
from stability_gap.errors import InputError
from stability_gap.metrics.curves import Curves
from stability_gap.reporting import bands, plots
from stability_gap.reporting.figures.curves import having_task, shared_bounds, unshared_steps
from stability_gap.reporting.legends import legend_above
from stability_gap.reporting.names import name_groups
from stability_gap.reporting.styles import line_styles


def plot_curves(folders: Folders, *, task: int = 1, where: Where | None = None) -> Figure:
    """Plot one task's mean curve ± SE per configuration, with zooms on its first gaps.

    Each score gets axes of its own, one below the other.

    Args:
        folders: One folder of stored runs or several, which are searched at any depth.
        task: The task whose curve is drawn, counted from 1.
        where: Keeps only the runs with these settings, as in `load_summary`.

    Returns:
        A Matplotlib figure, to show in a notebook or to save with its `savefig`.

    Example:
        >>> figure = plot_curves("multirun_outputs/control", where={"optimizer": ["sgd", "adam"]})
        >>> figure.axes[0].get_ylabel()
        'Task 1 accuracy (%)'
    """
    items, problems = collect(as_paths(folders), lambda run: run.curves, as_filter(where))
    warn_about(problems)
    groups = [group for group in pool(items) if group.runs]
    if not groups:
        raise InputError("These runs have all diverged. Choose others with `where`.")
    having, notes = having_task(groups, task)
    parts = list(by_score(having).values())
    lines = [_mean_curves(part, task) for part in parts]
    for group, line in zip(chain(*parts), chain(*lines), strict=True):
        notes += unshared_steps(group, task, line)
    warn_about(notes)
    heights = [3.8 + 0.17 * math.ceil(len(own) / _legend_columns(own)) for own in lines]
    figure = plots.new_figure(sum(heights))
    areas: Sequence[Figure | SubFigure] = [figure]
    if len(parts) > 1:
        areas = list(figure.subfigures(len(parts), squeeze=False, height_ratios=heights).flat)
    for area, part, own in zip(areas, parts, lines, strict=True):
        label = plots.wrapped(f"{task_label(names_in(part), task)} {part[0].score.label}")
        main = bands.draw_gaps(area, own, shared_bounds(part), label, score=part[0].score)
        legend_above(area, main.lines[: len(own)])
    return figure


def _mean_curves(groups: Sequence[Group[Curves]], task: int) -> list[bands.Band]:
    """Return the labelled curves of configurations that share one pair of axes."""
    names = name_groups(groups)
    return [
        bands.styled_band(group, task - 1, f"{names[group]} (n={len(group.runs)})", style)
        for group, style in zip(groups, line_styles(groups), strict=True)
    ]


def _legend_columns(lines: Sequence[bands.Band]) -> int:
    return max(1, 110 // (max(len(line.label) for line in lines) + 8))
