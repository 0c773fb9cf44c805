"""One metric against another, such as the depth of the gap against the final accuracy."""

import math
from typing import Any

from matplotlib.axes import Axes

from stability_gap.analysis.collect import note
from stability_gap.analysis.default_metrics import is_defined
from stability_gap.analysis.pooling import estimate
from stability_gap.analysis.ranking import is_bound
from stability_gap.metrics.definitions import heading
from stability_gap.reporting.figures.frame import Drawing, metric_label
from stability_gap.reporting.figures.selection import CannotDraw, Selection, error_caption
from stability_gap.reporting.plots import FONT, style_axes
from stability_gap.reporting.styles import DISTINCT_POINTS, MARKERS

_POINTS: dict[str, Any] = {"markersize": 5.5, "markeredgewidth": 0, "zorder": 3}
_BARS: dict[str, Any] = {"linewidth": 0.6, "alpha": 0.6}  # Faint, so that the markers stand out.


def draw_tradeoff(axes: Axes, selection: Selection, metric: str, against: str) -> Drawing:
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
    points = []
    for group, label in zip(groups, selection.labels(groups), strict=True):
        style = selection.styles[group]
        x = estimate(group, against)
        y = estimate(group, metric)
        x_error, y_error = (None if math.isnan(e.se) else e.se for e in (x, y))
        axes.errorbar(x.mean, y.mean, y_error, x_error, "none", color=style.colour, **_BARS)
        marker = MARKERS[style.marker]
        points += axes.plot(x.mean, y.mean, marker, color=style.colour, label=label, **_POINTS)
        for name, arrow in ((against, "→"), (metric, "↑")):
            if is_bound(group.runs, name):
                axes.text(x.mean, y.mean, f" {arrow}", color=style.colour, size=FONT, va="bottom")
    axes.margins(0.08)
    axes.ticklabel_format(useOffset=False)
    style_axes(axes, x=metric_label(against, summary, 50), y=metric_label(metric, summary))
    has_bounds = any(is_bound(g.runs, name) for g in groups for name in (metric, against))
    title = error_caption(groups) + ("\nAn arrow marks a lower bound" if has_bounds else "")
    return Drawing(points, title, notes)
