"""One metric against another, such as the depth of the gap against the final accuracy."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from stability_gap.analysis.collect import note
from stability_gap.analysis.default_metrics import is_defined
from stability_gap.analysis.pooling import Group, estimate
from stability_gap.analysis.ranking import is_bound
from stability_gap.metrics.definitions import Metrics, heading
from stability_gap.reporting.figures.frame import Drawing, metric_label
from stability_gap.reporting.figures.selection import CannotDraw, Selection, error_caption
from stability_gap.reporting.plots import FONT, style_axes
from stability_gap.reporting.styles import (
    DISTINCT_POINTS,
    MARKERS,
    PALETTE,
    LineStyle,
    family,
    line_styles,
)

_MARKER_SIZE = 5.5
_BARS: dict[str, Any] = {"linewidth": 0.6, "alpha": 0.6}  # Faint, so that the markers stand out.
_PLAIN = "plain"


def draw_tradeoff(
    axes: Axes, selection: Selection, metric: str = "depth", against: str = "ACC"
) -> Drawing:
    """Draw a point per configuration, with bars of one standard error each way."""
    score = selection.score()
    summary = selection.summary
    candidates = selection.drawable(DISTINCT_POINTS)
    groups = [g for g in candidates if estimate(g, metric).n and estimate(g, against).n]
    for name in (metric, against):
        if not is_defined(candidates, name):
            raise CannotDraw(f"{heading(name, score)} is undefined for all of these runs.")
    both = f"{heading(metric, score)} and {heading(against, score)}"
    if not groups:
        raise CannotDraw(f"No configuration has both {both}.")
    notes = [
        note(f"{selection.names[group]} is left out, as it does not have both {both}")
        for group in candidates
        if group not in groups
    ]
    labels = selection.labels(groups)
    styles, key = _crossed_styles(groups, labels) or ([selection.styles[g] for g in groups], [])
    points: list[Artist] = []
    for group, label, style in zip(groups, labels, styles, strict=True):
        x = estimate(group, against)
        y = estimate(group, metric)
        x_error, y_error = (None if math.isnan(e.se) else e.se for e in (x, y))
        axes.errorbar(x.mean, y.mean, y_error, x_error, "none", color=style.colour, **_BARS)
        points.append(axes.add_line(_point([x.mean], [y.mean], style, label)))
        for name, arrow in ((against, "→"), (metric, "↑")):
            if is_bound(group.runs, name):
                axes.text(x.mean, y.mean, f" {arrow}", color=style.colour, size=FONT, va="bottom")
    axes.autoscale_view()
    axes.margins(0.08)
    axes.ticklabel_format(useOffset=False)
    style_axes(axes, x=metric_label(against, summary, 50), y=metric_label(metric, summary))
    has_bounds = any(is_bound(g.runs, name) for g in groups for name in (metric, against))
    title = error_caption(groups) + ("\nAn arrow marks a lower bound" if has_bounds else "")
    return Drawing(key or points, title, notes)


def _point(x: Sequence[float], y: Sequence[float], style: LineStyle, label: str) -> Line2D:
    return Line2D(
        x,
        y,
        linestyle="none",
        marker=MARKERS[style.marker],
        markersize=_MARKER_SIZE,
        markeredgewidth=0,
        color=style.colour,
        label=label,
        zorder=3,
    )


def _crossed_styles(
    groups: Sequence[Group[Metrics]], labels: Sequence[str]
) -> tuple[list[LineStyle], list[Artist]] | None:
    """Style points by optimizer (colour) and by the rest of their label (marker).

    Returns the styles and a legend of the colours and markers. Returns None if the configurations
    can each have a colour, or if that legend would be no shorter than one entry for each.
    """
    families = [family(group) for group in groups]
    pairs = list(zip(families, labels, strict=True))
    if not all(f"{label} ".startswith(f"{name} ") for name, label in pairs):
        return None
    rests = [label.removeprefix(name).strip() or _PLAIN for name, label in pairs]
    firsts = {name: groups[families.index(name)] for name in families}
    ordered = sorted(set(rests), key=lambda rest: (rest != _PLAIN, rest))
    markers = dict(zip(ordered, MARKERS, strict=False))
    enough = len(firsts) <= len(PALETTE) and markers.keys() == set(rests)
    if not enough or len(groups) <= max(len(PALETTE), len(firsts) + len(markers)):
        return None
    usual = line_styles(list(firsts.values()))
    colours = {name: style.colour for name, style in zip(firsts, usual, strict=True)}
    styles = [
        LineStyle(colours[name], "solid", markers[rest])
        for name, rest in zip(families, rests, strict=True)
    ]
    key: list[Artist] = [Patch(color=colour, label=name) for name, colour in colours.items()]
    key += [_point([], [], LineStyle("0.35", "solid", m), rest) for rest, m in markers.items()]
    return styles, key
