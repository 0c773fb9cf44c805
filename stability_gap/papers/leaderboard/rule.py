"""The one rule that chooses among an entry's trials, and ranks the entries' results.

The most accurate plain candidate sets a bar. Of those that clear it, the least depth wins.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Protocol, TypeVar

from stability_gap.errors import InputError
from stability_gap.metrics.collapse import has_collapsed
from stability_gap.runs.corrections import outdated_reason
from stability_gap.runs.measuring import chance_of, measure_run
from stability_gap.runs.store import Run

LEVELS = ("ACC", "baseline", "anytime-ACC")
METRICS = ("depth", "area", *LEVELS)
Bar = Mapping[str, float]  # The least value of each of the levels.


@dataclass(frozen=True)
class Scores:
    values: dict[str, float]
    faults: tuple[str, ...] = ()  # Why the values say nothing.


class Candidate(Protocol):
    @property
    def scores(self) -> Scores: ...


Ranked = TypeVar("Ranked", bound=Candidate)


def scores_of(run: Run) -> Scores:
    """Score one run. `baseline` is the level that its depth is measured from, averaged alike."""
    metrics = measure_run(run)
    bases: dict[int, list[float]] = {}
    for (task, _), gap in metrics.windows.items():
        bases.setdefault(task, []).append(gap.base)
    found = metrics.overall | {"baseline": fmean(map(fmean, bases.values())) if bases else math.nan}
    values = {name: found[name] for name in METRICS}
    if any(map(math.isnan, values.values())):
        raise InputError(f"The run in {run.folder} has no task switch that can be measured.")
    faults = {
        "diverged": run.diverged,
        "collapsed": not run.diverged and has_collapsed(run.curves, chance_of(run)),
        "outdated": outdated_reason(run),
    }
    return Scores(values, tuple(fault for fault, holds in faults.items() if holds))


def pooled(seeds: Sequence[Scores]) -> Scores:
    """Average over seeds. A fault of one is a fault of the whole."""
    means = {name: fmean(seed.values[name] for seed in seeds) for name in METRICS}
    return Scores(means, tuple(sorted({fault for seed in seeds for fault in seed.faults})))


def bar_of(plain: Iterable[Candidate], margins: Mapping[str, float]) -> Bar:
    """Return the levels of the sound candidate whose levels sum highest, less the margins."""
    sound = [candidate.scores.values for candidate in plain if not candidate.scores.faults]
    if not sound:
        raise InputError("No plain entry has trained soundly, so nothing sets the bar.")
    best = max(sound, key=lambda values: sum(values[level] for level in LEVELS))
    return {level: best[level] - margins[level] for level in LEVELS}


def shortfalls(scores: Scores, bar: Bar) -> dict[str, float]:
    """Return by how many points each level misses the bar, if it does by more than rounding."""
    missing = {level: bar[level] - scores.values[level] for level in LEVELS}
    return {level: points for level, points in missing.items() if points > 1e-9}


def qualifies(scores: Scores, bar: Bar) -> bool:
    return not scores.faults and not shortfalls(scores, bar)


def ranked(candidates: Iterable[Ranked], bar: Bar) -> list[Ranked]:
    """Sort those that qualify by depth, then the others by their shortfall, and the faulty last."""

    def place(candidate: Candidate) -> tuple[bool, float, float]:
        scores = candidate.scores
        return bool(scores.faults), sum(shortfalls(scores, bar).values()), scores.values["depth"]

    return sorted(candidates, key=place)
