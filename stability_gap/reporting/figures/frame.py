"""What surrounds a figure's data: its size, its legend and the labels of its metrics."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from matplotlib.artist import Artist
from matplotlib.axes import Axes

from stability_gap.analysis.collect import Problem
from stability_gap.analysis.summary import Summary
from stability_gap.analysis.task_names import OF_ALL_TASKS, names_in, task_list
from stability_gap.errors import printable
from stability_gap.metrics.definitions import heading
from stability_gap.reporting.legends import legend_above, legend_inside
from stability_gap.reporting.meanings import meaning, unit
from stability_gap.reporting.plots import COLUMN_WIDTH, new_figure

_HEIGHT = 2.2  # Inches, without the legend.
_MOST_NAMES = 3
_OF_ALL = ", mean of all tasks"  # Ends the meaning of ACC, and is untrue of chosen tasks.


@dataclass(frozen=True)
class Drawing:
    """What is left to do once the data are on the axes."""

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
            legend_inside(axes, drawing.handles, drawing.title)
        return axes, drawing.notes
    figure = new_figure(height or _HEIGHT, width)
    axes = figure.subplots()
    drawing, above = draw(axes), 0.0
    if drawing.handles:
        above = legend_above(figure, drawing.handles, drawing.title).get_window_extent().height
    figure.set_figheight((height or drawing.height) + above / figure.dpi)
    return axes, drawing.notes


def metric_label(metric: str, summary: Summary, characters: int = 32) -> str:
    """Label an axis, as in "FORG: forgetting (points)", in lines of at most `characters`."""
    (score,) = summary.scores
    label = meaning(metric, score)
    label = f"{metric}: {label}" if heading(metric, score) == metric else label
    if summary.tasks:
        label = f"{label.removesuffix(_OF_ALL)}, {summary.chosen_tasks}"
    elif summary.has_names:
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
