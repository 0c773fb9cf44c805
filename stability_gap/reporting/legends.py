"""Legends that fit their figure, and in which a user's words stay text."""

import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.legend import Legend

from stability_gap.errors import printable
from stability_gap.reporting.plots import FONT, label_as_text

_LOOK: dict[str, Any] = {
    "fontsize": FONT - 1,
    "title_fontsize": FONT - 1,
    "handlelength": 2.4,
    "handletextpad": 0.5,
    "columnspacing": 1.2,
    "labelspacing": 0.3,
}
_MOST_COLUMNS = 6


def legend_inside(axes: Axes, handles: Sequence[Artist], title: str = "") -> Legend:
    labels = [printable(str(handle.get_label())) for handle in handles]
    return _legend(axes, handles, labels, title, loc="best", edgecolor="none")


def legend_above(figure: Figure | SubFigure, handles: Sequence[Artist], title: str = "") -> Legend:
    """Put a legend above the axes in as few rows as fit, and break labels that are too long."""
    labels = [printable(str(handle.get_label())) for handle in handles]
    columns, characters = min(len(labels), _MOST_COLUMNS), max(map(len, labels))
    while True:
        lines = [textwrap.fill(label, max(characters, 1)) for label in labels]
        legend = _legend(
            figure, handles, lines, title, loc="outside upper center", ncols=columns, frameon=False
        )
        share = legend.get_window_extent().width / (0.98 * figure.bbox.width)
        if share <= 1 or (columns == 1 and characters <= 10):
            return legend
        legend.remove()
        if columns > 1:
            columns -= 1
        else:
            characters = int(characters / share) - 1


def _legend(
    parent: Axes | Figure | SubFigure,
    handles: Sequence[Artist],
    labels: Sequence[str],
    title: str,
    **look: Any,
) -> Legend:
    legend = parent.legend(handles, ["-"] * len(handles), title=title, **_LOOK, **look)
    label_as_text(legend, labels)
    for line in legend.get_lines():
        line.set_linewidth(1.4)
    return legend
