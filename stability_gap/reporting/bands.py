"""Mean curves with standard-error bands, and zooms on the gaps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from matplotlib.typing import ColorType

from stability_gap.analysis.pooling import Group
from stability_gap.errors import InputError
from stability_gap.metrics.curves import Curves, Steps, Values
from stability_gap.metrics.scores import ACCURACY, Score
from stability_gap.reporting.plots import dress, step_range
from stability_gap.reporting.styles import (
    DASHES,
    DISTINCT_LINES,
    MARKERS,
    LineStyle,
)

BAND: dict[str, Any] = {"alpha": 0.28, "linewidth": 0}
MAX_ZOOMS = 4
_MOST_MARKERS = 30


@dataclass(frozen=True)
class Band:
    label: str
    colour: ColorType
    end: int  # The step at which the task's training ended. From there on it is an old task.
    steps: Steps
    mean: Values
    se: Values  # Zero for a single run and among copies, which have none.
    dash: str = "solid"  # A key of `DASHES`.
    marker: str = "circle"  # A key of `MARKERS`.


def band(
    group: Group[Curves],
    task: int,
    label: str,
    colour: ColorType,
    offsets: Sequence[float] | None = None,
) -> Band:
    """Compute the mean curve and error band of one task, counted from 0.

    It has the steps at which all runs were evaluated. `offsets` are subtracted, one from each run.
    """
    curves = [run.value.task(task) for run in group.runs]
    steps = reduce(np.intersect1d, (own for own, _ in curves))
    if len(steps) < min(2, len(curves[0][0])):
        raise InputError(f"The runs of {label} were evaluated at different steps.")
    table = np.stack([values[np.isin(own, steps)] for own, values in curves])
    if offsets is not None:
        table -= np.array(offsets)[:, None]
    end = group.runs[0].value.bounds[task + 1]
    return Band(label, colour, end, steps, *mean_and_error(table, group))


def mean_and_error(table: Values, group: Group[Any]) -> tuple[Values, Values]:
    """Average a `table` that has a row for each run of `group`."""
    if len(table) == 1 or group.copies:
        return table.mean(0), np.zeros(table.shape[1])
    return table.mean(0), table.std(0, ddof=1) / np.sqrt(len(table))


def styled_band(
    group: Group[Curves],
    task: int,
    label: str,
    style: LineStyle,
    offsets: Sequence[float] | None = None,
) -> Band:
    line = band(group, task, label, style.colour, offsets)
    return replace(line, dash=style.dash, marker=style.marker)


def draw_bands(
    axes: Axes, bands: Sequence[Band], first: float, last: float, width: float
) -> list[Line2D]:
    """Draw the steps from `first` to `last`. Where evaluations are few, markers show them."""
    drawn = []
    for line in bands:
        # Sparse evaluations may miss the edges, up to which the line still runs.
        steps = np.union1d(line.steps, [math.ceil(first), math.floor(last)])
        steps = steps[(steps >= max(first, line.steps[0])) & (steps <= min(last, line.steps[-1]))]
        mean, se = (np.interp(steps, line.steps, values) for values in (line.mean, line.se))
        axes.fill_between(steps, mean - se, mean + se, color=line.colour, **BAND)
        look: dict[str, Any] = {"color": line.colour, "linestyle": DASHES[line.dash]}
        evaluated = np.isin(steps, line.steps)
        if evaluated.sum() <= _MOST_MARKERS and (np.diff(steps) > 1).any():
            look |= {"marker": MARKERS[line.marker], "markevery": evaluated, "markersize": 2.5}
        elif len(bands) > DISTINCT_LINES:  # Colours and dashes repeat.
            look |= {"marker": MARKERS[line.marker], "markevery": 0.15, "markersize": 2.5}
        drawn += axes.plot(steps, mean, linewidth=width, label=line.label, **look)
    axes.set_xlim(first, last)
    return drawn


def zoom_length(length: int) -> float:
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
    zoomed = [s for s in switches if any(line.end <= s for line in bands)][:MAX_ZOOMS]
    if not zoomed:
        main, zooms = figure.subplots(), []
    elif beside:
        main, *zooms = figure.subplots(1, 1 + len(zoomed), width_ratios=[3.4] + [1] * len(zoomed))
    else:
        grid = figure.add_gridspec(2, len(zoomed), height_ratios=[1.25, 1])
        main = figure.add_subplot(grid[0, :])
        zooms = [figure.add_subplot(grid[1, i]) for i in range(len(zoomed))]
    draw_bands(main, bands, *step_range(bounds), 0.6)
    dress(main, switches, "Updates", y_label)
    if limits or score == ACCURACY:
        main.set_ylim(*(limits or _accuracy_limits(bands, zoomed)))
    elif zoomed:
        main.set_ylim(*limits_from(bands, zoomed[0]))
    main.yaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5]))
    for axes, switch in zip(zooms, zoomed, strict=True):
        length = min(bound for bound in bounds if bound > switch) - switch
        first, last = switch - max(2, length / 25), switch + zoom_length(length)
        draw_bands(axes, [line for line in bands if line.end <= switch], first, last, 0.9)
        dress(axes, [switch], "Updates", y_label if axes is zooms[0] and not beside else "")
        axes.xaxis.set_major_locator(MaxNLocator(2 if beside else 3, integer=True, steps=[1, 2, 5]))
        axes.yaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5]))
        main.axvspan(first, last, color="0.93", linewidth=0, zorder=0)
    for axes in zooms:  # One scale for all zooms, so that depths compare.
        ranges = np.array([zoom.get_ylim() for zoom in zooms])
        axes.set_ylim(*(limits or (ranges[:, 0].min(), ranges[:, 1].max())))
    return main


def _accuracy_limits(bands: Sequence[Band], switches: Sequence[int]) -> tuple[float, float]:
    """Cut off the first rise, which would flatten the gaps."""
    if not switches:
        return 0, 100
    low = min(line.mean[line.steps >= min(switches[0] - 1, line.steps[-1])].min() for line in bands)
    return max(0, low - 3), min(100, max(line.mean.max() for line in bands) + 1)


def limits_from(bands: Sequence[Band], switch: int) -> tuple[float, float]:
    """Fit the score from `switch` on, as its first values would flatten the gaps."""
    shown = []
    for line in bands:
        since = max(int(np.searchsorted(line.steps, switch)) - 1, 0)
        shown += [(line.mean - line.se)[since:], (line.mean + line.se)[since:]]
    low, high = min(map(np.min, shown)), max(map(np.max, shown))
    margin = (high - low) / 10 or abs(high) / 100 or 1
    return low - margin, high + margin
