"""What a probe measured, as a mean curve per configuration."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from stability_gap.analysis.collect import note
from stability_gap.errors import InputError
from stability_gap.reporting import bands
from stability_gap.reporting.figures.curves import shared_bounds
from stability_gap.reporting.figures.frame import Drawing
from stability_gap.reporting.figures.selection import CannotDraw, Selection, spread
from stability_gap.reporting.panels import ALONG
from stability_gap.reporting.plots import dress, wrapped
from stability_gap.reporting.styles import DASHES, DISTINCT_LINES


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
        mean, se = bands.mean_and_error(table, group)
        style = selection.styles[group]
        axes.fill_between(places, mean - se, mean + se, color=style.colour, **bands.BAND)
        look: dict[str, Any] = {"color": style.colour, "linestyle": DASHES[style.dash]}
        handles += axes.plot(places, mean, linewidth=0.7, label=label, **look)
    x_label = "Updates (dashed: task switch)" if panel.over_steps else ALONG
    dress(axes, switches, x_label, wrapped(name))
    if panel.logarithmic and axes.dataLim.ymax > 0:
        axes.set_yscale("log", nonpositive="mask")
    lacking = (selection.names[group] for group in candidates if group not in complete)
    return Drawing(handles, spread(groups), [note(f"{own} lacks {name}") for own in lacking])
