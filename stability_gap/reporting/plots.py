"""The look of all figures, and the plot of one run."""

import io
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.typing import ColorType
from numpy.typing import ArrayLike

from stability_gap.errors import printable
from stability_gap.metrics.controls import control_values
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.scores import ACCURACY
from stability_gap.reporting.probe_panels import (
    GUARD,
    INTERVENTIONS,
    PATH_AXIS_LABEL,
    ProbePanel,
    probe_panels,
)
from stability_gap.runs.csv_files import Readings
from stability_gap.utils.files import write_outputs

# Tasks take Paul Tol's muted colours, so that none looks like an optimizer.
TASK_COLOURS = ("#332288", "#44AA99", "#999933", "#882255", "#88CCEE", "#CC6677", "#117733")
PAGE_WIDTH = 7.0  # Inches: the text width of a two-column paper.
COLUMN_WIDTH = 3.3  # Inches: one of its columns.
FONT = 8
AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # For a user's words.
_LABEL_WIDTH = 25  # Characters that fit along the side of a panel.


def new_figure(height: float, width: float = PAGE_WIDTH) -> Figure:
    """Make a figure without pyplot, so with no window and no global state."""
    return Figure(figsize=(width, height), layout="constrained")


def task_colours(tasks: int) -> Sequence[ColorType]:
    if tasks <= len(TASK_COLOURS):
        return TASK_COLOURS[:tasks]
    return [matplotlib.colormaps["viridis"](x) for x in np.linspace(0, 0.95, tasks)]


def style_axes(axes: Axes, switches: Sequence[int] = (), x: str = "", y: str = "") -> None:
    """Mark the switches, and label the axes. The labels are never parsed as LaTeX."""
    for switch in dict.fromkeys(switches):
        axes.axvline(switch, color="0.35", linestyle=(0, (4, 3)), linewidth=0.7, zorder=1)
    axes.set_xlabel(x, fontsize=FONT, **AS_TEXT)
    axes.set_ylabel(y, fontsize=FONT, **AS_TEXT)
    axes.tick_params(labelsize=FONT - 1, length=2.5)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="0.92", linewidth=0.6)
    axes.set_axisbelow(True)


def draw_curve(
    axes: Axes,
    x: ArrayLike,
    y: ArrayLike,
    colour: ColorType,
    width: float,
    error: ArrayLike | None = None,
    **line_options: Any,
) -> Line2D:
    """Draw a line, in a band of `error` each way if one is given. All figures' curves use this."""
    if error is not None:
        low = np.subtract(y, error)
        high = np.add(y, error)
        axes.fill_between(x, low, high, color=colour, alpha=0.28, linewidth=0)
    (line,) = axes.plot(x, y, color=colour, linewidth=width, **line_options)
    return line


def wrapped(label: str) -> str:
    """Break the label of a y axis into lines that fit beside a panel."""
    return textwrap.fill(printable(label), _LABEL_WIDTH)


def label_as_text(legend: Legend, labels: Sequence[str]) -> None:
    """Label a finished legend, since Matplotlib before 3.10 skips labels that start with "_"."""
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **AS_TEXT)


def step_range(bounds: Sequence[int]) -> tuple[float, float]:
    """Return the x limits for a whole run, with a margin on the left if it switches at step 0."""
    return -0.02 * bounds[-1] if 0 in bounds[1:] else 0, bounds[-1]


def plot_run(
    curves: Curves, title: str = "", probes: Readings | None = None, control: Curves | None = None
) -> Figure:
    """Plot every task's curve, the old tasks alone at the scale of their gaps, and the probes.

    The old tasks of a `control` are drawn in grey, and the guard's interventions as ticks.
    """
    of_probes = probe_panels(probes or {}, curves.score)
    score_panels = 2 if curves.switches else 1
    guard = (probes or {}).get(GUARD)
    heights = [1.8] * score_panels + [0.6] * bool(guard) + [1.8] * len(of_probes)
    figure = new_figure(1 + sum(heights))
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    first_probe = len(heights) - len(of_probes)
    lines = []
    for task, colour in enumerate(task_colours(curves.tasks)):
        steps, values = curves.task(task)
        if not len(steps):
            continue
        lines.append(draw_curve(panels[0], steps, values, colour, 0.8, label=curves.label(task)))
        if task < curves.tasks - 1:
            old = steps >= curves.bounds[task + 1] - 0.1 * curves.bounds[1]
            draw_curve(panels[1], steps[old], values[old], colour, 0.5, alpha=0.85)
    if control is not None:
        paired = replace(curves, values=control_values(curves, control))
        for task in range(curves.tasks - 1):
            steps, values = paired.task(task)
            old = steps >= curves.bounds[task + 1] - 0.1 * curves.bounds[1]
            if old.any():
                label = f"{curves.label(task)} in the control"
                lines.append(
                    draw_curve(panels[1], steps[old], values[old], "0.5", 0.5, label=label)
                )
    if curves.score == ACCURACY:
        labels = ("Accuracy (%)", "Accuracy on old tasks (%)")
        panels[0].set_ylim(0, 100)
    else:
        labels = (curves.score.label, f"Old tasks' {curves.score.label}")
    for axes, label in zip(panels[:score_panels], labels, strict=False):
        style_axes(axes, curves.switches, y=wrapped(label))
    if guard:
        _draw_interventions(panels[score_panels], guard, curves.switches)
    for axes, panel in zip(panels[first_probe:], of_probes, strict=True):
        _draw_probe(axes, panel, curves.switches)
    over_steps_panels = panels[: first_probe + sum(panel.over_steps for panel in of_probes)]
    for axes in over_steps_panels[1:]:
        axes.sharex(panels[0])
    over_steps_panels[-1].set_xlabel("Updates (dashed: task switch)", fontsize=FONT)
    panels[0].set_xlim(step_range(curves.bounds))
    panels[0].set_title(title, fontsize=FONT + 1, **AS_TEXT)
    columns = 1 + (curves.tasks - 1) // 20
    options: dict[str, Any] = {"loc": "outside right upper", "fontsize": FONT, "frameon": False}
    legend = figure.legend(lines, ["-"] * len(lines), ncols=columns, **options)
    label_as_text(legend, [wrapped(str(line.get_label())) for line in lines])
    return figure


def _draw_interventions(
    axes: Axes, guard: Mapping[str, Iterable[float]], switches: Sequence[int]
) -> None:
    steps = [list(guard.get(kind, ())) for kind in INTERVENTIONS]
    axes.eventplot(steps, colors="0.2", linewidths=0.5, linelengths=0.7)
    axes.set_yticks(range(len(INTERVENTIONS)), INTERVENTIONS)
    style_axes(axes, switches, y="Guard")


def _draw_probe(axes: Axes, panel: ProbePanel, switches: Sequence[int]) -> None:
    colours = task_colours(len(panel.lines))
    for (name, points), colour in zip(panel.lines.items(), colours, strict=True):
        draw_curve(axes, list(points), list(points.values()), colour, 0.7, label=name)
    if panel.over_steps:
        style_axes(axes, switches, y=panel.title)
    else:
        style_axes(axes, x=PATH_AXIS_LABEL, y=panel.title)
    if panel.logarithmic and any(v > 0 for points in panel.lines.values() for v in points.values()):
        axes.set_yscale("log", nonpositive="mask")
        axes.tick_params(which="minor", labelleft=False)
    if 1 < len(panel.lines) <= 12 or not panel.over_steps:
        axes.legend(fontsize=FONT - 2, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def rendered(figure: Figure, kind: str) -> bytes:
    """Return a figure as "pdf", "svg" or "png", without a date. A PDF has TrueType fonts."""
    content = io.BytesIO()
    undated: dict[str, dict[str, Any]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}
    with matplotlib.rc_context({"pdf.fonttype": 42, "svg.hashsalt": "stability-gap"}):
        figure.savefig(content, format=kind, dpi=200, metadata=undated.get(kind))
    return content.getvalue()


def save(figure: Figure, path: Path) -> None:
    """Write one figure, unless that would replace a file which is not ours."""
    write_outputs({path: rendered(figure, path.suffix[1:].lower())})
