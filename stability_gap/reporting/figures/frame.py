"""What surrounds a figure's data: its size, its legend and the labels of its metrics."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.legend import Legend

from stability_gap.analysis.collect import Problem
from stability_gap.analysis.summary import Summary
from stability_gap.analysis.task_names import OF_ALL_TASKS, names_in, task_list
from stability_gap.errors import printable
from stability_gap.metrics.definitions import heading
from stability_gap.reporting.meanings import meaning, unit
from stability_gap.reporting.plots import COLUMN_WIDTH, FONT, label_as_text, new_figure

_HEIGHT = 2.2  # Inches, without the legend.
_MOST_NAMES = 3
_LEGEND_OPTIONS: dict[str, Any] = {
    "fontsize": FONT - 1,
    "title_fontsize": FONT - 1,
    "handlelength": 2.4,
    "handletextpad": 0.5,
    "columnspacing": 1.2,
    "labelspacing": 0.3,
}
_MOST_COLUMNS = 6


@dataclass(frozen=True)
class Drawing:
    """What a drawing function returns: its legend, its notes, and the height that suits it."""

    handles: Sequence[Artist] = ()  # For the legend, each with its label.
    title: str = ""  # Of the legend.
    notes: Sequence[Problem] = ()
    height: float = _HEIGHT  # The inches that suit it.


def framed(
    draw: Callable[[Axes], Drawing],
    axes: Axes | None = None,
    width: float = COLUMN_WIDTH,
    height: float | None = None,
) -> tuple[Axes, Sequence[Problem]]:
    """Draw on `axes`, or on a new figure that grows by its legend. Returns the notes too."""
    if axes is not None:
        drawing = draw(axes)
        if drawing.handles:
            labels = [printable(str(handle.get_label())) for handle in drawing.handles]
            _legend(axes, drawing.handles, labels, drawing.title, loc="best", edgecolor="none")
        return axes, drawing.notes
    figure = new_figure(height or _HEIGHT, width)
    axes = figure.subplots()
    drawing = draw(axes)
    above = 0.0
    if drawing.handles:
        above = legend_above(figure, drawing.handles, drawing.title).get_window_extent().height
    figure.set_figheight((height or drawing.height) + above / figure.dpi)
    return axes, drawing.notes


def metric_label(metric: str, summary: Summary, characters: int = 32) -> str:
    """Label an axis, as in "FORG: forgetting (points)", in lines of at most `characters`."""
    (score,) = summary.scores
    label = meaning(metric, score, summary.chosen_tasks)
    label = f"{metric}: {label}" if heading(metric, score) == metric else label
    if summary.has_names and not summary.tasks:
        label += _named_tasks(metric, summary)
    if own_unit := unit(metric, score):
        label += f" ({own_unit})"
    return textwrap.fill(printable(label), characters)


def _named_tasks(metric: str, summary: Summary) -> str:
    """Name the tasks that a metric is taken over, unless they are too many for an axis."""
    tasks = sorted({task for g in summary.groups for task in g.conditions["tasks_measured"]})
    namings = names_in(summary.groups)
    last = max(map(len, namings))
    if metric == "new-ACC":
        tasks = [last]
    elif metric not in OF_ALL_TASKS:
        tasks = [task for task in tasks if task < last]
    return f": {task_list(namings, tasks)}" if 0 < len(tasks) <= _MOST_NAMES else ""


def legend_above(figure: Figure | SubFigure, handles: Sequence[Artist], title: str = "") -> Legend:
    """Put a legend above the axes in as few rows as fit, and break labels that are too long."""
    labels = [printable(str(handle.get_label())) for handle in handles]
    columns = min(len(labels), _MOST_COLUMNS)
    characters = max(map(len, labels))
    while True:
        lines = [textwrap.fill(label, max(characters, 1)) for label in labels]
        legend = _legend(
            figure, handles, lines, title, loc="outside upper center", ncols=columns, frameon=False
        )
        share = legend.get_window_extent().width / (0.98 * figure.bbox.width)
        if share <= 1 or (columns == 1 and characters <= 10):
            return legend
        legend.remove()
        if columns > 1:
            columns -= 1
        else:
            characters = int(characters / share) - 1


def _legend(
    parent: Axes | Figure | SubFigure,
    handles: Sequence[Artist],
    labels: Sequence[str],
    title: str,
    **options: Any,
) -> Legend:
    legend = parent.legend(handles, ["-"] * len(handles), title=title, **_LEGEND_OPTIONS, **options)
    label_as_text(legend, labels)
    for line in legend.get_lines():
        line.set_linewidth(1.4)
    return legend
