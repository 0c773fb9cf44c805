"""How often a verdict finds a fall beyond jitter: in simulated curves, and in the stored runs."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from scipy.signal import lfilter

from stability_gap.evaluation.steps import StepRule
from stability_gap.metrics.curves import Curves, Steps, Values
from stability_gap.metrics.scores import LOSS
from stability_gap.metrics.verdicts import FALLS, judge
from stability_gap.reporting.tables import align
from stability_gap.runs import store

TRIALS = 500
STORED = Path(__file__).parents[1] / "multirun_outputs"
DENSE, NEAR_SWITCH = StepRule("regular", 1), StepRule("near_switch", 1)
SCHEDULES = {"dense": DENSE, "every 5": StepRule("regular", 5), "near_switch": NEAR_SWITCH}
LENGTHS = ((500, 500), (120, 80), (0, 80))  # Steps before and after the switch.


def due_steps(bounds: tuple[int, ...], rule: StepRule) -> Steps:
    due = [s for a, b in pairwise(bounds) for s in range(a, b + 1) if rule.is_due(s, a, b)]
    return np.unique(due)


def simulated_losses(switch: int, end: int) -> dict[str, Values]:
    """Return [trials, steps] of each kind of curve, in units of its jitter's SD."""
    white = np.random.default_rng(0).normal(size=(TRIALS, 1000 + end + 1))
    steps = np.arange(end + 1)

    def correlated(phi: float, shocks: Values = white) -> Values:
        return lfilter([np.sqrt(1 - phi**2)], [1, -phi], shocks)

    kinds = {
        "white": white,
        "AR(1), 0.5": correlated(0.5),
        "AR(1), 0.9": correlated(0.9),
        "AR(1), 0.99": correlated(0.99),
        "smooth: 0.9 twice": correlated(0.9, correlated(0.9)),
        "random walk": white.cumsum(1),
        "heavy tails: t, 3 df": np.random.default_rng(1).standard_t(3, white.shape),
    }
    kinds = {name: values[:, 1000:] for name, values in kinds.items()}
    kinds["white, improving"] = kinds["white"] + 30 * np.exp(-3 * steps / end)
    kinds["white, worsening"] = kinds["white"] + 10 * steps / end
    time = (steps - switch).clip(min=0) / 10
    bump = time * np.exp(1 - time)  # It peaks at 1, ten steps after the switch.
    for name in ("white", "AR(1), 0.9"):
        kinds[f"{name}, with a gap of 5 SD"] = kinds[name] + 5 * bump
    return kinds


def simulated() -> str:
    rows: dict[str, list[str]] = defaultdict(list)
    for before, after in LENGTHS:
        rows["steps before + after"] += [f"{before} + {after}", "", ""]
        rows["curve"] += SCHEDULES
        for name, losses in simulated_losses(before, before + after).items():
            for rule in SCHEDULES.values():
                steps = due_steps((0, before, before + after), rule)
                tables = (np.column_stack([loss, loss]) for loss in 4 + losses[:, steps] / 250)
                kinds = [judge(Curves(steps, t, (before,), LOSS))[0].kind for t in tables]
                rows[name].append(f"{np.isin(kinds, FALLS).mean():.1%}")
    return align([[name, *cells] for name, cells in rows.items()], left=[0])


def count_kinds(curves: Curves, rule: StepRule) -> Counter[str]:
    """Count the verdicts of a run's dense curves, thinned to the steps of `rule`."""
    kept = np.isin(curves.steps, due_steps(curves.bounds, rule))
    thinned = replace(curves, steps=curves.steps[kept], values=curves.values[kept])
    return Counter(verdict.kind for verdict in judge(thinned))


def stored() -> str:
    rows = [["runs", "optimizer", "windows", "found", *FALLS, "found on near_switch"]]
    for experiment in ("control", "whole_test_set", "benchmark"):
        runs = defaultdict(list)
        for folder in store.find_runs([STORED / experiment]):
            runs[folder.name.split("_")[0]].append(store.read_run(folder).curves)
        for optimizer, group in runs.items():
            dense, near = (
                sum((count_kinds(curves, rule) for curves in group), Counter[str]())
                for rule in (DENSE, NEAR_SWITCH)
            )
            falls = [dense[kind] for kind in FALLS]
            counts = (dense.total(), sum(falls), *falls, sum(near[kind] for kind in FALLS))
            rows.append([experiment, optimizer, *map(str, counts)])
    return align(rows, left=[0, 1])


if __name__ == "__main__":
    print(simulated(), stored(), sep="\n\n")
