"""The setting that closes the gap of the weights in training, and the trials that led to it."""

import math
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure

from stability_gap.analysis.statistics import bootstrap_interval
from stability_gap.metrics.curves import Curves
from stability_gap.reporting.plots import FONT, new_figure, style_axes
from stability_gap.reporting.styles import OPTIMIZER_COLOURS
from stability_gap.reporting.tables import Cell, Number, Table
from stability_gap.runs.store import Run
from studies.findings.common import Measured, Section, Study

LEARNT = 90  # The accuracy at which a new task counts as learnt.
BEFORE = "Accuracy before a switch"
STEPS = f"Steps to {LEARNT}%"
GOALS = {
    "depth": "at most 0.5",
    "ACC": "at least 96.7",
    BEFORE: "at least 96",
    STEPS: "at most 100",
}
DECIMALS = {"depth": 2, "ACC": 2, BEFORE: 2, STEPS: 0, "area": 0, "anytime-ACC": 2}
PRESET = "closed_gap"
PRESETS = (PRESET, "closed_gap_lpr", "closed_gap_soap", "closed_gap_nag")
PLAIN = {"NAG": "nag", "RMSprop": "rmsprop"}
COLOURS = {PRESET: "0.1", **{label: OPTIMIZER_COLOURS[name] for label, name in PLAIN.items()}}


def accuracy_before_switches(curves: Curves) -> float:
    """Return the mean accuracy on the tasks seen, at the switch where that is lowest."""
    return min(
        curves.values[curves.steps == switch, :seen].mean()
        for seen, switch in enumerate(curves.switches, 1)
    )


def steps_to_learn(curves: Curves) -> float:
    """Return the mean number of updates from a switch until its new task first reaches `LEARNT`."""
    needed = []
    for task, switch in enumerate(curves.switches, 1):
        steps, values = curves.task(task)
        needed.append(min(steps[values >= LEARNT], default=math.inf) - switch)
    return fmean(needed)


def _measures(study: Study, group: Measured) -> list[dict[str, float]]:
    """Return each run's metrics, with the two measures of this page."""
    return [
        item.value.overall
        | {BEFORE: accuracy_before_switches(run.curves), STEPS: steps_to_learn(run.curves)}
        for item, run in zip(group.runs, study.runs(group), strict=True)
    ]


def section(root: Path) -> Section:
    columns = {}
    for name in PRESETS:
        study = Study(root, name)
        columns[name] = study, study.one({})
    plain = Study(root, "whole_test_set")
    columns |= {label: (plain, plain.one({"optimizer": name})) for label, name in PLAIN.items()}
    runs = {name: study.runs(group) for name, (study, group) in columns.items()}
    measured = {name: _measures(study, group) for name, (study, group) in columns.items()}
    rows: list[list[Cell]] = []
    for measure, decimals in DECIMALS.items():
        found = (bootstrap_interval([run[measure] for run in own]) for own in measured.values())
        cells = (Number(x.mean, decimals=decimals, ends=(x.low, x.high)) for x in found)
        rows.append([measure, GOALS.get(measure, ""), *cells])
    parts: dict[str, Table | str] = {
        "results": Table(["", "Goal", *runs], rows),
        "trials": _trials(Study(root, "closed_gap_search"), Study(root, "closed_gap_cheaper")),
    }
    return Section(parts, {PRESET: _figure(runs)})


def _trials(search: Study, cheaper: Study) -> Table:
    measured = []
    for study in (search, cheaper):
        for group in study.groups:
            (found,) = _measures(study, group)
            measured.append(("3" if study is cheaper else _search_round(group), group, found))
    measured.sort(key=lambda trial: (trial[0], trial[2]["depth"]))
    rows: list[list[Cell]] = []
    for search_round, group, found in measured:
        cells = (Number(found[goal], decimals=DECIMALS[goal]) for goal in GOALS)
        rows.append([search_round, _optimizer(group), *_mitigations(group), *cells])
    return Table(["Round", "Optimizer", "Curriculum", "LPR", *GOALS], rows)


def _search_round(trial: Measured) -> str:
    return "1" if trial.setting("eval.schedule") == "near_switch" else "2"


def _optimizer(trial: Measured) -> str:
    words = [f"{trial.setting('optimizer')} at {trial.setting('optimizer.lr')}"]
    if trial.setting("schedule.warmup"):
        words.append("warm-up")
    if trial.setting("schedule.decay") == "linear":
        spans_the_run = trial.setting("schedule.restart") is False
        words.append("one linear decay" if spans_the_run else "linear decay in each task")
    if iterations := trial.setting("optimizer.ns_steps"):
        words.append(f"{iterations} Newton-Schulz steps")
    if width := trial.setting("optimizer.max_precondition_dim"):
        every = trial.setting("optimizer.precondition_frequency")
        words.append(f"bases up to {width} wide, renewed every {every} steps")
    return ", ".join(words)


def _mitigations(trial: Measured) -> list[str]:
    steps = trial.setting("mitigation.curriculum.steps")
    strength, only_new, fade, samples = (
        trial.setting(f"mitigation.lpr.{key}")
        for key in ("strength", "only_new", "fade", "samples")
    )
    lpr = f"ω = {strength:g}" if strength else ""
    lpr += ", only new" if only_new else ""
    lpr += f", fade {fade}" if fade else ""
    lpr += f", {samples} samples" if samples not in (None, 1000) else ""
    lpr += ", then projection" if trial.setting("mitigation.projection.rule") else ""
    return [f"{steps} steps" if steps else "", lpr]


def _figure(runs: Mapping[str, list[Run]]) -> Figure:
    figure = new_figure(3)
    old, new = figure.subplots(1, 2)
    switches = runs[PRESET][0].curves.switches
    for name, colour in COLOURS.items():
        own = runs[name]
        options = {"color": colour, "linewidth": 0.8}
        steps = own[0].curves.steps
        first = np.mean([r.curves.values[:, 0] for r in own], axis=0)
        shown = steps >= switches[0] - 100
        old.plot(steps[shown], first[shown], label=name, **options)
        newest = [r.curves.task(task)[1][:200] for r in own for task in range(1, r.curves.tasks)]
        new.plot(np.mean(newest, axis=0), **options)
    style_axes(old, switches, "Updates", "Task 1 accuracy (%)")
    style_axes(new, x="Updates since the switch", y="Accuracy on the new task (%)")
    figure.legend(loc="outside lower center", ncols=3, fontsize=FONT - 1, frameon=False)
    return figure
