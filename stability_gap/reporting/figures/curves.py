"""One task's mean curves: over the whole run, and aligned at a switch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from stability_gap.analysis.collect import Problem, note
from stability_gap.analysis.pooling import Group
from stability_gap.analysis.task_names import names_in, task_label
from stability_gap.errors import InputError, printable
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.definitions import Metrics
from stability_gap.metrics.scores import ACCURACY
from stability_gap.reporting import bands
from stability_gap.reporting.figures.frame import Drawing
from stability_gap.reporting.figures.selection import CannotDraw, Selection, spread
from stability_gap.reporting.plots import dress, step_range, wrapped
from stability_gap.reporting.styles import DISTINCT_LINES


def draw_curves(axes: Axes, selection: Selection, task: int = 1) -> Drawing:
    """Draw the mean curve of `task`, counted from 1, for each configuration."""
    score = selection.score()
    groups, notes = having_task(selection.drawable(DISTINCT_LINES), task)
    bounds = shared_bounds(groups)
    lines = []
    for group, label in zip(groups, selection.labels(groups), strict=True):
        runs = selection.with_curves(group)
        lines.append(bands.styled_band(runs, task - 1, label, selection.styles[group]))
        notes += unshared_steps(runs, task, lines[-1])
    handles = bands.draw_bands(axes, lines, *step_range(bounds), width=0.7)
    dress(
        axes,
        bounds[1:-1],
        "Updates",
        wrapped(f"{task_label(names_in(groups), task)} {score.label}"),
    )
    if len(bounds) > 2:
        axes.set_xlabel("Updates (dashed: task switch)")
    if task < len(bounds) - 1:
        low, high = bands.limits_from(lines, bounds[task])
        axes.set_ylim((max(low, 0), min(high, 100.5)) if score == ACCURACY else (low, high))
    return Drawing(handles, spread(groups), notes)


def draw_switch(
    axes: Axes,
    selection: Selection,
    task: int = 1,
    new_task: int | None = None,
    steps: int | None = None,
    relative: bool = True,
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
    lines = []
    for group, label in zip(measured, selection.labels(measured), strict=True):
        runs = selection.with_curves(group)
        offsets = _baselines(group, task, new_task) if relative else None
        line = bands.styled_band(runs, task - 1, label, selection.styles[group], offsets)
        notes += unshared_steps(runs, task, line)
        lines.append(_aligned(line, group.setting("bounds"), new_task))
    longest = max(int(line.steps[-1]) for line in lines)
    last = min(steps or _whole_dip(lines, score.sign, longest), longest)
    handles = bands.draw_bands(axes, lines, -max(2, last / 8), last, width=1.0)
    if relative:
        axes.axhline(0, color="0.35", linewidth=0.5, zorder=1)
        unit = f" ({score.difference_unit})" if score.unit else ""
        label = f"Change in {old_name} {score.name}{unit}"
    else:
        label = f"{task_label(names_in(groups), task)} {score.label}"
    dress(axes, [0], printable(f"Updates since {new_name} began"), wrapped(label))
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5]))
    return Drawing(handles, spread(measured), notes)


def _whole_dip(lines: Sequence[bands.Band], sign: int, longest: int) -> float:
    """Return the steps to show after the switch, enough to pass the bottom of each deep dip."""
    dips = []
    for line in lines:
        fall = sign * (np.interp(0, line.steps, line.mean) - line.mean)
        worst = np.where(line.steps > 0, fall, -np.inf).argmax()
        dips.append((fall[worst], int(line.steps[worst])))
    deepest, _ = max(dips)
    latest = max((step for depth, step in dips if depth > deepest / 4), default=0)
    return max(bands.zoom_length(longest), 2 * latest)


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
    """Return the bounds of the longest of configurations that switch at the same steps."""
    bounds = {group.setting("bounds") for group in groups}
    if len({own[:-1] for own in bounds}) > 1:
        raise CannotDraw(
            "These runs switch tasks at different steps. Keep those that agree with a filter, "
            "or draw them aligned at the switch."
        )
    return max(bounds)


def unshared_steps(group: Group[Curves], task: int, line: bands.Band) -> list[Problem]:
    """Note the evaluations that `line` lacks, because only some of the seeds have them."""
    every = np.unique(np.concatenate([run.value.task(task - 1)[0] for run in group.runs]))
    lost = len(every) - len(line.steps)
    text = f"{line.label}: {lost} of {len(every)} steps are left out, as some seeds lack them"
    return [note(text)] if lost else []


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
    """Return each run's baseline, or none unless all were evaluated enough in this window."""
    gaps = [run.value.windows.get((task, new_task)) for run in group.runs]
    bases = [gap.base for gap in gaps if gap is not None and gap.recovered is not None]
    return bases if len(bases) == len(gaps) else []


def _aligned(line: bands.Band, bounds: Sequence[int], new_task: int) -> bands.Band:
    """Count the steps from the start of `new_task`, and cut off the switches around that one."""
    earlier, switch, end = bounds[new_task - 2 : new_task + 1]
    kept = (line.steps >= earlier) & (line.steps <= end)
    return replace(line, steps=line.steps[kept] - switch, mean=line.mean[kept], se=line.se[kept])
