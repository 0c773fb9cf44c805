"""Lay configurations out as a grid of their settings, one in each cell."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stability_gap.analysis.filters import setting_name
from stability_gap.analysis.pooling import Group, differing, value_order, varying
from stability_gap.errors import InputError, suggest

Keys = tuple[str, ...]
Place = tuple[Any, ...]  # A value for each key of an axis.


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


def find_grid(groups: Sequence[Group[Any]], x: Keys = (), y: Keys = ()) -> Grid | None:
    """Return the fullest grid with these axes. An open one gets a setting, or all that are left.

    With both open, only a grid of 2 by 2 or more that is over half full counts.
    """
    x, y = _checked(groups, x), _checked(groups, y)
    if set(x) & set(y):
        raise InputError(f"{min(set(x) & set(y))} cannot be on both axes of a heat map.")
    keys = [key for key in varying(groups, differing(groups)) if key not in (*x, *y)]
    grids = []
    for own_x in [x] if x else _choices(keys) if y else [(key,) for key in keys]:
        for own_y in [y] if y else _choices([key for key in keys if key not in own_x]):
            grids.append(Grid(own_x, own_y, groups))
    sound = [grid for grid in grids if len(grid.cells) == len(groups)]
    if not (x or y):
        sound = [g for g in sound if len(g.rows) > 1 and len(g.columns) > 1 and g.filled > 0.5]
    elif not sound:
        raise InputError(_why_shared(grids[-1]))
    return max(sound, key=_merit, default=None)


def _place(group: Group[Any], keys: Keys) -> Place:
    return tuple(group.setting(key) for key in keys)


def _choices(keys: Sequence[str]) -> list[Keys]:
    return [*((key,) for key in keys), tuple(keys)]


def _merit(grid: Grid) -> tuple[float, int, int]:
    """Prefer a full grid, then plain axes, then a narrow one, which suits a column of text."""
    return grid.filled, -len(grid.x + grid.y), -len(grid.columns)


def _checked(groups: Sequence[Group[Any]], keys: Keys) -> Keys:
    known = {key: None for group in groups for key in group.known}
    for key in keys:
        if setting_name(key, known) not in known:
            raise InputError(f"No run has a setting '{key}'. {suggest(key, known)}")
    return tuple(setting_name(key, known) for key in keys)


def _why_shared(grid: Grid) -> str:
    cells = grid.cells
    lost = next(group for group in grid.groups if group not in cells.values())
    pair = [lost, cells[_place(lost, grid.y), _place(lost, grid.x)]]
    conditions = [key for key, value in lost.conditions.items() if pair[1].conditions[key] != value]
    return (
        "Several configurations would share a cell of the heat map, and they are never averaged. "
        f"They differ in {', '.join(varying(pair, grid.other_keys) or conditions)}: keep one value "
        "with a filter, or add the setting to an axis."
    )
