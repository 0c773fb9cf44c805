"""Figures and tables for a paper, from Python.

Each function raises `InputError` for bad input and for runs that give no honest figure, and a
`RunWarning` for each run that is left out or needs care.
"""

from collections.abc import Iterable, Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stability_gap.analysis.filters import Where, checked_tasks, metric_key
from stability_gap.analysis.frames import Folders, TaskChoice, as_filter, as_paths, warn_about
from stability_gap.analysis.pooling import by_score
from stability_gap.analysis.summary import summarise_runs
from stability_gap.analysis.task_names import names_in
from stability_gap.errors import InputError
from stability_gap.metrics.curves import task_label
from stability_gap.metrics.definitions import checked_metrics
from stability_gap.reporting.figures.frame import framed, legend_above
from stability_gap.reporting.figures.heatmap import draw_heatmap
from stability_gap.reporting.figures.mean_curves import (
    draw_curves,
    draw_gaps,
    draw_switch,
    having_task,
    mean_bands,
    shared_bounds,
)
from stability_gap.reporting.figures.selection import Selection, select
from stability_gap.reporting.figures.tradeoff import draw_tradeoff
from stability_gap.reporting.names import Names
from stability_gap.reporting.plots import new_figure, wrapped
from stability_gap.reporting.summary_table import render_tables

_ZOOMED_HEIGHT = 3.9  # Inches, for a whole run above its zooms.
_LEGEND_ROW = 0.06  # Inches for each entry, of which a row has several.


def plot_bands(
    folders: Folders,
    *,
    task: int = 1,
    where: Where | None = None,
    names: Names | None = None,
    best: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot one task's mean curve per configuration, in a band of one standard error each way.

    The score's axis starts near the gaps and cuts off the first rise, which `ax.set_ylim` undoes.

    Args:
        folders: One folder of stored runs or several, which are searched at any depth. The runs
            must share their score and the steps of their switches.
        task: The task whose curve is drawn, counted from 1.
        where: Keeps only the runs with these settings, as in `load_summary`.
        names: Maps names for the legend to the settings that pick their configurations, such as
            `{"Heavy ball": {"optimizer": "sgd", "optimizer.momentum": 0.9}}`. These come first, in
            this order. A name that fits several is followed by what tells them apart.
        best: A metric. Only the setting of each optimizer that does best on it is kept.
        ax: The Matplotlib axes to draw on, which get the legend. By default, those of a new figure
            that is one column (3.3 inches) wide and has the legend on top.

    Returns:
        The axes. `ax.figure` shows in a notebook, and `ax.figure.savefig` saves it.

    Example:
        >>> ax = plot_bands("multirun_outputs/ten_tasks", names={"NAG": {"optimizer": "nag"}})
        >>> ax.get_legend_handles_labels()[1]
        ['NAG', 'rmsprop', 'sgd momentum=0.5', 'sgd momentum=0.9']
    """
    selection = _select(folders, where, names, best)
    ax, notes = framed(lambda axes: draw_curves(axes, selection, task), ax)
    warn_about([*selection.summary.problems, *notes])
    return ax


def plot_switch(
    folders: Folders,
    *,
    task: int = 1,
    new_task: int | None = None,
    steps: int | None = None,
    relative: bool = True,
    variant: str = "equations",
    where: Where | None = None,
    names: Names | None = None,
    best: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot an old task's mean curve ± standard error against the updates since a switch.

    The configurations may switch at different steps. Each line ends at its next switch.

    Args:
        folders: One folder of stored runs or several, which are searched at any depth.
        task: The old task whose curve is drawn, counted from 1.
        new_task: The task that starts at the switch. By default, the first to train after `task`.
        steps: How many updates to show after the switch. By default a fifth of the new task's, at
            least 20, and enough to pass the bottom of the gap.
        relative: Whether to draw each run's change from its baseline, the level before the switch
            that `depth` is measured from. If not, the score itself is drawn.
        variant: "equations" or "thesis", which docs/metrics.md defines. It sets the baseline.
        where: Keeps only the runs with these settings, as in `load_summary`.
        names: Names for the legend, as in `plot_bands`.
        best: A metric. Only the setting of each optimizer that does best on it is kept.
        ax: The Matplotlib axes to draw on. By default, those of a new figure one column wide.

    Returns:
        The axes.

    Example:
        >>> ax = plot_switch("multirun_outputs/whole_test_set", new_task=3, steps=40)
        >>> ax.get_xlabel(), float(ax.get_xlim()[1])
        ('Updates since task 3 began', 40.0)
    """
    selection = _select(folders, where, names, best, variant)
    ax, notes = framed(
        lambda axes: draw_switch(axes, selection, task, new_task, steps, relative), ax
    )
    warn_about([*selection.summary.problems, *notes])
    return ax


def plot_tradeoff(
    folders: Folders,
    *,
    metric: str = "depth",
    against: str = "ACC",
    task: TaskChoice = None,
    variant: str = "equations",
    where: Where | None = None,
    names: Names | None = None,
    best: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the gap's depth against the final accuracy, or any metric against another.

    Each configuration is a point with the means and standard errors of `load_summary`.

    Args:
        folders: One folder of stored runs or several, which are searched at any depth.
        metric: The metric of the vertical axis.
        against: The metric of the horizontal axis.
        task: Measure only this task or these, counted from 1.
        variant: "equations" or "thesis".
        where: Keeps only the runs with these settings, as in `load_summary`.
        names: Names for the legend, as in `plot_bands`.
        best: A metric. Only the setting of each optimizer that does best on it is kept.
        ax: The Matplotlib axes to draw on. By default, those of a new figure one column wide.

    Returns:
        The axes.

    Example:
        >>> plot_tradeoff("multirun_outputs/ten_tasks").get_xlabel()
        'ACC: final accuracy, mean of all tasks (%)'
    """
    y = _checked_metric(metric)
    x = _checked_metric(against)
    selection = _select(folders, where, names, best, variant, task)
    ax, notes = framed(lambda axes: draw_tradeoff(axes, selection, y, x), ax)
    warn_about([*selection.summary.problems, *notes])
    return ax


def plot_heatmap(
    folders: Folders,
    *,
    metric: str | None = None,
    x: str | Sequence[str] = (),
    y: str | Sequence[str] = (),
    task: TaskChoice = None,
    variant: str = "equations",
    where: Where | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a metric's mean over a grid of settings, with a colour bar. Brighter is better.

    A cell holds one configuration, never an average of several. It is empty if there is none, and
    has a `*` if one of its runs diverged or is otherwise flagged.

    Args:
        folders: One folder of stored runs or several, which are searched at any depth.
        metric: What colours the cells. By default `depth`, or ACC if no run defines that.
        x: The setting of the columns, such as "optimizer.lr", or a list of settings.
        y: The same for the rows. An axis that is left open is chosen to give the fullest grid.
        task: Measure only this task or these, counted from 1.
        variant: "equations" or "thesis".
        where: Keeps only the runs with these settings, as in `load_summary`.
        ax: The Matplotlib axes to draw on. By default, those of a new figure one column wide.

    Returns:
        The axes.

    Example:
        >>> ax = plot_heatmap("multirun_outputs/grid", where={"optimizer": "sgd"})
        >>> ax.get_xlabel(), ax.get_ylabel()
        ('optimizer.lr', 'optimizer.momentum')
    """
    name = None if metric is None else _checked_metric(metric)
    selection = _select(folders, where, variant=variant, task=task)
    ax, notes = framed(
        lambda axes: draw_heatmap(axes, selection, name, _as_tuple(x), _as_tuple(y)), ax
    )
    warn_about([*selection.summary.problems, *notes])
    return ax


def format_table(
    folders: Folders,
    *,
    format: str = "latex",
    columns: Sequence[str] | Mapping[str, str] | None = None,
    names: Names | None = None,
    task: TaskChoice = None,
    variant: str = "equations",
    where: Where | None = None,
    best: str | None = None,
) -> str:
    """Make a table with a row per configuration, and each metric as mean ± standard error.

    Names and headings stay text: whatever is special to the format is escaped.

    Args:
        folders: One folder of stored runs or several, which are searched at any depth.
        format: "latex", a `tabular` that needs the package booktabs, "markdown" or "text". The
            first two set the best mean of each column in bold.
        columns: The columns in order, or a mapping from them to their headings. A column is
            "configuration" (the row's name), a setting, a metric, a noise floor such as
            "depth floor", "n", "never recovered", "diverged" or "flags". By default, the rows'
            names and the results that `stability-gap aggregate` shows.
        names: Names for the rows, as in `plot_bands`. They set the order too.
        task: Measure only this task or these, counted from 1.
        variant: "equations" or "thesis".
        where: Keeps only the runs with these settings, as in `load_summary`.
        best: A metric. Only the setting of each optimizer that does best on it is kept.

    Returns:
        The table's text. Runs of several scores give a table each.

    Example:
        >>> table = format_table(
        ...     "multirun_outputs/ten_tasks",
        ...     format="text",
        ...     columns={"configuration": "Optimizer", "depth": "Depth"},
        ...     names={"NAG": {"optimizer": "nag"}, "RMSprop": {"optimizer": "rmsprop"}},
        ...     where={"optimizer": ["nag", "rmsprop"]},
        ... )
        >>> print(table, end="")
        Optimizer        Depth
        NAG        1.35 ± 0.04
        RMSprop    1.31 ± 0.03
    """
    summary = summarise_runs(
        as_paths(folders), variant, as_filter(where), best, tasks=checked_tasks(task)
    )
    chosen = columns if isinstance(columns, Mapping) else dict.fromkeys(_as_tuple(columns or ()))
    text, notes = render_tables(summary, format, chosen, _checked_names(names))
    warn_about(summary.problems + notes)
    return text


def _select(
    folders: Folders,
    where: Where | None,
    names: Names | None = None,
    best: str | None = None,
    variant: str = "equations",
    task: TaskChoice = None,
) -> Selection:
    tasks = checked_tasks(task)
    return select(as_paths(folders), variant, as_filter(where), best, tasks, _checked_names(names))


def _checked_names(names: Names | None) -> Names:
    names = names or {}
    if not isinstance(names, Mapping) or not all(isinstance(v, Mapping) for v in names.values()):
        raise InputError(
            "names must map each name to settings, as in {'SGD': {'optimizer': 'sgd'}}."
        )
    return {str(name): as_filter(where) for name, where in names.items()}


def _checked_metric(name: str) -> str:
    return checked_metrics([metric_key(name)])[0]


def _as_tuple(keys: str | Iterable[str]) -> tuple[str, ...]:
    return (keys,) if isinstance(keys, str) else tuple(keys)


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
    selection = _select(folders, where)
    groups, notes = having_task(selection.drawable(), task)
    parts = list(by_score(groups).values())
    figure = new_figure(sum(_ZOOMED_HEIGHT + _LEGEND_ROW * len(part) for part in parts))
    areas = figure.subfigures(len(parts), squeeze=False).flat if len(parts) > 1 else [figure]
    for area, part in zip(areas, parts, strict=True):
        labels = [f"{selection.names[group]} (n={len(group.runs)})" for group in part]
        lines, own_notes = mean_bands(selection, part, task, labels)
        label = wrapped(f"{task_label(names_in(part), task)} {part[0].score.label}")
        main = draw_gaps(area, lines, shared_bounds(part), label, score=part[0].score)
        legend_above(area, main.lines[: len(lines)])
        notes += own_notes
    warn_about([*selection.summary.problems, *notes])
    return figure
