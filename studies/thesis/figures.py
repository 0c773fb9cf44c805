"""Figures 1 to 9, with the thesis's numbering."""

from collections.abc import Iterator, Sequence
from string import ascii_lowercase

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure, SubFigure
from matplotlib.typing import ColorType

from stability_gap.reporting.figures.mean_curves import draw_gaps, mean_band
from stability_gap.reporting.plots import FONT, draw_curve, new_figure, style_axes, task_colours
from stability_gap.reporting.styles import OPTIMIZER_COLOURS, LineStyle, family
from studies.thesis import drawings
from studies.thesis.results import ADAPTIVE, CHOSEN, Results, Setting, momenta


def the_gap(results: Results) -> Figure:
    """Draw what evaluation after every update shows, and evaluation after every task misses."""
    group = results.curves[CHOSEN["sgd"]]
    line = mean_band(group, 0, "evaluated after every update", LineStyle(OPTIMIZER_COLOURS["sgd"]))
    bounds = group.setting("bounds")
    figure = new_figure(2.5, 5.6)
    axes = figure.subplots()
    draw_curve(axes, line.steps, line.mean, line.style.colour, 0.8, line.se, label=line.label)
    ends = np.isin(line.steps, bounds[1:])
    label = "evaluated after every task"
    axes.plot(line.steps[ends], line.mean[ends], "ko:", ms=3.5, lw=1, label=label, clip_on=False)
    lowest = np.where(line.steps > bounds[1], line.mean, np.inf).argmin()
    step = line.steps[lowest]
    value = line.mean[lowest]
    drawings.arrow(
        axes, (step + 0.07 * bounds[-1], value), (step + 0.01 * bounds[-1], value), "black"
    )
    axes.text(step + 0.075 * bounds[-1], value, "stability gap", size=FONT + 1, va="center")
    style_axes(axes, bounds[1:-1], "Updates (dashed: a new task joins)", "Task 1 accuracy (%)")
    axes.set(xlim=(0, bounds[-1]), ylim=(value - 2, min(100, line.mean.max() + 1)))
    _legend(figure, axes, 2)
    return figure


def on_first_task(
    figure: Figure | SubFigure, results: Results, settings: Sequence[Setting]
) -> None:
    groups = [results.curves[setting] for setting in settings]
    one_optimizer = len({setting.optimizer for setting in settings}) == 1
    labels = [setting.detail if one_optimizer else setting.name for setting in settings]
    looks = zip(groups, labels, _colours([family(group) for group in groups]), strict=True)
    bands = [mean_band(group, 0, label, LineStyle(colour)) for group, label, colour in looks]
    main = draw_gaps(figure, bands, groups[0].setting("bounds"), "Task 1 accuracy (%)")
    _legend(figure, main, len(bands))


def by_momentum(results: Results) -> Figure:
    figure = new_figure(7.2)
    parts = zip(
        figure.subfigures(2, squeeze=False).flat,
        ("sgd", "nag"),
        ("(a) SGD", "(b) NAG"),
        strict=True,
    )
    for part, optimizer, title in parts:
        on_first_task(part, results, momenta(optimizer))
        part.suptitle(title, x=0.01, ha="left", fontsize=FONT + 1, fontweight="bold")
    return figure


def compared(results: Results, settings: Sequence[Setting]) -> Figure:
    figure = new_figure(3.7)
    on_first_task(figure, results, settings)
    return figure


def on_all_tasks(results: Results, settings: Sequence[Setting]) -> Figure:
    """Draw a row per setting, all on one scale."""
    rows = []
    for setting in settings:
        group = results.curves[setting]
        bounds = group.setting("bounds")
        colours = enumerate(task_colours(len(bounds) - 1))
        rows.append(
            [
                mean_band(group, task, f"Task {task + 1}", LineStyle(colour))
                for task, colour in colours
            ]
        )
    old = [line.mean[line.steps >= bounds[t + 1]] for row in rows for t, line in enumerate(row)]
    limits = np.floor(min(values.min() for values in old)) - 1, 99
    figure = new_figure(1.6 * len(settings) + 0.2)
    parts = zip(
        figure.subfigures(len(settings), squeeze=False).flat,
        rows,
        settings,
        ascii_lowercase,
        strict=False,
    )
    for part, bands, setting, letter in parts:
        main = draw_gaps(part, bands, bounds, "Accuracy (%)", beside=True, limits=limits)
        main.set_title(f"({letter}) {setting.label}", loc="left", size=FONT + 1, fontweight="bold")
        for number, zoom in enumerate(part.axes[1:], 2):
            zoom.set_title(f"Task {number} joins", size=FONT)
    _legend(figure, main, len(bands))
    return figure


def all_figures(results: Results) -> Iterator[Figure]:
    yield the_gap(results)
    yield drawings.task_samples()
    yield drawings.momentum_steps()
    yield drawings.metric_definitions()
    yield by_momentum(results)
    yield compared(results, ADAPTIVE)
    yield on_all_tasks(results, ADAPTIVE)
    yield on_all_tasks(results, momenta("sgd"))
    yield on_all_tasks(results, momenta("nag"))


def _colours(names: Sequence[str]) -> list[ColorType]:
    """Give each optimizer its colour, and several settings of one shades from light to dark."""
    colours: list[ColorType] = []
    for i, name in enumerate(names):
        place = names[:i].count(name)
        total = names.count(name)
        shade = float(np.linspace(0.52, -0.75, total)[place]) if total > 1 else 0
        red, green, blue = (
            c + (1 - c) * shade if shade > 0 else c * (1 + shade)
            for c in to_rgb(OPTIMIZER_COLOURS[name])
        )
        colours.append((red, green, blue))
    return colours


def _legend(figure: Figure | SubFigure, axes: Axes, columns: int) -> None:
    handles, labels = axes.get_legend_handles_labels()
    box = figure.legend(
        handles, labels, loc="outside upper right", ncols=columns, fontsize=FONT, frameon=False
    )
    for line in box.get_lines():
        line.set_linewidth(2)
