"""Studies 3 and 4: how far the thesis's findings carry, to more tasks, other data and replay."""

from pathlib import Path

import numpy as np

from stability_gap.reporting.plots import FONT, new_figure, style_axes
from stability_gap.reporting.styles import OPTIMIZER_COLOURS, PALETTE
from stability_gap.reporting.tables import Cell, Table
from studies.findings.common import Section, Study, cell, differences, marks, means
from studies.findings.noise import by_optimizer
from studies.thesis.results import NAMES

SHOWN = ("depth", "GD", "area", "TBP", "min-ACC", "ACC", "anytime-ACC")


def ten_tasks(root: Path) -> Section:
    study = Study(root, "ten_tasks")
    groups = {
        "SGD, momentum 0.9": study.one({"optimizer": "sgd", "optimizer.momentum": 0.9}),
        "NAG, momentum 0.9": study.one({"optimizer": "nag"}),
        "SGD, momentum 0.5": study.one({"optimizer.momentum": 0.5}),
        "RMSprop": study.one({"optimizer": "rmsprop"}),
    }
    figure = new_figure(2.5)
    depth, level = figure.subplots(1, 2, sharex=True)
    tasks = range(2, 11)
    colours = PALETTE[0], OPTIMIZER_COLOURS["nag"], PALETTE[5], OPTIMIZER_COLOURS["rmsprop"]
    for (name, group), colour in zip(groups.items(), colours, strict=True):
        windows = [run.value.windows for run in group.runs]
        depths = [
            np.mean([w[old, new].depth for w in windows for old in range(1, new)]) for new in tasks
        ]
        curves = [run.curves for run in study.runs(group)]
        ends = [np.mean([c.values[c.steps == c.bounds[t], :t] for c in curves]) for t in tasks]
        depth.plot(tasks, depths, "o-", color=colour, markersize=3, linewidth=1, label=name)
        level.plot(tasks, ends, "o-", color=colour, markersize=3, linewidth=1)
    style_axes(depth, x="Task in training", y="Depth on the old tasks (points)")
    style_axes(level, x="Tasks trained", y="Accuracy on them (%)")
    figure.legend(loc="outside lower center", ncols=4, fontsize=FONT, frameon=False)
    sgd, nag, low, rmsprop = groups
    compared = (sgd, low), (sgd, rmsprop), (nag, rmsprop)
    pairs = {f"{a} minus {b}": (groups[a], groups[b]) for a, b in compared}
    parts = {
        "ten_means": means("Optimizer", groups, SHOWN),
        "ten_differences": differences(pairs, SHOWN),
    }
    return Section(parts, {"ten_tasks": figure})


def ranking(root: Path) -> Section:
    study = Study(root, "ranking")
    settings = {
        "MNIST, joint": by_optimizer(Study(root, "whole_test_set")),
        "Fashion-MNIST, joint": by_optimizer(study, {"data": "fashion_mnist"}),
        "MNIST, replay": by_optimizer(study, {"method": "replay"}),
    }
    figure = new_figure(2.3)
    for axes, (title, groups) in zip(figure.subplots(1, 3), settings.items(), strict=True):
        for place, (name, group) in enumerate(groups.items()):
            colour = OPTIMIZER_COLOURS[name]
            marks(axes, [place - 0.14], [group], "depth", color=colour)
            marks(axes, [place + 0.14], [group], "GD", color=colour, markerfacecolor="white")
        axes.set_xticks(range(5), NAMES.values(), rotation=30)
        axes.set_ylim(bottom=0)
        axes.set_title(title, fontsize=FONT)
        style_axes(axes, y="Depth (filled), GD (hollow)")
    parts = {}
    for metric in ("depth", "GD", "area", "ACC"):
        rows: list[list[Cell]] = [
            [label, *(cell(groups[name], metric) for groups in settings.values())]
            for name, label in NAMES.items()
        ]
        parts[f"ranking_{metric}"] = Table([metric, *settings], rows)
    pairs = {
        f"{title}: {NAMES[name]} minus RMSprop": (groups[name], groups["rmsprop"])
        for title, groups in list(settings.items())[1:]
        for name in groups
        if name != "rmsprop"
    }
    return Section(
        parts | {"ranking_differences": differences(pairs, ["depth", "GD", "area"])},
        {"ranking": figure},
    )


def split_mnist(root: Path) -> Section:
    (group,) = Study(root, "split_mnist_replay").groups
    metrics = ("depth", "ACC", "FORG", "min-ACC", "WC-ACC", "WF-10", "WF-100")
    return Section({"split_mnist": means("Method", {"Replay": group}, metrics)}, {})
