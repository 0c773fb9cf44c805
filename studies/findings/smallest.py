"""Study 5: how small the gap can get."""

from pathlib import Path

import numpy as np

from stability_gap.analysis.pooling import estimate
from stability_gap.analysis.statistics import bootstrap_interval
from stability_gap.errors import InputError
from stability_gap.reporting.plots import FONT, new_figure, style_axes
from stability_gap.reporting.styles import OPTIMIZER_COLOURS, PALETTE
from stability_gap.reporting.tables import Cell, Number, Table
from studies.findings.common import Measured, Section, Study, differences, means

KEYS = ("switch", "schedule.warmup", "eval.average")
TRIALS = {
    ("keep", 0, None): ("plain", "o"),
    ("reset", 0, None): ("reset", "s"),
    ("keep", 100, None): ("warm-up", "^"),
    ("reset", 100, None): ("reset, warm-up", "v"),
    ("keep", 0, 0.98): ("average", "*"),
    ("keep", 100, 0.98): ("average, warm-up", "P"),
}
COLOURS = {
    n: OPTIMIZER_COLOURS.get(n, PALETTE[-1]) for n in ("sgd", "rmsprop", "adam", "schedulefree")
}
SHOWN = ("depth", "GD", "area", "TBP", "min-ACC", "ACC", "anytime-ACC")


def _score(group: Measured) -> tuple[float, float]:
    return estimate(group, "ACC").mean, estimate(group, "depth").mean


def _ratio(first: Measured, second: Measured, metric: str) -> str:
    """Return the mean over the seeds of `first` over `second`, with its interval."""
    above, below = ([run.value.overall[metric] for run in group.runs] for group in (first, second))
    mean, low, high, _ = bootstrap_interval(np.divide(above, below))
    return Number(mean, ends=(low, high)).text()


def smallest_gap(root: Path) -> Section:
    search, final, rivals = (Study(root, n) for n in ("search", "smallest_gap", "whole_test_set"))
    trials = {
        (name, trial): search.one({"optimizer": name, **dict(zip(KEYS, trial, strict=True))})
        for name in COLOURS
        for trial in TRIALS
    }
    least = _score(trials["rmsprop", ("keep", 0, None)])[0]
    accurate = [group for group in trials.values() if _score(group)[0] >= least]
    winners = [min(accurate, key=lambda g: estimate(g, m).mean) for m in ("GD", "depth", "area")]
    (preset,) = final.groups
    rmsprop = rivals.one({"optimizer": "rmsprop"})
    if any(w.setting(key) != preset.setting(key) for w in winners for key in ("optimizer", *KEYS)):
        raise InputError("The runs of smallest_gap are not those of the search's winner.")

    figure = new_figure(3.2)
    trade, curves = figure.subplots(1, 2)
    for (name, trial), group in trials.items():
        trade.plot(*_score(group), TRIALS[trial][1], color=COLOURS[name], markersize=5)
    for name, colour in COLOURS.items():
        trade.plot([], [], color=colour, linewidth=4, label=name)
    for label, marker in TRIALS.values():
        trade.plot([], [], marker, color="0.5", markersize=5, label=label)
    style_axes(trade, x="ACC on the validation split (%)", y="Depth (points)")
    figure.legend(loc="outside lower center", ncols=5, fontsize=FONT - 1, frameon=False)
    lines = (rivals, rmsprop, COLOURS["rmsprop"], "RMSprop"), (final, preset, "0.2", "averaged")
    for study, group, colour, label in lines:
        mean = np.mean([run.curves.values[400:, 0] for run in study.runs(group)], axis=0)
        curves.plot(400 + np.arange(len(mean)), mean, color=colour, linewidth=0.7, label=label)
    style_axes(curves, [500, 1000, 1500], "Updates", "Task 1 accuracy, whole test set (%)")
    curves.legend(fontsize=FONT - 1, frameon=False)

    rows: list[list[Cell]] = [
        [label, *("{1:.2f} at {0:.2f}".format(*_score(trials[name, trial])) for name in COLOURS)]
        for trial, (label, _) in TRIALS.items()
    ]
    parts: dict[str, Table | str] = {
        "search": Table(["depth at ACC", *COLOURS], rows),
        "smallest_means": means(
            "Whole test set", {"RMSprop": rmsprop, "The preset": preset}, SHOWN
        ),
        "smallest_differences": differences({"The preset minus RMSprop": (preset, rmsprop)}, SHOWN),
        **{f"ratio_{m}": _ratio(preset, rmsprop, m) for m in ("depth", "GD", "area")},
    }
    return Section(parts, {"smallest_gap": figure})
