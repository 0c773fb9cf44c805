"""Lay configurations out as a grid of their settings, and colour each cell by a metric."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes

from stability_gap.analysis.collect import note
from stability_gap.analysis.default_metrics import is_defined
from stability_gap.analysis.filters import setting_name
from stability_gap.analysis.pooling import Group, differing, estimate, value_order, varying
from stability_gap.analysis.ranking import is_bound
from stability_gap.config.identity import show
from stability_gap.errors import InputError, printable, suggest
from stability_gap.metrics.definitions import Metrics, direction, heading
from stability_gap.reporting.figures.frame import Drawing, metric_label
from stability_gap.reporting.figures.selection import CannotDraw, Selection
from stability_gap.reporting.names import spell_settings
from stability_gap.reporting.plots import AS_TEXT, FONT
from stability_gap.reporting.summary_table import decimals_of
from stability_gap.reporting.tables import Number

Keys = tuple[str, ...]
Place = tuple[Any, ...]  # A value for each key of an axis.
_MOST_ROWS = 40  # As many as fill a page.
_ROW_HEIGHT = 0.2  # Inches.
_MARGINS = 1.1  # Inches.
_DIGIT_WIDTH = 0.64 * (FONT - 2) / 72  # Inches.


@dataclass(frozen=True)
class Grid:
    x: Keys
    y: Keys
    groups: Sequence[Group[Any]]

    @property
    def columns(self) -> list[Place]:
        return sorted({_place(group, self.x) for group in self.groups}, key=value_order)

    @property
    def rows(self) -> list[Place]:
        return sorted({_place(group, self.y) for group in self.groups}, key=value_order)

    @property
    def cells(self) -> dict[tuple[Place, Place], Group[Any]]:
        """The configuration in each row and column that has one."""
        return {(_place(g, self.y), _place(g, self.x)): g for g in self.groups}

    @property
    def filled(self) -> float:
        """The share of its cells that hold a configuration."""
        return len(self.cells) / (len(self.rows) * len(self.columns))

    @property
    def other_keys(self) -> list[str]:
        """The settings that differ, but are on neither axis."""
        keys = varying(self.groups, differing(self.groups))
        return [key for key in keys if key not in (*self.x, *self.y)]


def _find_grid(groups: Sequence[Group[Any]], x: Keys, y: Keys) -> Grid:
    """Return the fullest grid with these axes, or raise `CannotDraw`.

    An axis that is not given gets one of the other settings, or all of them. If neither is given,
    the grid must be at least 2 by 2 and more than half full.
    """
    x = _checked_keys(groups, x)
    y = _checked_keys(groups, y)
    if set(x) & set(y):
        raise InputError(f"{min(set(x) & set(y))} cannot be on both axes of a heat map.")
    keys = [key for key in varying(groups, differing(groups)) if key not in (*x, *y)]
    grids = []
    for x_keys in [x] if x else _axis_choices(keys) if y else [(key,) for key in keys]:
        for y_keys in [y] if y else _axis_choices([key for key in keys if key not in x_keys]):
            grids.append(Grid(x_keys, y_keys, groups))
    valid = [grid for grid in grids if len(grid.cells) == len(groups)]
    if not (x or y):
        valid = [g for g in valid if len(g.rows) > 1 and len(g.columns) > 1 and g.filled > 0.5]
    elif not valid:
        raise InputError(_shared_cell_message(grids[-1]))
    if not valid:
        raise CannotDraw("These configurations form no grid. To draw one anyway, name its axes.")
    grid = max(valid, key=_preference)
    if (longest := max(len(grid.rows), len(grid.columns))) > _MOST_ROWS:
        raise CannotDraw(
            f"A heat map takes {_MOST_ROWS} rows or columns, not {longest}. "
            "Keep fewer configurations with a filter."
        )
    return grid


def _place(group: Group[Any], keys: Keys) -> Place:
    return tuple(group.setting(key) for key in keys)


def _axis_choices(keys: Sequence[str]) -> list[Keys]:
    return [*((key,) for key in keys), tuple(keys)]


def _preference(grid: Grid) -> tuple[float, int, int]:
    """Prefer a full grid, then few settings per axis, then few columns."""
    return grid.filled, -len(grid.x + grid.y), -len(grid.columns)


def _checked_keys(groups: Sequence[Group[Any]], keys: Keys) -> Keys:
    known = {key: None for group in groups for key in group.known}
    for key in keys:
        if setting_name(key, known) not in known:
            raise InputError(f"No run has a setting '{key}'. {suggest(key, known)}")
    return tuple(setting_name(key, known) for key in keys)


def _shared_cell_message(grid: Grid) -> str:
    cells = grid.cells
    lost = next(group for group in grid.groups if group not in cells.values())
    pair = [lost, cells[_place(lost, grid.y), _place(lost, grid.x)]]
    conditions = [key for key, value in lost.conditions.items() if pair[1].conditions[key] != value]
    return (
        "Several configurations would share a cell of the heat map, and they are never averaged. "
        f"They differ in {', '.join(varying(pair, grid.other_keys) or conditions)}: keep one value "
        "with a filter, or add the setting to an axis."
    )


def draw_heatmap(axes: Axes, selection: Selection, metric: str | None, x: Keys, y: Keys) -> Drawing:
    """Colour a cell per configuration by `metric`: by default depth, or ACC if there is none."""
    score = selection.score()
    groups = selection.summary.groups
    grid = _find_grid(groups, x, y)
    metric = metric or ("depth" if is_defined(groups, "depth") else "ACC")
    if not is_defined(groups, metric):
        raise CannotDraw(f"{heading(metric, score)} is undefined for all of these runs.")
    rows = grid.rows
    columns = grid.columns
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
        colour = "white" if dark else "black"
        centre = (column + 0.5, row + 0.5)
        axes.text(*centre, text, color=colour, size=FONT - 2, ha="center", va="center")
    if grid.other_keys:
        notes.append(f"the cells of the heat map also differ in {', '.join(grid.other_keys)}")
    if any(group.faults for group in groups):
        notes.append("in the heat map, * marks a configuration with a flagged run")
    height = _MARGINS + max(1.0, _ROW_HEIGHT * len(rows))
    return Drawing(notes=[note(text) for text in notes], height=height)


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
        text = spell_settings(group, keys, grid.groups)
    return textwrap.fill(printable(text), 28)
