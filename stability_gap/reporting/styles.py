"""The colour, dash and marker of each configuration, in figures and on the HTML page."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from matplotlib.typing import ColorType

from stability_gap.analysis.pooling import Group

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#000000")
OPTIMIZER_COLOURS = dict(zip(("sgd", "nag", "adagrad", "rmsprop", "adam"), PALETTE, strict=False))
# Plotly's names, each with Matplotlib's.
DASHES = {"solid": "-", "dash": "--", "dot": ":", "dashdot": "-."}
MARKERS = {
    "circle": "o",
    "square": "s",
    "triangle-up": "^",
    "diamond": "D",
    "triangle-down": "v",
    "cross": "P",
    "x": "X",
    "star": "*",
    "triangle-left": "<",
    "pentagon": "p",
    "triangle-right": ">",
}
DISTINCT_LINES = len(PALETTE) * len(DASHES)  # With more, only markers tell some lines apart.
DISTINCT_POINTS = len(PALETTE) * len(MARKERS)


@dataclass(frozen=True)
class LineStyle:
    colour: ColorType  # Such as "#0072B2".
    dash: str = "solid"  # A key of `DASHES`.
    marker: str = "circle"  # A key of `MARKERS`.


def line_styles(groups: Sequence[Group[Any]]) -> list[LineStyle]:
    """Return a style per configuration. The first one of each optimizer has its usual colour.

    Up to 7 configurations all differ in colour, up to 28 in colour or dash, and up to 77 in colour
    or marker. Above 7, those of one optimizer or name share a colour if there are dashes enough.
    """
    families = [family(group) for group in groups]
    sizes = Counter(families)
    usual = {name: PALETTE.index(c) for name, c in OPTIMIZER_COLOURS.items() if name in sizes}
    spare = (number for number in count() if number not in usual.values())
    if len(sizes) <= len(PALETTE) < len(groups) and max(sizes.values()) <= len(DASHES):
        first = {name: usual[name] if name in usual else next(spare) for name in sizes}
        numbers = [
            first[name] + len(PALETTE) * families[:i].count(name) for i, name in enumerate(families)
        ]
    else:
        numbers = [
            usual[name] if name in usual and name not in families[:i] else next(spare)
            for i, name in enumerate(families)
        ]
    return [_style(number) for number in numbers]


def family(group: Group[Any]) -> str:
    """Return the name of a configuration from outside, or the optimizer of one of ours."""
    return str(group.setting("name") or group.setting("optimizer"))


def _style(number: int) -> LineStyle:
    """Count through the colours first, and then the dashes. The markers run alongside."""
    round_number, colour = divmod(number, len(PALETTE))
    dash = list(DASHES)[round_number % len(DASHES)]
    marker = list(MARKERS)[number % len(MARKERS)]
    return LineStyle(PALETTE[colour], dash, marker)
