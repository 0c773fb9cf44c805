"""Studies 1 and 2: what in an optimizer makes the gap, from branches at one switch."""

from pathlib import Path

import numpy as np
from matplotlib.ticker import NullFormatter

from stability_gap.reporting.plots import FONT, new_figure, style_axes
from stability_gap.reporting.styles import PALETTE
from stability_gap.reporting.tables import Cell, Table
from studies.findings.common import Section, Study, cell, differences, marks, means

STEPS = (0.1, 0.3, 1.0)
MOMENTA = (0, 0.5, 0.9)
SWITCH = 500


def momentum(root: Path) -> Section:
    study = Study(root, "momentum")
    groups = {
        (step, mu): study.one(
            {"branch.optimizer.momentum": mu, "branch.optimizer.lr": round(step * (1 - mu), 6)}
        )
        for step in STEPS
        for mu in MOMENTA
    }
    figure = new_figure(2.5)
    depth, curves = figure.subplots(1, 2)
    for mu, colour in zip(MOMENTA, PALETTE, strict=False):
        stable = [step for step in STEPS if (step, mu) != (1, 0)]
        shifted = [step * (1 + mu / 8) for step in stable]
        marks(
            depth,
            shifted,
            [groups[s, mu] for s in stable],
            "depth",
            color=colour,
            label=f"momentum {mu}",
        )
        runs = study.runs(groups[0.3, mu])
        mean = np.mean([run.curves.values[:, 0] for run in runs], axis=0)
        curves.plot(
            runs[0].curves.steps[SWITCH - 20 :], mean[SWITCH - 20 :], color=colour, linewidth=1
        )
    depth.set_xscale("log")
    depth.set_xticks(STEPS, [f"{step:g}" for step in STEPS])
    depth.xaxis.set_minor_formatter(NullFormatter())
    style_axes(depth, x="Effective step, lr / (1 − momentum)", y="Depth (points)")
    style_axes(curves, [SWITCH], "Updates, at an effective step of 0.3", "Task 1 accuracy (%)")
    depth.legend(fontsize=FONT, frameon=False)
    rows: list[list[Cell]] = [
        [metric, f"{s:g}", *(cell(groups[s, mu], metric) for mu in MOMENTA)]
        for metric in ("depth", "GD")
        for s in STEPS
    ]
    pairs = {
        f"Momentum 0.9 minus 0.5, at step {s:g}": (groups[s, 0.9], groups[s, 0.5]) for s in STEPS
    } | {
        f"Step 1 minus 0.1, at momentum {mu}": (groups[1, mu], groups[0.1, mu]) for mu in (0.5, 0.9)
    }
    parts = {
        "momentum_depths": Table(
            ["Metric", "Effective step", *(f"Momentum {m}" for m in MOMENTA)], rows
        ),
        "momentum_differences": differences(pairs, ["depth", "GD", "area", "ACC"]),
    }
    return Section(parts, {"momentum": figure})


def moments(root: Path) -> Section:
    study = Study(root, "moments")
    betas = "branch.optimizer.betas"
    groups = {
        "Adam, unchanged": study.one({betas: (0.9, 0.99)}),
        "No first moment (β1 = 0)": study.one({betas: (0, 0.99)}),
        "Quick second moment (β2 = 0.9)": study.one({betas: (0.9, 0.9)}),
        "Both": study.one({betas: (0, 0.9)}),
        "First moment reset": study.one({"branch.switch": "reset_first"}),
        "Second moment reset": study.one({"branch.switch": "reset_second"}),
        "RMSprop from the start": study.one({"optimizer": "rmsprop"}),
    }
    figure = new_figure(2.9)
    curves, lengths = figure.subplots(1, 2, sharex=True)
    steps = list(range(SWITCH - 5, SWITCH + 51))
    for (name, group), colour in zip(groups.items(), PALETTE, strict=True):
        runs = study.runs(group)
        accuracy = np.mean([run.curves.values[steps, 0] for run in runs], axis=0)
        sizes = [[run.probes["update"]["all layers"][step] for step in steps] for run in runs]
        curves.plot(steps, accuracy, color=colour, linewidth=1, label=name)
        lengths.plot(steps, np.mean(sizes, axis=0), color=colour, linewidth=1)
    style_axes(curves, [SWITCH], "Updates", "Task 1 accuracy (%)")
    lengths.set_yscale("log")
    style_axes(lengths, [SWITCH], "Updates", "Length of the update")
    figure.legend(loc="outside lower center", ncols=4, fontsize=FONT - 1, frameon=False)
    adam, *changed, rmsprop = groups
    pairs = {f"{name}, minus Adam": (groups[name], groups[adam]) for name in changed}
    pairs["Both, minus the quick second moment"] = (groups["Both"], groups[changed[1]])
    pairs["Both, minus no first moment"] = (groups["Both"], groups[changed[0]])
    pairs["Both, minus RMSprop"] = (groups["Both"], groups[rmsprop])
    plunges = {run.seed: run.value.windows[1, 2] for run in groups[changed[0]].runs}
    seed, worst = max(plunges.items(), key=lambda item: item[1].depth - item[1].GD)
    parts: dict[str, Table | str] = {
        "moments_plunge": (
            f"seed {seed} falls from {worst.base:.1f}% to {worst.lowest:.1f}% and has a GD of "
            f"{worst.GD:.2f}"
        ),
        "moments_means": means(
            "After the switch", groups, ["depth", "GD", "area", "ACC", "anytime-ACC"]
        ),
        "moments_differences": differences(pairs, ["depth", "GD", "area"]),
    }
    return Section(parts, {"moments": figure})
