"""Two pretrained models at a switch, each arm beside its control."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from stability_gap.analysis.pooling import mean_and_se
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.definitions import compute_metrics
from stability_gap.metrics.verdicts import judge
from stability_gap.reporting.plots import FONT, new_figure, style_axes
from stability_gap.reporting.styles import PALETTE
from stability_gap.reporting.tables import Cell, Number, Table
from studies.findings.common import Section, Study

PACS = {
    "Head only": {"optimizer.lr": 0.003},
    "LoRA": {"optimizer.lr": 0.001},
    "All weights": {"optimizer.lr": 0.0001},
}
REWARMING: dict[str, dict[str, Any]] = {
    "Warmed up again": {"branch.optimizer.lr": None},
    "Held at a tenth": {"branch.optimizer.lr": 0.00003},
}


class Arm(NamedTuple):
    """The curves of one setting, in the order of the seeds."""

    runs: Sequence[Curves]
    controls: Sequence[Curves]


def section(root: Path) -> Section:
    pacs = _arms(Study(root, "pacs"), PACS)
    rewarming = _arms(Study(root, "rewarming"), REWARMING)
    parts = {
        "pacs": _table(pacs, "Photos", "Sketches", 1),
        "rewarming": _table(rewarming, "English", "German", 3),
    }
    figures = {
        "pacs": _figure(pacs, "Change on photos (points)"),
        "rewarming": _figure(rewarming, "Change in English loss (nats)"),
    }
    return Section(parts, figures)


def _arms(study: Study, settings: Mapping[str, Mapping[str, Any]]) -> dict[str, Arm]:
    def curves(where: Mapping[str, Any], is_control: bool) -> list[Curves]:
        runs = study.runs(study.one({**where, "branch.scenario.control": is_control}))
        return [run.curves for run in sorted(runs, key=lambda run: run.config["seed"])]

    return {name: Arm(curves(own, False), curves(own, True)) for name, own in settings.items()}


def _table(arms: Mapping[str, Arm], old: str, new: str, decimals: int) -> Table:
    def cell(values: Iterable[float]) -> Number:
        found = mean_and_se(list(values))
        return Number(found.mean, found.se, decimals)

    rows: list[list[Cell]] = []
    verdicts = []
    for name, arm in arms.items():
        depths, control_depths = (
            np.array([compute_metrics(curves).overall["depth"] for curves in side]) for side in arm
        )
        pairs = list(zip(*arm, strict=True))
        columns = (
            depths,
            control_depths,
            depths - control_depths,
            [run.values[-1, 0] - control.values[-1, 0] for run, control in pairs],
            [run.values[-1, 1] for run in arm.runs],
        )
        rows.append([name, *map(cell, columns)])
        kinds = Counter(judge(run, control=control)[0].kind for run, control in pairs)
        verdicts.append(", ".join(f"{count} {kind}" for kind, count in kinds.most_common()))
    header = ["", "depth", "Control's depth", "Difference"]
    header += [f"{old} at the end, minus the control", f"{new} at the end"]
    return Table(header, rows).with_remarks("Verdicts against the control", verdicts)


def _figure(arms: Mapping[str, Arm], label: str) -> Figure:
    """Draw the old task's change since the switch: each seed faintly, and their mean."""
    figure = new_figure(2.6)
    panels = figure.subplots(1, len(arms), sharey=True)
    looks = ("With new data", PALETTE[0]), ("Control", "0.4")
    for axes, (name, arm) in zip(panels, arms.items(), strict=True):
        for side, (title, colour) in zip(arm, looks, strict=True):
            times = side[0].task(0)[0] - side[0].switches[0]
            shown = times >= -5
            values = np.array([curves.task(0)[1] for curves in side])
            values = values[:, shown] - values[:, times == 0]
            axes.plot(times[shown], values.T, color=colour, linewidth=0.5, alpha=0.35)
            axes.plot(times[shown], values.mean(0), color=colour, linewidth=1.3, label=title)
        style_axes(axes, [0], "Updates since the switch", label if axes is panels[0] else "")
        axes.set_title(name, fontsize=FONT)
    panels[0].legend(fontsize=FONT - 1, frameon=False)
    return figure
