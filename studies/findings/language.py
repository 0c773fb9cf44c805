"""The tables and the figure of the language-model example, from its stored runs."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.typing import ColorType
from numpy.typing import ArrayLike

from stability_gap.analysis.pooling import estimate, mean_and_se, paired
from stability_gap.metrics.curves import Steps, Values
from stability_gap.metrics.verdicts import judge
from stability_gap.reporting.plots import FONT, new_figure, style_axes
from stability_gap.reporting.styles import PALETTE
from stability_gap.reporting.tables import Cell, Number, Table
from stability_gap.reporting.verdicts import verdict_records
from stability_gap.runs.store import Run
from studies.findings.common import Measured, Section, Study

MIXES = {"8 : 0": "german_0_of_8", "4 : 4": "german_4_of_8", "1 : 7": "german_7_of_8"}
CONTROL = "8 : 0"
LITTLE_ENGLISH = "1 : 7"
COLOURS = dict(zip(MIXES, ("0.35", PALETTE[0], PALETTE[4]), strict=True))
HEADING = "English : German"
ENGLISH = 0
GERMAN = 1
Runs = Mapping[str, Sequence[Run]]  # By mix, in the order of the seeds.


def section(root: Path) -> Section:
    study = Study(root, "language_model", {"precision": ["bf16"]})
    groups = {mix: study.one({"name": name}) for mix, name in MIXES.items()}
    runs = {
        mix: sorted(study.runs(group), key=lambda run: run.config["seed"])
        for mix, group in groups.items()
    }
    parts: dict[str, Table | str] = {
        "means": _means(groups, runs),
        "verdicts": _verdicts(runs),
        "example": verdict_records(runs[LITTLE_ENGLISH][0].curves)[0]["text"],
        **_first_task(runs[CONTROL]),
        **_cost(runs[CONTROL]),
    }
    return Section(parts, {"language_model": _figure(runs)})


def _cell(values: ArrayLike) -> Number:
    found = mean_and_se(np.asarray(values).tolist())
    return Number(found.mean, found.se, 3)


def _curves(runs: Sequence[Run], task: int) -> tuple[Steps, Values]:
    """Return the steps, and a task's losses [seeds, steps]."""
    return runs[0].curves.task(task)[0], np.array([run.curves.task(task)[1] for run in runs])


def _means(groups: Mapping[str, Measured], runs: Runs) -> Table:
    rows: list[list[Cell]] = []
    for mix, group in groups.items():
        row: list[Cell] = [mix]
        for metric, decimals in (("depth", 3), ("FORG", 3), ("area", 2)):
            found = estimate(group, metric)
            row.append(Number(found.mean, found.se, decimals))
        for metric in ("depth", "FORG"):
            row.append("" if mix == CONTROL else _cell(paired(group, groups[CONTROL], metric)))
        rows.append([*row, _cell(_curves(runs[mix], GERMAN)[1][:, -1])])
    beyond = ["depth − control's", "FORG − control's"]
    return Table([HEADING, "depth", "FORG", "area", *beyond, "Final German loss"], rows)


def _verdicts(runs: Runs) -> Table:
    rows: list[list[Cell]] = []
    for mix, own in runs.items():
        for run in own:
            verdict = judge(run.curves)[0]  # On English.
            back = (
                math.nan
                if verdict.recovery_step is None
                else verdict.recovery_step - verdict.switch
            )
            sizes = (verdict.depth, verdict.threshold, verdict.lasting)
            cells = [*(Number(size, decimals=3) for size in sizes), Number(back, decimals=0)]
            rows.append([mix, str(run.config["seed"]), verdict.kind, *cells])
    header = [
        HEADING,
        "Seed",
        "Verdict",
        "depth",
        "Threshold",
        "Lasting",
        "Back after, steps",
    ]
    return Table(header, rows)


def _first_task(runs: Sequence[Run]) -> dict[str, str]:
    steps, losses = _curves(runs, ENGLISH)
    switch = runs[0].curves.switches[0]
    marks = {"at_start": 0, "at_half": switch // 2, "at_switch": switch}
    return {name: f"{losses[:, steps == step].mean():.3f}" for name, step in marks.items()}


def _cost(runs: Sequence[Run]) -> dict[str, str]:
    """Compare the time of evaluation with that of training, in runs that were never resumed."""
    whole, evaluating = (
        np.array([run.record[key] for run in runs]) for key in ("wall_time_s", "evaluation_time_s")
    )
    shares = evaluating / (whole - evaluating)
    curves = runs[0].curves
    made = runs[0].record["evaluations"]
    dense = sum(curves.bounds[-1] - start + 1 for start in curves.bounds[:-1])
    return {
        "cost": f"{shares.mean():.0%} ({shares.min():.0%} to {shares.max():.0%} over the seeds)",
        "evaluations": f"{made} of the {dense}",
    }


def _figure(runs: Runs) -> Figure:
    figure = new_figure(4.4)
    axes = figure.subplot_mosaic([["whole", "whole"], ["english", "german"]])
    switch = runs[CONTROL][0].curves.switches[0]
    for mix, own in runs.items():
        steps, losses = _curves(own, ENGLISH)
        shown = steps >= (0 if mix == CONTROL else switch)
        label = f"{mix} (control)" if mix == CONTROL else mix
        _draw(axes["whole"], steps[shown], losses[:, shown], COLOURS[mix], label)
        changes = losses - losses[:, steps == switch]
        _draw(
            axes["english"],
            steps[steps >= switch] - switch,
            changes[:, steps >= switch],
            COLOURS[mix],
        )
        steps, losses = _curves(own, GERMAN)
        _draw(axes["german"], steps - switch, losses, COLOURS[mix])
    style_axes(axes["whole"], [switch], "Updates", "English loss (nats)")
    style_axes(axes["english"], x="Updates since the switch", y="Change of the English loss (nats)")
    style_axes(axes["german"], x="Updates since the switch", y="German loss (nats)")
    axes["whole"].legend(
        title=HEADING,
        ncols=3,
        loc="upper center",
        fontsize=FONT - 1,
        title_fontsize=FONT - 1,
        frameon=False,
    )
    return figure


def _draw(axes: Axes, steps: Steps, values: Values, colour: ColorType, label: str = "") -> None:
    """Draw each seed faintly, and their mean."""
    axes.plot(steps, values.T, color=colour, linewidth=0.5, alpha=0.35)
    axes.plot(steps, values.mean(0), color=colour, linewidth=1.3, label=label)
