"""One metric over a grid of settings."""

import math
import textwrap
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes

from stability_gap.analysis.collect import note
from stability_gap.analysis.default_metrics import is_defined
from stability_gap.analysis.grids import Grid, Keys, Place, find_grid
from stability_gap.analysis.pooling import Group, estimate
from stability_gap.analysis.ranking import is_bound
from stability_gap.config.identity import show
from stability_gap.errors import printable
from stability_gap.metrics.definitions import Metrics, direction, heading
from stability_gap.reporting.figures.frame import Drawing, metric_label
from stability_gap.reporting.figures.selection import CannotDraw, Selection
from stability_gap.reporting.names import spell
from stability_gap.reporting.plots import AS_TEXT, FONT
from stability_gap.reporting.summary_table import decimals_of
from stability_gap.reporting.tables import Number

_MOST_ROWS = 40  # As many as fill a page.
_ROW_HEIGHT, _MARGINS = 0.2, 1.1  # Inches.
_DIGIT_WIDTH = 0.64 * (FONT - 2) / 72  # Inches.


def draw_heatmap(
    axes: Axes, selection: Selection, metric: str | None = None, x: Keys = (), y: Keys = ()
) -> Drawing:
    """Colour a cell per configuration by its mean, by default of depth, or without that of ACC."""
    score, groups = selection.score(), selection.summary.groups
    grid = _grid(groups, x, y)
    metric = metric or ("depth" if is_defined(groups, "depth") else "ACC")
    if not is_defined(groups, metric):
        raise CannotDraw(f"{heading(metric, score)} is undefined for all of these runs.")
    rows, columns = grid.rows, grid.columns
    cells = {(rows.index(r), columns.index(c)): group for (r, c), group in grid.cells.items()}
    means = np.full((len(rows), len(columns)), np.nan)
    for place, group in cells.items():
        means[place] = estimate(group, metric).mean

    colours = matplotlib.colormaps["viridis_r" if direction(metric, score) < 0 else "viridis"]
    mesh = axes.pcolormesh(means, cmap=colours, edgecolors="white", linewidth=0.5)
    bar = axes.figure.colorbar(mesh, ax=axes, location="top", aspect=30, fraction=0.1, pad=0.03)
    bar.set_label(metric_label(metric, selection.summary), fontsize=FONT, **AS_TEXT)
    bar.ax.tick_params(labelsize=FONT - 1, length=2.5)
    cell_width = _label_axes(axes, grid)

    digits = decimals_of(groups, metric)
    texts = {place: _cell_text(group, metric, digits) for place, group in cells.items()}
    notes = []
    if max(map(len, texts.values())) * _DIGIT_WIDTH > cell_width:
        texts = {place: "*" for place, group in cells.items() if group.faults}
        notes.append("the cells of the heat map are too narrow for their numbers; make it wider")
    for (row, column), text in texts.items():
        mean = means[row, column]
        red, green, blue, _ = colours(mesh.norm(mean))
        dark = not math.isnan(mean) and 0.3 * red + 0.59 * green + 0.11 * blue < 0.5
        ink = "white" if dark else "black"
        axes.text(column + 0.5, row + 0.5, text, color=ink, size=FONT - 2, ha="center", va="center")
    if grid.other_keys:
        notes.append(f"the cells of the heat map also differ in {', '.join(grid.other_keys)}")
    if any(group.faults for group in groups):
        notes.append("in the heat map, * marks a configuration with a flagged run")
    height = _MARGINS + max(1.0, _ROW_HEIGHT * len(rows))
    return Drawing(notes=[note(text) for text in notes], height=height)


def _grid(groups: Sequence[Group[Metrics]], x: Keys, y: Keys) -> Grid:
    grid = find_grid(groups, x, y)
    if grid is None:
        raise CannotDraw("These configurations form no grid. To draw one anyway, name its axes.")
    if (longest := max(len(grid.rows), len(grid.columns))) > _MOST_ROWS:
        raise CannotDraw(
            f"A heat map takes {_MOST_ROWS} rows or columns, not {longest}. "
            "Keep fewer configurations with a filter."
        )
    return grid


def _cell_text(group: Group[Metrics], metric: str, digits: int) -> str:
    bound = "≥" if is_bound(group.runs, metric) else ""
    mean = Number(estimate(group, metric).mean, decimals=digits).text()
    return bound + mean + ("*" if group.faults else "")


def _label_axes(axes: Axes, grid: Grid) -> float:
    """Label the rows and columns, and return the inches that are left for a cell's width."""
    in_row = {row: group for (row, _), group in grid.cells.items()}
    in_column = {column: group for (_, column), group in grid.cells.items()}
    rows = [_tick(grid.y, row, in_row[row], grid) for row in grid.rows]
    columns = [_tick(grid.x, column, in_column[column], grid) for column in grid.columns]
    for axis, keys, labels in ((axes.yaxis, grid.y, rows), (axes.xaxis, grid.x, columns)):
        axis.set_ticks(np.arange(len(labels)) + 0.5, labels, **AS_TEXT)
        axis.set_label_text(keys[0] if len(keys) == 1 else "", fontsize=FONT, **AS_TEXT)
    axes.tick_params(labelsize=FONT - 1, length=0)
    axes.set_ylim(len(rows), 0)
    axes.spines[:].set_visible(False)
    axes.grid(False)
    axes.figure.figure.draw_without_rendering()
    cell_width = axes.get_window_extent().width / len(columns)
    if any(label.get_window_extent().width > 0.95 * cell_width for label in axes.get_xticklabels()):
        for label in axes.get_xticklabels():
            label.set(rotation=45, ha="right", rotation_mode="anchor")
    return cell_width / axes.figure.dpi


def _tick(keys: Keys, place: Place, group: Group[Metrics], grid: Grid) -> str:
    if len(keys) == 1:
        text = "not set" if place[0] is None else show(place[0])
    else:
        text = spell(group, keys, grid.groups)
    return textwrap.fill(printable(text), 28)
