"""Pool runs that differ only in their seed."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Generic

import numpy as np
from numpy.typing import ArrayLike

from stability_gap.analysis.collect import Item, Problem, Value, Where, collect, with_implied
from stability_gap.config.identity import show
from stability_gap.errors import InputError
from stability_gap.metrics.definitions import DIRECTION, METRICS, Metrics
from stability_gap.metrics.noise import FLOORED
from stability_gap.runs.measuring import measure_run

NAMES = ("name", "optimizer")  # What a run from outside and one of our own are known by.
_ADDED = ("branch.optimizer",)  # Shown even if all that have it agree.


@dataclass(frozen=True)
class Estimate:
    mean: float
    se: float  # NaN below two values.
    n: int


@dataclass(frozen=True, eq=False)
class Group(Generic[Value]):
    """One configuration. `runs` are those that count in its means."""

    settings: dict[str, Any]
    runs: list[Item[Value]]
    diverged: int

    @cached_property
    def known(self) -> dict[str, Any]:
        return with_implied(self.settings)

    def setting(self, key: str) -> Any:
        return self.known.get(key)

    def label(self, keys: Sequence[str]) -> str:
        present = (key for key in keys if self.setting(key) is not None)
        return " ".join(f"{key}={show(self.setting(key))}" for key in present)


def mean_and_se(values: ArrayLike) -> Estimate:
    """Of the defined values, with the sample standard deviation."""
    array = np.asarray(values, float)
    array = array[~np.isnan(array)]
    n = len(array)
    se = float(array.std(ddof=1)) / math.sqrt(n) if n > 1 else math.nan
    return Estimate(float(array.mean()) if n else math.nan, se, n)


def estimate(group: Group[Metrics], metric: str) -> Estimate:
    return mean_and_se([run.value.overall[metric] for run in group.runs])


def noise_floor(group: Group[Metrics], metric: str) -> float:
    return mean_and_se([run.value.floor[f"{metric}_floor"] for run in group.runs]).mean


def paired(first: Group[Metrics], second: Group[Metrics], metric: str) -> list[float]:
    """`first` minus `second` for each seed that defines the metric in both.

    Runs with one seed share their initialisation, batches and test images.
    """
    a, b = ({run.seed: run.value.overall[metric] for run in g.runs} for g in (first, second))
    return [a[seed] - b[seed] for seed in a if seed in b and not math.isnan(a[seed] - b[seed])]


def count(group: Group[Metrics], what: str) -> int:
    return sum(run.value.counts[what] for run in group.runs)


def _order(value: Any) -> tuple[Any, ...]:
    """Sorts values of any mix of types: numbers by size, lists by their items."""
    if isinstance(value, tuple):
        return (2, tuple(map(_order, value)))
    return (1, value) if isinstance(value, int | float) else (3, value) if value else (0,)


def _key_order(key: str) -> tuple[bool, bool, bool, str]:
    return key not in NAMES, key != "optimizer.lr", not key.startswith("optimizer"), key


def pool(items: Iterable[Item[Value]], include_diverged: bool = False) -> list[Group[Value]]:
    alike: dict[str, list[Item[Value]]] = {}
    for item in sorted(items, key=lambda item: _order(item.seed)):
        alike.setdefault(json.dumps(item.settings), []).append(item)
    groups = [
        Group(
            runs[0].settings,
            [run for run in runs if include_diverged or not run.diverged],
            sum(run.diverged for run in runs),
        )
        for runs in alike.values()
    ]
    keys = sorted({key for group in groups for key in group.settings}, key=_key_order)
    return sorted(groups, key=lambda group: [_order(group.setting(key)) for key in keys])


def differing(groups: Sequence[Group[Any]]) -> list[str]:
    """The name or optimizer, and the settings that differ between groups.

    What only follows from the others, such as `optimizer.nesterov`, is shown only where two groups
    would look alike without it.
    """
    keys = sorted({key for group in groups for key in group.settings}, key=_key_order)

    def rows(chosen: Sequence[str]) -> int:
        return len({tuple(show(group.setting(key)) for key in chosen) for group in groups})

    def varies(key: str) -> bool:
        having = (g for g in groups if key in g.known)
        return len({show(group.setting(key)) for group in having}) > 1

    derived = (
        "bounds",
        *(f"{g}._target_" for g in ("optimizer", "method", "data", "branch.optimizer")),
    )
    shown = [
        key
        for key in keys
        if key in NAMES or (key not in derived and (varies(key) or key in _ADDED))
    ]
    for key in sorted(keys, key=lambda key: key in derived):
        if rows([*shown, key]) > rows(shown):
            shown.append(key)
    return sorted(shown, key=_key_order)


def best_per_optimizer(groups: Sequence[Group[Metrics]], metric: str) -> list[Group[Metrics]]:
    """Only the optimizer's own settings compete. One that ever diverged ranks below the others."""
    if metric not in DIRECTION:
        raise InputError(f"Cannot rank by '{metric}'. Choose from: {', '.join(DIRECTION)}.")
    if all(math.isnan(estimate(group, metric).mean) for group in groups):
        raise InputError(f"Cannot rank by {metric}: it is undefined for all of these runs.")

    def merit(group: Group[Metrics]) -> tuple[bool, bool, float]:
        score = DIRECTION[metric] * estimate(group, metric).mean
        return not math.isnan(score), not group.diverged, score

    rivals: dict[str, list[Group[Metrics]]] = {}
    for group in groups:
        rest = {k: v for k, v in group.settings.items() if not k.startswith("optimizer.")}
        rivals.setdefault(json.dumps(rest), []).append(group)
    return [max(contest, key=merit) for contest in rivals.values()]


@dataclass(frozen=True)
class Summary:
    groups: list[Group[Metrics]]
    keys: list[str]
    problems: list[Problem]

    def records(self, metrics: Sequence[str] = METRICS) -> list[dict[str, Any]]:
        """A flat row per configuration."""
        rows = []
        for group in self.groups:
            row = {key: group.setting(key) for key in self.keys} | {"n": len(group.runs)}
            for metric in metrics:
                value = estimate(group, metric)
                row |= {metric: value.mean, f"{metric}_se": value.se}
            row |= {what: count(group, what) for what in ("windows", "never_recovered")}
            floors = {f"{m}_floor": noise_floor(group, m) for m in FLOORED if m in metrics}
            rows.append(row | {"diverged": group.diverged} | floors)
        return rows


def summarise_runs(
    roots: Iterable[Path],
    variant: str = "thesis",
    where: Where | None = None,
    best: str | None = None,
    include_diverged: bool = False,
) -> Summary:
    items, problems = collect(roots, lambda run: measure_run(run, variant), where)
    return summarise_items(items, problems, best, include_diverged)


def summarise_items(
    items: Sequence[Item[Metrics]],
    problems: list[Problem],
    best: str | None = None,
    include_diverged: bool = False,
) -> Summary:
    groups = pool(items, include_diverged)
    keys = differing(groups)
    if best:
        groups = best_per_optimizer(groups, best)
    notes = _notes(groups, keys)
    if any(item.diverged for item in items):
        notes.append(f"diverged runs are {'in' if include_diverged else 'left out of'} the means")
    return Summary(groups, keys, problems + [Problem("", "note", note) for note in notes])


def _notes(groups: Sequence[Group[Metrics]], keys: Sequence[str]) -> list[str]:
    notes, sparse = [], 1
    for group in groups:
        for metric in METRICS:
            if 0 < (n := estimate(group, metric).n) < len(group.runs):
                share = f"{n} of {len(group.runs)} runs"
                notes.append(f"{group.label(keys)}: {metric} is defined in only {share}")
        resolutions = (run.value.resolution for run in group.runs if run.value.counts["windows"])
        sparse = max([sparse, *resolutions])
    if sparse > 1:
        notes.append(f"evaluations are up to {sparse} steps apart and can miss the bottom of a gap")
    return notes
