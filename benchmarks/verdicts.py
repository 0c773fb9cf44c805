"""How often a run's verdict finds a fall: in simulated curves, and in the stored runs."""

import argparse
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.signal import lfilter

from stability_gap.evaluation.steps import StepRule
from stability_gap.metrics.curves import Curves, Values
from stability_gap.metrics.verdicts import FALLS, conclude, judge
from stability_gap.reporting.tables import align
from stability_gap.runs import store

STORED = Path(__file__).parents[1] / "multirun_outputs"
DENSE = StepRule("regular", 1)
NEAR_SWITCH = StepRule("near_switch", 1)
LIGHT = StepRule("light", 1, new_every=100)
SD = 0.3  # Of the simulated jitter, in points.
LEVEL = 80
# The steps of each task, and when they are evaluated.
LAYOUTS = {
    "2 × 500": ([500] * 2, DENSE),
    "4 × 500": ([500] * 4, DENSE),
    "4 × 500, near_switch": ([500] * 4, NEAR_SWITCH),
    "4 × 500, light": ([500] * 4, LIGHT),
    "10 × 100": ([100] * 10, DENSE),
    "10 × 500": ([500] * 10, DENSE),
    "120 + 80": ([120, 80], DENSE),
    "0 + 80": ([0, 80], DENSE),
}
Shape = tuple[int, int]  # Steps and tasks.
Simulation = Callable[[np.random.Generator, Shape], Values]


def normal(rng: np.random.Generator, shape: Shape, correlation: float = 0) -> Values:
    shocks = rng.normal(size=(shape[0] + 500, shape[1]))
    filtered = lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], shocks, axis=0)
    return LEVEL + SD * filtered[500:]


def heavy_tails(rng: np.random.Generator, shape: Shape) -> Values:
    return (LEVEL + SD * rng.standard_t(3, shape)).clip(1, 100)


def counts(rng: np.random.Generator, shape: Shape, right: int, samples: int) -> Values:
    """Evaluate a frozen model that gets `right` of 10,000 images right on fresh `samples`."""
    return 100 * rng.hypergeometric(right, 10_000 - right, samples, shape) / samples


def worsening(rng: np.random.Generator, shape: Shape) -> Values:
    return normal(rng, shape) - np.linspace(0, 10 * SD, shape[0])[:, None]


WITHOUT_GAP: dict[str, Simulation] = {
    "normal": normal,
    "96.5% of 2,048": partial(counts, right=9650, samples=2048),
    "99.5% of 2,048": partial(counts, right=9950, samples=2048),
    "99.5% of 200": partial(counts, right=9950, samples=200),
    "heavy tails: t, 3 df": heavy_tails,
    "AR(1), 0.5": partial(normal, correlation=0.5),
    "AR(1), 0.9": partial(normal, correlation=0.9),
    "AR(1), 0.99": partial(normal, correlation=0.99),
    "normal, worsening": worsening,
}
CASES = {name: (simulation, 0.0) for name, simulation in WITHOUT_GAP.items()} | {
    f"{name}, with a gap of 5 SD": (WITHOUT_GAP[name], 5 * SD) for name in ("normal", "AR(1), 0.9")
}


@cache
def due_values(bounds: tuple[int, ...], rule: StepRule) -> NDArray[np.bool_]:
    """Mark what the rule evaluates, as [steps, tasks]."""
    counts = np.zeros(bounds[-1] + 1, int)
    for task, (start, end) in enumerate(pairwise(bounds)):
        counts[start : end + 1] = task + 1
        counts[start + 1 : end] = [
            rule.due_tasks(step, start, end, task + 1) for step in range(start + 1, end)
        ]
    return np.arange(len(bounds) - 1) < counts[:, None]


def thinned(curves: Curves, rule: StepRule) -> Curves:
    due = due_values(curves.bounds, rule)[curves.steps]
    kept = due.any(1)
    return replace(
        curves, steps=curves.steps[kept], values=np.where(due, curves.values, np.nan)[kept]
    )


def simulate(simulation: Simulation, layout: str, gap: float, trials: int) -> tuple[float, float]:
    """Return the share of runs that find a fall, and the share that say "no gap".

    A `gap` lies in one window alone, the first, and only a find in that window counts.
    """
    lengths, rule = LAYOUTS[layout]
    *switches, end = np.cumsum(lengths).tolist()
    steps = np.arange(end + 1)
    time = (steps - switches[0]).clip(min=0) / 10
    dip = gap * time * np.exp(1 - time)  # It peaks ten steps after the switch.
    rng = np.random.default_rng(0)
    found = cleared = 0
    for _ in range(trials):
        values = simulation(rng, (end + 1, len(lengths)))
        values[:, 0] -= dip
        judged = judge(thinned(Curves(steps, values, tuple(switches)), rule))
        found += any(verdict.kind in FALLS for verdict in (judged[:1] if gap else judged))
        cleared += conclude(judged) == "no gap"
    return found / trials, cleared / trials


def simulated(trials: int) -> str:
    rows = [["% found (% no gap)", *LAYOUTS]]
    for name, (simulation, gap) in CASES.items():
        rates = (simulate(simulation, layout, gap, trials) for layout in LAYOUTS)
        rows.append([name, *(f"{100 * found:.1f} ({100 * clear:.0f})" for found, clear in rates)])
    return align(rows, left=[0])


def paired_rate(simulation: Simulation, layout: str, gap: float, trials: int) -> float:
    """Return the share of runs that find a fall against a control with the same first task."""
    lengths, rule = LAYOUTS[layout]
    switch, end = np.cumsum(lengths).tolist()
    steps = np.arange(end + 1)
    time = (steps - switch).clip(min=0) / 10
    kept = np.exp(-time)  # The share of the control's jitter that the run still has.
    rng = np.random.default_rng(0)
    found = 0
    for _ in range(trials):
        values = simulation(rng, (end + 1, 2))
        control = Curves(steps, values[:, [0, 0]], (switch,))
        old = kept * values[:, 0] + (1 - kept) * values[:, 1] - gap * time * np.exp(1 - time)
        run = thinned(Curves(steps, np.c_[old, old].clip(max=100), (switch,)), rule)
        found += judge(run, control=control)[0].kind in FALLS
    return found / trials


def paired(trials: int) -> str:
    layouts = ("2 × 500", "120 + 80", "0 + 80")
    rows = [["% found against a control", *layouts]]
    for name, (simulation, gap) in CASES.items():
        rates = (paired_rate(simulation, layout, gap, trials) for layout in layouts)
        rows.append([name, *(f"{100 * rate:.1f}" for rate in rates)])
    return align(rows, left=[0])


def stored() -> str:
    rows = [["runs", "optimizer", "windows found", "on near_switch", "on light", "findings"]]
    for experiment in ("control", "whole_test_set", "benchmark"):
        runs = defaultdict(list)
        for folder in store.find_runs([STORED / experiment]):
            runs[folder.name.split("_")[0]].append(store.read_run(folder).curves)
        for optimizer, group in runs.items():
            found = []
            for rule in (DENSE, NEAR_SWITCH, LIGHT):
                kinds = [v.kind for curves in group for v in judge(thinned(curves, rule))]
                found.append(f"{np.isin(kinds, FALLS).sum()} of {len(kinds)}")
            findings = Counter(conclude(judge(curves)) for curves in group)
            tally = ", ".join(f"{count} {finding}" for finding, count in findings.most_common())
            rows.append([experiment, optimizer, *found, tally])
    return align(rows, left=[0, 1, 5])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500, help="simulated runs for each cell")
    trials = parser.parse_args().trials
    print(simulated(trials), paired(min(trials, 200)), stored(), sep="\n\n")
