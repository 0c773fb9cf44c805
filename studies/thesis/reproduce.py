"""Compute the thesis's runs again, and compare them with the stored ones."""

import math
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stability_gap.analysis.collect import collect
from stability_gap.analysis.pooling import mean_and_se, pool
from stability_gap.config.overrides import typed
from stability_gap.errors import InputError
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.definitions import THESIS_METRICS, compute_metrics
from stability_gap.runs.store import Run
from studies.thesis.agreement import LIMIT, spread
from studies.thesis.results import EXPERIMENTS

SAMPLING = ["eval.samples=2048", "eval.resample=true"]  # The thesis draws its test images afresh.
QUICK = {"benchmark": ["--multirun", "optimizer=sgd,nag,adagrad,rmsprop,adam", *SAMPLING]}
FULL = {name: [f"experiment={name}"] for name in EXPERIMENTS}


@dataclass(frozen=True)
class _Measured:
    record: dict[str, Any]
    curves: Curves
    metrics: dict[str, float]


@dataclass(frozen=True)
class Agreement:
    runs: int
    identical: int  # Runs whose curves equal the stored ones exactly.
    cells: int  # Means of one metric in one configuration.
    within: int

    @property
    def good(self) -> bool:
        return self.cells > 0 and self.within >= 0.9 * self.cells


def _measure(run: Run) -> _Measured:
    return _Measured(run.record, run.curves, compute_metrics(run.curves, "thesis").overall)


def check(new: Path, stored: Path) -> Agreement:
    """Compare new runs with stored ones, and their means too, since other CPUs round otherwise."""
    (fresh, problems) = collect([new], _measure)
    (old, _) = collect([stored], _measure)
    for problem in problems:
        print(problem, file=sys.stderr)
    references = {str(group.settings): group for group in pool(old)}
    identical = 0
    scores = []
    for group in pool(fresh):
        if (reference := references.get(str(group.settings))) is None:
            raise InputError(f"{new} has runs with settings that no run in {stored} has.")
        twins = {run.seed: run.value for run in reference.runs}
        for run in group.runs:
            if twin := twins.get(run.seed):
                if twin.record == run.value.record:  # Down to output_dir and the wall time.
                    raise InputError(f"{run.folder} is a copy of a stored run, not a new one.")
                accuracies = twin.curves.values, run.value.curves.values
                identical += np.array_equal(*accuracies, equal_nan=True)
        for metric in THESIS_METRICS:
            a, b = (
                mean_and_se([r.value.metrics[metric] for r in g.runs]) for g in (group, reference)
            )
            if b.n > 1:  # The stored runs give the spread, so one new run is enough.
                error = spread(b) * math.sqrt(1 / max(a.n, 1) + 1 / b.n)
                scores.append(abs(a.mean - b.mean) <= LIMIT * error)
    return Agreement(len(fresh), identical, len(scores), sum(scores))


def reproduce(out: Path, stored: Path, plan: dict[str, list[str]]) -> bool:
    """Run each experiment of `plan` below `out`. Returns whether all agree with the stored runs."""
    places = out.resolve(), stored.resolve()
    if places[0].is_relative_to(places[1]) or places[1].is_relative_to(places[0]):
        raise InputError(f"The new runs need a folder apart from the stored ones in {stored}.")
    for name in plan:
        if not (stored / name).is_dir():
            raise InputError(f"{stored / name} does not exist. Name the stored runs with --runs.")
    print(f"New runs go to {out}. To resume after a stop, name that folder again.", flush=True)
    good = True
    for name, overrides in plan.items():
        finished = _train(overrides, out / name)
        result = check(out / name, stored / name)
        print(
            f"{name}: {result.identical} of {result.runs} new runs equal the stored ones exactly; "
            f"{result.within} of {result.cells} means lie within {LIMIT} standard errors.",
            flush=True,
        )
        good &= finished and result.good
    print(
        "The stored results are reproduced." if good else "The stored results are NOT reproduced."
    )
    return good


def _train(overrides: Sequence[str], folder: Path) -> bool:
    where = f"output_dir={typed(str(folder))}"
    command = [sys.executable, "-m", "stability_gap.train", *overrides, where]
    return subprocess.run(command, check=False).returncode == 0
