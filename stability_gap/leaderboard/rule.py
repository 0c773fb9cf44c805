"""The one rule that chooses among an entry's trials, and ranks the entries' results.

The most accurate plain candidate sets a bar. Of those that clear it, the least depth wins.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Protocol, TypeVar

from stability_gap.analysis import ranking
from stability_gap.analysis.ranking import BAR_LEVELS, Bar, levels_of, shortfalls
from stability_gap.errors import InputError
from stability_gap.metrics.collapse import has_collapsed
from stability_gap.runs.corrections import outdated_reason
from stability_gap.runs.measuring import chance_of, measure_run
from stability_gap.runs.store import Run

METRICS = ("depth", "area", *BAR_LEVELS)
VARIANT = "equations"  # Of the metrics in a ranking.


@dataclass(frozen=True)
class Scores:
    values: dict[str, float]
    faults: tuple[str, ...] = ()  # Why the values say nothing.


class Candidate(Protocol):
    @property
    def scores(self) -> Scores: ...


Ranked = TypeVar("Ranked", bound=Candidate)


def scores_of(run: Run, variant: str = VARIANT) -> Scores:
    metrics = measure_run(run, variant)
    found = metrics.overall | levels_of(metrics)
    values = {name: found[name] for name in METRICS}
    if any(map(math.isnan, values.values())):
        raise InputError(f"The run in {run.folder} has no task switch that can be measured.")
    faults = {
        "diverged": run.diverged,
        "collapsed": not run.diverged and has_collapsed(run.curves, chance_of(run)),
        "outdated": outdated_reason(run),
    }
    return Scores(values, tuple(fault for fault, is_present in faults.items() if is_present))


def pooled(seeds: Sequence[Scores]) -> Scores:
    """Average over seeds. A fault of one is a fault of the whole."""
    means = {name: fmean(seed.values[name] for seed in seeds) for name in METRICS}
    return Scores(means, tuple(sorted({fault for seed in seeds for fault in seed.faults})))


def bar_of(plain: Iterable[Candidate], margins: Mapping[str, float]) -> Bar:
    """Return the levels of the sound candidate whose levels sum highest, less the margins."""
    sound = [candidate.scores.values for candidate in plain if not candidate.scores.faults]
    if not sound:
        raise InputError(
            "All plain entries are diverged, collapsed or outdated, so there is no bar."
        )
    return ranking.bar_of(sound, margins)


def qualifies(scores: Scores, bar: Bar) -> bool:
    return not scores.faults and not shortfalls(scores.values, bar)


def ranked(candidates: Iterable[Ranked], bar: Bar) -> list[Ranked]:
    """Sort those that qualify by depth, then the others by their shortfall, and the faulty last."""

    def sort_key(candidate: Candidate) -> tuple[bool, float, float]:
        scores = candidate.scores
        shortfall = sum(shortfalls(scores.values, bar).values())
        return bool(scores.faults), shortfall, scores.values["depth"]

    return sorted(candidates, key=sort_key)
