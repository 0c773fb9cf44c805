"""Figures 2 to 4, which explain the set-up and need no runs."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stability_gap.metrics.windows import measure_window, smooth
from stability_gap.reporting.plots import FONT, new_figure, style_axes
from stability_gap.reporting.styles import OPTIMIZER_COLOURS, PALETTE

ANGLES = (0, 50, 100, 150)
Point = tuple[float, float]


def arrow(
    axes: Axes, start: Point, end: Point, colour: str, style: str = "-|>", **more: Any
) -> None:
    options = {"arrowstyle": style, "color": colour, "shrinkA": 0, "shrinkB": 0, "linewidth": 1.2}
    axes.annotate("", end, start, arrowprops=options | {"mutation_scale": 9} | more)


def task_samples() -> Figure:
    """Draw the first training images of each digit, as each task shows them."""
    import torch  # The only figure that needs the data.

    from stability_gap.data.loading import MNIST, load
    from stability_gap.scenarios import rotated

    data = load(MNIST, "test", torch.device("cpu"))
    firsts = torch.stack([(data.train.labels == digit).nonzero()[:2, 0] for digit in range(10)])
    rows = firsts.T.flatten()
    figure = new_figure(1.65)
    tasks = zip(figure.subplots(1, len(ANGLES)), rotated(data, ANGLES), ANGLES, strict=True)
    for number, (axes, task, angle) in enumerate(tasks, 1):
        sheet = task.train.take(rows).view(4, 5, 28, 28).permute(0, 2, 1, 3).reshape(112, 140)
        axes.imshow(sheet.numpy(), cmap="gray_r", interpolation="nearest")
        axes.set(xticks=[], yticks=[])
        axes.set_title(f"Task {number}: {angle}°", fontsize=FONT + 1)
    return figure


def momentum_steps() -> Figure:
    """Draw one update of each optimizer on the same quadratic loss, with the same velocity."""
    curvature = np.array([0.35, 1.0])
    rate = 0.55
    start = np.array([-3.2, -0.9])
    carried = np.array([1.0, 2.2])
    x, y = np.meshgrid(np.linspace(-4.6, 0.8, 80), np.linspace(-1.5, 2.3, 80))
    figure = new_figure(2.8)
    panels = (("sgd", "(a) SGD with momentum", start), ("nag", "(b) NAG", start + carried))
    for axes, (name, title, probe) in zip(figure.subplots(1, 2), panels, strict=True):
        descent = -rate * curvature * probe
        colour = OPTIMIZER_COLOURS[name]
        end = start + carried + descent
        height = np.sqrt(curvature[0] * x**2 + curvature[1] * y**2)
        axes.contour(x, y, height, 9, colors="0.87", linewidths=0.6)
        arrow(axes, tuple(start), tuple(start + carried), "0.45")
        arrow(axes, tuple(probe), tuple(probe + descent), "black")
        arrow(axes, tuple(start), tuple(end), colour, linewidth=2)
        axes.text(
            *(start + carried / 2 - [0.15, 0]), "momentum", ha="right", color="0.35", size=FONT
        )
        if name == "sgd":
            arrow(axes, tuple(start + carried), tuple(end), "black", linestyle=":", linewidth=0.8)
            axes.text(*(start + descent / 2 + [0.15, -0.2]), "gradient step, taken here", size=FONT)
        else:
            axes.text(*(probe + np.array([0.2, 0.05])), "gradient step, taken ahead", size=FONT)
        axes.text(*(0.35 * start + 0.65 * end + [0.18, -0.15]), "update", color=colour, size=FONT)
        axes.plot(*start, "o", color="black", markersize=3.5)
        axes.plot(0, 0, "+", color="0.35")
        axes.text(0, -0.35, "minimum", ha="center", color="0.35", size=FONT)
        axes.set(xticks=[], yticks=[], aspect="equal")
        axes.set_title(title, fontsize=FONT + 1)
    return figure


def metric_definitions() -> Figure:
    """Draw a made-up curve, marked with what the `equations` metrics measure on it."""
    switch = 25
    end = 165
    steps = np.arange(end + 1)
    time = np.maximum(steps - switch, 0)
    values = 95 - 6 * (time / 20) ** 1.6 * np.exp(1.6 * (1 - time / 20)) + time / 190
    values += np.random.default_rng(0).normal(0, 0.1, len(steps))
    gap = measure_window(steps, values, switch, end, "equations")
    m = gap.time_of_minimum
    r = gap.TBP
    low = gap.base - gap.GD
    blue, orange, green, _, red = PALETTE[:5]

    figure = new_figure(2.8, 5.6)
    axes = figure.subplots()
    after = steps > switch
    axes.plot(steps - switch, values, ".", color="0.65", markersize=2.5, label="accuracy")
    curve = smooth(time[after] - 1, values[after], end - switch)
    axes.plot(time[after], curve, color="black", linewidth=1, label="smoothed")
    axes.axhline(gap.base, color="0.35", linewidth=0.7, linestyle=":", label="baseline")
    arrow(axes, (0, gap.base + 0.5), (r, gap.base + 0.5), blue, "<|-|>")
    axes.plot([r, r], [gap.base, gap.base + 0.75], color=blue, linewidth=0.7)
    axes.text(
        r / 2, gap.base + 0.7, "TBP: time below performance", color=blue, ha="center", size=FONT
    )
    arrow(axes, (m, gap.base), (m, low), red, "<|-|>")
    axes.text(m + 2, gap.base - 1.1, "GD", color=red, size=FONT)
    axes.plot([0, m], [gap.base, gap.base + gap.DS * m], color=orange, linewidth=2)
    axes.text(-2, low + gap.GD / 2, "DS:\ndecrease\nslope", color=orange, ha="right", size=FONT)
    axes.plot([m, 2 * m], [low, low + gap.RS * m], color=green, linewidth=2)
    axes.text(1.7 * m + 3, low + gap.RS * m / 2, "RS: recovery slope", color=green, size=FONT)
    for first in (0, m):
        arrow(axes, (first, low - 0.55), (first + m, low - 0.55), "0.35", "|-|", mutation_scale=2)
        axes.text(
            first + m / 2, low - 1.1, "m", color="0.35", ha="center", size=FONT, style="italic"
        )
    style_axes(axes, [0], "Updates since the task switch", "Accuracy on an old task (%)")
    axes.set(xlim=(-switch, end - switch), ylim=(low - 1.4, gap.base + 1.4))
    axes.grid(False)
    axes.legend(fontsize=FONT, frameon=False, loc="lower right")
    return figure
