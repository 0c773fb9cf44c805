"""How much of the published gaps is sampling noise, and how much is training jitter."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from stability_gap.analysis.pooling import estimate, noise_floor, paired
from stability_gap.analysis.statistics import symmetric_interval
from stability_gap.metrics.definitions import DECIMALS, DIRECTION, compute_metrics
from stability_gap.metrics.noise import FLOORED, Sampling
from stability_gap.reporting.tables import Cell, Number, Table
from studies.findings.common import (
    Measured,
    Section,
    Study,
    cell,
    difference,
    differences,
)
from studies.thesis.results import CHOSEN, NAMES, TABLE6

SAMPLING = Sampling(2048, 10_000)
REPEATS = 40
VARIANT = "thesis"  # That of the published values, which this page takes apart.


def by_optimizer(study: Study, where: Mapping[str, object] | None = None) -> dict[str, Measured]:
    return {name: study.one({"optimizer": name, **(where or {})}) for name in NAMES}


def _with_noise(study: Study, group: Measured) -> dict[str, float]:
    """Return the mean metrics of whole-set curves with sampling noise simulated on top."""
    rng = np.random.default_rng(0)
    found = []
    for run in study.runs(group):
        known = ~np.isnan(run.curves.values)
        for _ in range(REPEATS):
            noisy = run.curves.values.copy()
            noisy[known] = SAMPLING.draw(noisy[known], (known.sum(),), rng)
            found.append(compute_metrics(replace(run.curves, values=noisy), VARIANT))
    return {name: float(np.mean([m.overall[name] for m in found])) for name in FLOORED}


def _spread(sampled: Study, whole: Study) -> str:
    """Measure sampled minus whole-set accuracy, in units of the predicted standard deviation."""
    scores = []
    for a, b in zip(by_optimizer(sampled).values(), by_optimizer(whole).values(), strict=True):
        for noisy, exact in zip(sampled.runs(a), whole.runs(b), strict=True):
            if noisy.record["weights_sha256"] != exact.record["weights_sha256"]:
                return "not defined, since the two sets of runs did not train alike"
            truth = exact.curves.values
            scores.append((noisy.curves.values - truth) / SAMPLING.spread(truth))
    values = np.array(scores)[~np.isnan(scores)]
    return f"{values.std():.3f} over {len(values):,} evaluations"


def _order(values: Mapping[str, float], metric: str) -> list[str]:
    return sorted(values, key=lambda name: -DIRECTION[metric] * values[name])


def _noise_table(
    metric: str,
    sampled: Mapping[str, Measured],
    whole: Mapping[str, Measured],
    simulated: Mapping[str, float],
) -> tuple[Table, int]:
    """Return what sampling does to a metric, and for how many optimizers the simulation agrees."""
    rows: list[list[Cell]] = []
    inside = 0
    for name, label in NAMES.items():
        published = TABLE6[CHOSEN[name]].get(metric)
        plain = published.mean if published else math.nan, noise_floor(sampled[name], metric)
        plain_cells = [Number(x, decimals=DECIMALS[metric]) for x in plain]
        both = cell(sampled[name], metric), cell(whole[name], metric)
        moved = difference(sampled[name], whole[name], metric)
        seen = symmetric_interval(paired(sampled[name], whole[name], metric))
        inside += seen.low <= simulated[name] <= seen.high
        expected = Number(simulated[name], decimals=DECIMALS[metric])
        rows.append([label, *plain_cells, *both, moved, expected])
    header = ["Published", "Floor", "Sampled", "Whole set", "Noise, seen", "Noise, simulated"]
    return Table([metric, *header], rows), inside


def _ranking_table(whole: Mapping[str, Measured]) -> Table:
    rows: list[list[Cell]] = []
    for metric in (*FLOORED, "area"):
        exact = {name: estimate(group, metric).mean for name, group in whole.items()}
        cells = {name: TABLE6[CHOSEN[name]].get(metric) for name in NAMES}
        published = {name: value.mean for name, value in cells.items() if value}
        orders = (", ".join(NAMES[n] for n in _order(v, metric)) for v in (published, exact))
        rows.append([metric, *orders])
    return Table(["Best first", "Published", "Whole set"], rows)


def _control_table(whole: Mapping[str, Measured], control: Mapping[str, Measured]) -> Table:
    rows: list[list[Cell]] = [
        [m, label, cell(whole[n], m), cell(control[n], m), difference(whole[n], control[n], m)]
        for m in ("depth", "GD", "area", "TBP")
        for n, label in NAMES.items()
    ]
    return Table(["Metric", "Optimizer", "New data", "Control", "Difference"], rows)


def section(root: Path) -> Section:
    whole_runs = Study(root, "whole_test_set", variant=VARIANT)
    whole = by_optimizer(whole_runs)
    control = by_optimizer(Study(root, "control", variant=VARIANT))
    seeds = [run.seed for run in whole["sgd"].runs]
    chosen = Study(root, "benchmark", {"seed": seeds}, VARIANT)
    chosen.groups = [g for g in chosen.groups if g.setting("optimizer.momentum") in (None, 0.9)]
    noisy = {name: _with_noise(whole_runs, group) for name, group in whole.items()}
    simulated = {m: {n: noisy[n][m] - estimate(whole[n], m).mean for n in NAMES} for m in FLOORED}
    parts: dict[str, Table | str] = {"spread": _spread(chosen, whole_runs)}
    inside = 0
    for metric in FLOORED:
        table, agreeing = _noise_table(metric, by_optimizer(chosen), whole, simulated[metric])
        parts[metric.replace("-", "_")] = table
        inside += agreeing
    parts["shares"] = ", ".join(
        f"{simulated['GD'][n] / TABLE6[CHOSEN[n]]['GD'].mean:.0%} for {NAMES[n]}" for n in NAMES
    )
    parts["inside"] = f"{inside} of {len(FLOORED) * len(NAMES)}"
    parts["ranking"] = _ranking_table(whole)
    order = _order({name: estimate(group, "GD").mean for name, group in whole.items()}, "GD")
    neighbours = {f"{NAMES[b]} minus {NAMES[a]}": (whole[b], whole[a]) for a, b in pairwise(order)}
    parts["neighbours"] = differences(neighbours, [*FLOORED, "area"])
    parts["control"] = _control_table(whole, control)
    return Section(parts, {})
