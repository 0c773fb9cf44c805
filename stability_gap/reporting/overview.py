"""The mean curves of stored runs as one figure, for Python."""

from matplotlib.figure import Figure

from stability_gap.analysis.collect import collect
from stability_gap.analysis.filters import Where
from stability_gap.analysis.frames import Folders, as_filter, as_paths, warn_about
from stability_gap.analysis.pooling import differing, pool
from stability_gap.errors import InputError
from stability_gap.reporting import bands, plots


def plot_curves(folders: Folders, *, task: int = 1, where: Where | None = None) -> Figure:
    """Plot one task's mean curve ± SE per configuration, with zooms on its first gaps.

    Args:
        folders: One folder of stored runs or several, which are searched at any depth.
        task: The task whose accuracy is drawn, counted from 1.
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
    schedules = {group.setting("bounds") for group in groups}
    if len(schedules) != 1:
        cause = "switch tasks at different steps" if groups else "have all diverged"
        raise InputError(f"These runs {cause}. Choose others with `where`.")
    (bounds,) = schedules
    if not 1 <= task < len(bounds):
        raise InputError(f"task must lie between 1 and {len(bounds) - 1}, not {task}.")
    keys = differing(groups)
    labels = [f"{group.label(keys)} (n={len(group.runs)})" for group in groups]
    labels = [label.replace("optimizer.", "").removeprefix("optimizer=") for label in labels]
    colours = bands.optimizer_colours(groups)
    lines = [
        bands.band(group, task - 1, label, colour)
        for group, label, colour in zip(groups, labels, colours, strict=True)
    ]
    columns = max(1, 110 // (max(map(len, labels)) + 8))
    figure = plots.new_figure(3.8 + 0.17 * -(-len(groups) // columns))
    main = bands.draw_gaps(figure, lines, bounds, f"Task {task} accuracy (%)")
    bands.legend(figure, main, columns)
    return figure
