"""The one figure of a diagnosis: its curves, each arm's share of the gap, and the layers."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, MultipleLocator, PercentFormatter

from stability_gap.errors import printable
from stability_gap.metrics.scores import Score
from stability_gap.reporting.figures.frame import legend_above
from stability_gap.reporting.plots import AS_TEXT, FONT, draw_curve, new_figure, save, style_axes
from stability_gap.reporting.styles import PALETTE
from stability_gap.runs.diagnoses import DiagnosisRecord, Estimate

_MAIN, _OTHER, _REMEDY, _GREY = PALETTE[4], PALETTE[1], PALETTE[2], "0.6"
_CURVES_HEIGHT = 2.6  # Inches, with the title and the legend.
_BAR_HEIGHT = 0.2
_LEAST_SHARE = -0.5  # An arm can deepen the gap many times over.
_MOST_LAYERS = 10
_LABEL_WIDTH = 42  # Characters.


def headline(record: DiagnosisRecord) -> str:
    if record["cause"] == "none":
        size = f"{record['tolerance']:.3g} {Score(**record['score']).difference_unit}".rstrip()
        return f"No gap of {size} or more beyond the control's"
    also = f" (also: {', '.join(record['also'])})" if record["also"] else ""
    return f"Cause: {record['cause']}{also}"


def save_diagnosis(record: DiagnosisRecord, path: Path) -> None:
    save(plot_diagnosis(record), path)


def plot_diagnosis(record: DiagnosisRecord) -> Figure:
    """Draw both tasks' mean curves and, below them, the arms and the layers if there are any."""
    bars = max(len(record["arms"]) - 2, min(len(record["layers"]), _MOST_LAYERS))
    heights = [_CURVES_HEIGHT, 0.8 + _BAR_HEIGHT * bars][: 2 if bars else 1]
    figure = new_figure(sum(heights) + 0.3)
    figure.suptitle(printable(headline(record)), fontsize=FONT + 2, **AS_TEXT)
    top, *below = figure.subfigures(len(heights), squeeze=False, height_ratios=heights).flat
    old, new = top.subplots(1, 2)
    _draw_curves(new, record, "new")
    legend_above(top, _draw_curves(old, record, "old"), f"Means of {record['orders']} data orders")
    for area in below:
        arms, *layers = area.subplots(1, 1 + bool(record["layers"]), squeeze=False).flat
        _draw_shares(arms, record)
        for axes in layers:
            _draw_layers(axes, record)
    return figure


def _draw_curves(axes: Axes, record: DiagnosisRecord, task: str) -> list[Line2D]:
    """Draw the control, plain training, the arms that test the main cause, and the remedy."""
    control, plain, *others = record["arms"]
    looks = [(control, _GREY, "-"), (plain, "black", "-")]
    of_cause = [arm for arm in others if arm["cause"] == record["cause"]]
    looks += [(arm, _MAIN, dash) for arm, dash in zip(of_cause, ("--", ":", "-."), strict=False)]
    lines = []
    for arm, colour, dash in looks:
        if arm["curves"]:
            steps = np.array(arm["curves"]["steps"]) / arm["stretch"]
            values = np.array(dict(arm["curves"])[task], float)
            label = arm["label"] + (f" (updates / {arm['stretch']})" if arm["stretch"] > 1 else "")
            lines.append(draw_curve(axes, steps, values, colour, 1, linestyle=dash, label=label))
    if remedy := record["remedy"]:
        curves = remedy["remedied"]["curves"]
        values = np.array(dict(curves)[task], float)
        label = f"remedy: {remedy['label']}"
        lines.append(draw_curve(axes, curves["steps"], values, _REMEDY, 1.4, label=label))
    y_label = f"{task.capitalize()} task's {Score(**record['score']).label}"
    style_axes(axes, x="Updates since the switch", y=printable(y_label))
    axes.set_xlim(0, record["steps"])
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5]))
    return lines


def _draw_shares(axes: Axes, record: DiagnosisRecord) -> None:
    arms = record["arms"][2:]
    colours = dict.fromkeys(record["also"], _OTHER) | {record["cause"]: _MAIN}
    remarks = {"reproduces": " (reproduces)"}
    shares = {arm["label"] + remarks.get(arm["effect"] or "", ""): arm["share"] for arm in arms}
    _draw_bars(axes, shares, [colours.get(arm["cause"] or "", _GREY) for arm in arms])
    axes.set_xlim(max(min(axes.get_xlim()[0], 0), _LEAST_SHARE), 1.05)
    for row, share in enumerate(shares.values()):
        if share and share["mean"] < _LEAST_SHARE:
            axes.text(0, row, f" ← {share['mean']:.0%}", size=FONT - 1, va="center")
    axes.xaxis.set_major_locator(MultipleLocator(0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("Share of the gap removed, with 95%\ninterval. Shares do not add up")


def _draw_layers(axes: Axes, record: DiagnosisRecord) -> None:
    """Draw the layers with the largest parts, in the model's order."""
    layers = record["layers"]
    largest = sorted(layers, key=lambda layer: -abs(layer["rise"]["mean"]))[:_MOST_LAYERS]
    rises = {layer["name"]: layer["rise"] for layer in layers if layer in largest}
    _draw_bars(axes, rises, [PALETTE[0]] * len(rises))
    axes.set_ylabel("Layer")
    which = "by layer" if len(rises) == len(layers) else f"in {len(rises)} of {len(layers)} layers"
    axes.set_xlabel(f"Rise of the old training loss\n{which}")


def _draw_bars(axes: Axes, sizes: Mapping[str, Estimate | None], colours: Sequence[str]) -> None:
    for row, (size, colour) in enumerate(zip(sizes.values(), colours, strict=True)):
        if size is None:
            axes.text(0, row, " learns too little to count", size=FONT - 1, va="center")
        else:
            axes.barh(row, size["mean"], 0.7, color=colour)
            axes.hlines(row, size["low"], size["high"], color="black", linewidth=0.8)
    style_axes(axes)
    axes.grid(False)
    axes.axvline(0, color="0.35", linewidth=0.5)
    labels = [textwrap.fill(printable(label), _LABEL_WIDTH) for label in sizes]
    axes.set_yticks(range(len(labels)), labels, **AS_TEXT)
    axes.set_ylim(max(len(labels), 1) - 0.5, -0.5)
