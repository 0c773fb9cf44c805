"""How much of the published gaps is sampling noise, and how much is training jitter."""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

import numpy as np

from stability_gap.analysis.pooling import estimate, noise_floor
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.definitions import DECIMALS, DIRECTION, compute_metrics
from stability_gap.metrics.noise import FLOORED, Sampling
from stability_gap.papers.studies.common import (
    Measured,
    Section,
    Study,
    cell,
    difference,
    differences,
)
from stability_gap.papers.thesis.results import CHOSEN, NAMES, TABLE6
from stability_gap.reporting.tables import Cell, Number, Table

SAMPLING, REPEATS = Sampling(2048, 10_000), 40


def five(study: Study, where: Mapping[str, object] | None = None) -> dict[str, Measured]:
    return {name: study.one({"optimizer": name, **(where or {})}) for name in NAMES}


def _with_noise(study: Study, group: Measured) -> dict[str, float]:
    """The mean metrics of whole-set curves once sampling noise is simulated on top of them."""
    rng, found = np.random.default_rng(0), []
    for run in study.runs(group):
        known = ~np.isnan(run.curves.accuracy)
        for _ in range(REPEATS):
            noisy = run.curves.accuracy.copy()
            noisy[known] = SAMPLING.draw(noisy[known], (known.sum(),), rng)
            found.append(compute_metrics(Curves(run.curves.steps, noisy, run.curves.switches)))
    return {name: float(np.mean([m.overall[name] for m in found])) for name in FLOORED}


def _spread(sampled: Study, whole: Study) -> str:
    """Of sampled minus whole-set accuracy, in units of the predicted standard deviation."""
    scores = []
    for a, b in zip(five(sampled).values(), five(whole).values(), strict=True):
        for noisy, exact in zip(sampled.runs(a), whole.runs(b), strict=True):
            if noisy.record["weights_sha256"] != exact.record["weights_sha256"]:
                return "not defined, since the two sets of runs did not train alike"
            truth = exact.curves.accuracy
            scores.append((noisy.curves.accuracy - truth) / SAMPLING.spread(truth))
    values = np.array(scores)[~np.isnan(scores)]
    return f"{values.std():.3f} over {len(values):,} evaluations"


def _order(values: Mapping[str, float], metric: str) -> list[str]:
    return sorted(values, key=lambda name: -DIRECTION[metric] * values[name])


def section(root: Path) -> Section:
    whole_runs = Study(root, "whole_test_set")
    whole, control = five(whole_runs), five(Study(root, "control"))
    seeds = [run.seed for run in whole["sgd"].runs]
    chosen = Study(root, "benchmark", {"seed": seeds})
    chosen.groups = [g for g in chosen.groups if g.setting("optimizer.momentum") in (None, 0.9)]
    sampled = five(chosen)
    predicted = {name: _with_noise(whole_runs, group) for name, group in whole.items()}
    parts: dict[str, Table | str] = {"spread": _spread(chosen, whole_runs)}
    inside = 0
    ranks: list[list[Cell]] = []
    for metric in FLOORED:
        published = {name: TABLE6[CHOSEN[name]][metric].mean for name in NAMES}
        exact = {name: estimate(group, metric).mean for name, group in whole.items()}
        rows: list[list[Cell]] = []
        for name, label in NAMES.items():
            plain = published[name], noise_floor(sampled[name], metric)
            plain_cells = [Number(x, decimals=DECIMALS[metric]) for x in plain]
            expected = Number(predicted[name][metric] - exact[name], decimals=DECIMALS[metric])
            both = cell(sampled[name], metric), cell(whole[name], metric)
            moved = difference(sampled[name], whole[name], metric)
            inside += moved.ends[0] <= expected.mean <= moved.ends[1]
            rows.append([label, *plain_cells, *both, moved, expected])
        header = ["Published", "Floor", "Sampled", "Whole set", "Noise, seen", "Noise, simulated"]
        parts[metric.replace("-", "_")] = Table([metric, *header], rows)
        ranks.append(
            [
                metric,
                *(", ".join(map(NAMES.__getitem__, _order(v, metric))) for v in (published, exact)),
            ]
        )
    shares = {n: predicted[n]["GD"] - estimate(whole[n], "GD").mean for n in NAMES}
    parts["shares"] = ", ".join(
        f"{shares[n] / TABLE6[CHOSEN[n]]['GD'].mean:.0%} for {NAMES[n]}" for n in NAMES
    )
    parts["inside"] = f"{inside} of {len(FLOORED) * len(NAMES)}"
    parts["ranking"] = Table(["Best first", "Published", "Whole set"], ranks)
    order = _order({name: estimate(group, "GD").mean for name, group in whole.items()}, "GD")
    neighbours = {f"{NAMES[b]} minus {NAMES[a]}": (whole[b], whole[a]) for a, b in pairwise(order)}
    parts["neighbours"] = differences(neighbours, FLOORED)
    parts["control"] = Table(
        ["Optimizer", "GD", "GD of the control", "Due to new data", "TBP of the control"],
        [
            [
                label,
                cell(whole[n], "GD"),
                cell(control[n], "GD"),
                difference(whole[n], control[n], "GD"),
                cell(control[n], "TBP"),
            ]
            for n, label in NAMES.items()
        ],
    )
    return Section(parts, {})
