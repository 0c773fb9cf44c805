"""Mean curves with standard-error bands: over a whole run, around its switches, and of probes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from stability_gap.analysis.collect import Problem, note
from stability_gap.analysis.pooling import Group
from stability_gap.analysis.task_names import names_in
from stability_gap.errors import InputError, printable
from stability_gap.metrics.curves import Curves, Steps, Values, task_label
from stability_gap.metrics.definitions import Metrics
from stability_gap.metrics.scores import ACCURACY, Score
from stability_gap.reporting.figures.frame import Drawing
from stability_gap.reporting.figures.selection import CannotDraw, Selection, error_caption
from stability_gap.reporting.plots import draw_curve, step_range, style_axes, wrapped
from stability_gap.reporting.probe_panels import PATH_AXIS_LABEL
from stability_gap.reporting.styles import DASHES, DISTINCT_LINES, MARKERS, LineStyle

_MAX_ZOOMS = 4
_MOST_MARKERS = 30


@dataclass(frozen=True)
class Band:
    """One configuration's mean curve of one task, with its standard error."""

    label: str
    style: LineStyle
    end: int  # The step at which the task's training ended. From there on it is an old task.
    steps: Steps
    mean: Values
    se: Values  # Zero for a single run and among copies, which have none.


def mean_band(
    group: Group[Curves],
    task: int,
    label: str,
    style: LineStyle,
    offsets: Sequence[float] | None = None,
) -> Band:
    """Average one task's curve, counted from 0, over the steps at which all runs evaluated it.

    `offsets` are subtracted first, one from each run.
    """
    curves = [run.value.task(task) for run in group.runs]
    shared_steps = reduce(np.intersect1d, (steps for steps, _ in curves))
    if len(shared_steps) < min(2, len(curves[0][0])):
        raise InputError(f"The runs of {label} were evaluated at different steps.")
    table = np.stack([values[np.isin(steps, shared_steps)] for steps, values in curves])
    if offsets is not None:
        table -= np.array(offsets)[:, None]
    mean, se = _mean_and_error(table, group)
    end = group.runs[0].value.bounds[task + 1]
    return Band(label, style, end, shared_steps, mean, se)


def mean_bands(
    selection: Selection,
    groups: Sequence[Group[Metrics]],
    task: int,
    labels: Sequence[str],
    offsets: Mapping[Group[Metrics], Sequence[float]] | None = None,
) -> tuple[list[Band], list[Problem]]:
    """Return each configuration's band of `task`, counted from 1, and notes on steps it lacks."""
    bands = []
    notes = []
    for group, label in zip(groups, labels, strict=True):
        runs = selection.with_curves(group)
        band = mean_band(runs, task - 1, label, selection.styles[group], (offsets or {}).get(group))
        bands.append(band)
        every = len(set().union(*(run.value.task(task - 1)[0].tolist() for run in runs.runs)))
        if lost := every - len(band.steps):
            notes.append(
                note(f"{label}: {lost} of {every} steps are left out, as some seeds lack them")
            )
    return bands, notes


def _mean_and_error(table: Values, group: Group[Any]) -> tuple[Values, Values]:
    """Average a `table` that has a row for each run of `group`."""
    if len(table) == 1 or group.copies:
        return table.mean(0), np.zeros(table.shape[1])
    return table.mean(0), table.std(0, ddof=1) / np.sqrt(len(table))


def draw_bands(
    axes: Axes, bands: Sequence[Band], first: float, last: float, width: float
) -> list[Line2D]:
    """Draw the steps from `first` to `last`. Where evaluations are few, markers show them."""
    lines = []
    for band in bands:
        # Sparse evaluations may miss the edges, up to which the line still runs.
        steps = np.union1d(band.steps, [math.ceil(first), math.floor(last)])
        steps = steps[(steps >= max(first, band.steps[0])) & (steps <= min(last, band.steps[-1]))]
        mean = np.interp(steps, band.steps, band.mean)
        se = np.interp(steps, band.steps, band.se)
        options: dict[str, Any] = {"label": band.label, "linestyle": DASHES[band.style.dash]}
        marker = {"marker": MARKERS[band.style.marker], "markersize": 2.5}
        evaluated = np.isin(steps, band.steps)
        if evaluated.sum() <= _MOST_MARKERS and (np.diff(steps) > 1).any():
            options |= marker | {"markevery": evaluated}
        elif len(bands) > DISTINCT_LINES:  # Colours and dashes repeat.
            options |= marker | {"markevery": 0.15}
        lines.append(draw_curve(axes, steps, mean, band.style.colour, width, se, **options))
    axes.set_xlim(first, last)
    return lines


def _zoom_length(length: int) -> float:
    """Return how many steps to show after the start of a task that trains for `length`."""
    return min(length, max(20, length / 5))


def draw_gaps(
    figure: Figure | SubFigure,
    bands: Sequence[Band],
    bounds: Sequence[int],
    y_label: str,
    beside: bool = False,
    limits: tuple[float, float] | None = None,
    score: Score = ACCURACY,
) -> Axes:
    """Draw the whole run, and below or `beside` it the old tasks around each switch.

    Returns the main axes. `limits` fixes the range of the score, so that panels compare.
    """
    switches = sorted(set(bounds[1:-1]))
    zoomed = [s for s in switches if any(line.end <= s for line in bands)][:_MAX_ZOOMS]
    if not zoomed:
        main = figure.subplots()
        zooms = []
    elif beside:
        main, *zooms = figure.subplots(1, 1 + len(zoomed), width_ratios=[3.4] + [1] * len(zoomed))
    else:
        grid = figure.add_gridspec(2, len(zoomed), height_ratios=[1.25, 1])
        main = figure.add_subplot(grid[0, :])
        zooms = [figure.add_subplot(grid[1, i]) for i in range(len(zoomed))]
    draw_bands(main, bands, *step_range(bounds), 0.6)
    style_axes(main, switches, "Updates", y_label)
    if limits or score == ACCURACY:
        main.set_ylim(*(limits or _accuracy_limits(bands, zoomed)))
    elif zoomed:
        main.set_ylim(*_limits_from(bands, zoomed[0]))
    main.yaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5]))
    for axes, switch in zip(zooms, zoomed, strict=True):
        length = min(bound for bound in bounds if bound > switch) - switch
        first = switch - max(2, length / 25)
        last = switch + _zoom_length(length)
        draw_bands(axes, [line for line in bands if line.end <= switch], first, last, 0.9)
        style_axes(axes, [switch], "Updates", y_label if axes is zooms[0] and not beside else "")
        axes.xaxis.set_major_locator(MaxNLocator(2 if beside else 3, integer=True, steps=[1, 2, 5]))
        axes.yaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5]))
        main.axvspan(first, last, color="0.93", linewidth=0, zorder=0)
    for axes in zooms:  # One scale for all zooms, so that depths compare.
        ranges = np.array([zoom.get_ylim() for zoom in zooms])
        axes.set_ylim(*(limits or (ranges[:, 0].min(), ranges[:, 1].max())))
    return main


def _accuracy_limits(bands: Sequence[Band], switches: Sequence[int]) -> tuple[float, float]:
    """Return y limits that cut off the first rise, which would flatten the gaps."""
    if not switches:
        return 0, 100
    low = min(line.mean[line.steps >= min(switches[0] - 1, line.steps[-1])].min() for line in bands)
    return max(0, low - 3), min(100, max(line.mean.max() for line in bands) + 1)


def _limits_from(bands: Sequence[Band], switch: int) -> tuple[float, float]:
    """Return y limits that fit the curves from `switch` on."""
    shown = []
    for line in bands:
        since = max(int(np.searchsorted(line.steps, switch)) - 1, 0)
        shown += [(line.mean - line.se)[since:], (line.mean + line.se)[since:]]
    low = min(map(np.min, shown))
    high = max(map(np.max, shown))
    margin = (high - low) / 10 or abs(high) / 100 or 1
    return low - margin, high + margin


def draw_curves(axes: Axes, selection: Selection, task: int) -> Drawing:
    """Draw the mean curve of `task`, counted from 1, for each configuration."""
    score = selection.score()
    groups, notes = having_task(selection.drawable(DISTINCT_LINES), task)
    bounds = shared_bounds(groups)
    lines, own_notes = mean_bands(selection, groups, task, selection.labels(groups))
    handles = draw_bands(axes, lines, *step_range(bounds), width=0.7)
    x_label = "Updates (dashed: task switch)" if len(bounds) > 2 else "Updates"
    y_label = wrapped(f"{task_label(names_in(groups), task)} {score.label}")
    style_axes(axes, bounds[1:-1], x_label, y_label)
    if task < len(bounds) - 1:
        low, high = _limits_from(lines, bounds[task])
        axes.set_ylim((max(low, 0), min(high, 100.5)) if score == ACCURACY else (low, high))
    return Drawing(handles, error_caption(groups), notes + own_notes)


def draw_switch(
    axes: Axes,
    selection: Selection,
    task: int,
    new_task: int | None,
    steps: int | None,
    relative: bool,
) -> Drawing:
    """Draw `task` for `steps` updates from where `new_task` starts, by default the next to do so.

    `relative` subtracts each run's baseline, the one that its gap metrics are measured from.
    """
    score = selection.score()
    if steps is not None and (not isinstance(steps, int | np.integer) or steps < 1):
        raise InputError(f"The steps after the switch must be a whole number from 1, not {steps}.")
    groups, notes = having_task(selection.drawable(DISTINCT_LINES), task)
    new_task = _checked_new_task(groups, task, new_task)
    old_name, new_name = (task_label(names_in(groups), t, "task") for t in (task, new_task))
    window = f"{old_name} while {new_name} trains"
    measured = [group for group in groups if _baselines(group, task, new_task)]
    if not measured:
        raise CannotDraw(f"These runs have too few evaluations of {window} to show a gap.")
    notes += [
        note(f"{selection.names[group]} is left out, with too few evaluations of {window}")
        for group in groups
        if group not in measured
    ]
    offsets = {group: _baselines(group, task, new_task) for group in measured} if relative else {}
    whole, own_notes = mean_bands(selection, measured, task, selection.labels(measured), offsets)
    lines = [
        _align_at_switch(line, group.setting("bounds"), new_task)
        for group, line in zip(measured, whole, strict=True)
    ]
    longest = max(int(line.steps[-1]) for line in lines)
    last = min(steps or _steps_to_show(lines, score.sign, longest), longest)
    handles = draw_bands(axes, lines, -max(2, last / 8), last, width=1.0)
    if relative:
        axes.axhline(0, color="0.35", linewidth=0.5, zorder=1)
        unit = f" ({score.difference_unit})" if score.unit else ""
        label = f"Change in {old_name} {score.name}{unit}"
    else:
        label = f"{task_label(names_in(groups), task)} {score.label}"
    style_axes(axes, [0], printable(f"Updates since {new_name} began"), wrapped(label))
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5]))
    return Drawing(handles, error_caption(measured), notes + own_notes)


def _steps_to_show(lines: Sequence[Band], sign: int, longest: int) -> float:
    """Return the steps to show after the switch, enough to pass the bottom of each deep dip."""
    dips = []
    for line in lines:
        fall = sign * (np.interp(0, line.steps, line.mean) - line.mean)
        worst = np.where(line.steps > 0, fall, -np.inf).argmax()
        dips.append((fall[worst], int(line.steps[worst])))
    deepest, _ = max(dips)
    latest = max((step for depth, step in dips if depth > deepest / 4), default=0)
    return max(_zoom_length(longest), 2 * latest)


def having_task(groups: Sequence[Group[Any]], task: int) -> tuple[list[Group[Any]], list[Problem]]:
    """Return the configurations with a curve of `task`, and a note on any others."""
    tasks = max(len(group.setting("bounds")) - 1 for group in groups)
    if not isinstance(task, int | np.integer) or not 1 <= task <= tasks:
        raise InputError(f"task must lie between 1 and {tasks}, not {task}.")
    having = [group for group in groups if task in group.conditions["tasks_measured"]]
    if not having:
        raise CannotDraw(f"Task {task} was never evaluated in these runs.")
    left_out = len(groups) - len(having)
    text = f"{left_out} configurations are left out, with no curve of task {task}"
    return having, [note(text)] if left_out else []


def shared_bounds(groups: Sequence[Group[Any]]) -> tuple[int, ...]:
    """Return the task boundaries of the longest configuration. Others may only stop earlier."""
    bounds = {group.setting("bounds") for group in groups}
    longest = max(bounds, key=lambda own: (len(own), own[-1]))
    if any(
        own[:-1] != longest[: len(own) - 1] or own[-1] > longest[len(own) - 1] for own in bounds
    ):
        raise CannotDraw(
            "These runs switch tasks at different steps. Keep those that agree with a filter, "
            "or draw them aligned at the switch."
        )
    return longest


def _checked_new_task(groups: Sequence[Group[Metrics]], task: int, new_task: int | None) -> int:
    windows = (window for group in groups for window in group.runs[0].value.windows)
    later = sorted({new for old, new in windows if old == task})
    if not later:
        raise CannotDraw(f"No task follows task {task} in these runs, so it has no gap.")
    if new_task is not None and new_task not in later:
        choices = ", ".join(map(str, later))
        raise InputError(f"The new task must train after task {task}: {choices}, not {new_task}.")
    return new_task or later[0]


def _baselines(group: Group[Metrics], task: int, new_task: int) -> list[float]:
    """Return each run's baseline, or an empty list if any has too few evaluations in the window."""
    gaps = [run.value.windows.get((task, new_task)) for run in group.runs]
    bases = [gap.base for gap in gaps if gap is not None and gap.recovered is not None]
    return bases if len(bases) == len(gaps) else []


def _align_at_switch(line: Band, bounds: Sequence[int], new_task: int) -> Band:
    """Count the steps from the start of `new_task`, and cut off the switches around that one."""
    earlier, switch, end = bounds[new_task - 2 : new_task + 1]
    kept = (line.steps >= earlier) & (line.steps <= end)
    return replace(line, steps=line.steps[kept] - switch, mean=line.mean[kept], se=line.se[kept])


def choose_series(selection: Selection, words: str | None) -> list[str]:
    """Name the series whose names contain `words`, by default the first of each quantity."""
    every = {name: series for own in selection.probes.values() for name, series in own.items()}
    if words is None:
        firsts = {series.panel.title: name for name, series in reversed(every.items())}
        return [name for name in every if name in firsts.values()]
    chosen = [name for name in every if words.lower() in name.lower()]
    if not chosen:
        offered = "; ".join(every) or "none"
        raise InputError(f"No probe has '{words}' in its name. These runs have: {offered}.")
    return chosen


def draw_probe(axes: Axes, selection: Selection, name: str) -> Drawing:
    """Draw the series `name` for each configuration, at the places that all its seeds have."""
    candidates = selection.drawable(DISTINCT_LINES)
    found = {g: [selection.probes[run.folder].get(name) for run in g.runs] for g in candidates}
    complete = {group: list(filter(None, own)) for group, own in found.items() if all(own)}
    groups = list(complete)
    if not groups:
        raise CannotDraw(f"No configuration has {name} in all of its runs.")
    panel = complete[groups[0]][0].panel
    switches = shared_bounds(groups)[1:-1] if panel.over_steps else ()
    handles = []
    for group, label in zip(groups, selection.labels(groups), strict=True):
        runs = [series.points for series in complete[group]]
        places = sorted(set(runs[0]).intersection(*runs))
        table = np.array([[points[x] for x in places] for points in runs])
        mean, se = _mean_and_error(table, group)
        style = selection.styles[group]
        options = {"label": label, "linestyle": DASHES[style.dash]}
        handles.append(draw_curve(axes, places, mean, style.colour, 0.7, se, **options))
    x_label = "Updates (dashed: task switch)" if panel.over_steps else PATH_AXIS_LABEL
    style_axes(axes, switches, x_label, wrapped(name))
    if panel.logarithmic and axes.dataLim.ymax > 0:
        axes.set_yscale("log", nonpositive="mask")
    lacking = (selection.names[group] for group in candidates if group not in complete)
    return Drawing(handles, error_caption(groups), [note(f"{own} lacks {name}") for own in lacking])
