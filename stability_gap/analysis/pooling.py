"""Pool runs that differ only in their seed."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic

import numpy as np
from numpy.typing import ArrayLike

from stability_gap.analysis.collect import Item, Value
from stability_gap.analysis.conditions import (
    CONDITIONS,
    OUTDATED,
    SCORE_KEYS,
    Conditions,
    score_order,
)
from stability_gap.analysis.filters import with_implied
from stability_gap.config.identity import show
from stability_gap.metrics.definitions import Metrics
from stability_gap.metrics.scores import Score

NAMES = ("name", "optimizer")  # The setting that names a recording or log, and a run of ours.
_BRANCH_PARTS = ("branch.optimizer", "branch.method", "branch.mitigation")


@dataclass(frozen=True)
class Estimate:
    mean: float
    se: float  # NaN below two values, and where some are copies.
    n: int


@dataclass(frozen=True, eq=False)
class Group(Generic[Value]):
    """One configuration. `runs` are those that count in its means."""

    settings: dict[str, Any]
    conditions: Conditions
    score: Score
    apart: tuple[str, ...]  # The conditions that tell it from others with the same settings.
    runs: list[Item[Value]]
    diverged: int

    @property
    def collapsed(self) -> int:
        return sum(run.collapsed for run in self.runs)

    @property
    def copies(self) -> int:
        return sum(run.copy for run in self.runs)

    @property
    def outdated(self) -> bool:
        return self.conditions[OUTDATED]

    @property
    def measures_all_tasks(self) -> bool:
        return len(self.conditions["tasks_measured"]) == len(self.settings["bounds"]) - 1

    @property
    def is_mitigated(self) -> bool:
        in_trunk = self.setting("mitigation") not in (None, "none")
        return in_trunk or bool(self.setting("branch.mitigation"))

    @property
    def faults(self) -> list[str]:
        """What is wrong with its runs, such as "2 diverged"."""
        counts = {"diverged": self.diverged, "collapsed": self.collapsed, "copied": self.copies}
        faults = [f"{number} {what}" for what, number in counts.items() if number]
        return [*faults, OUTDATED] if self.outdated else faults

    @property
    def flags(self) -> list[str]:
        """Its faults, and any other reason why it cannot be the best of a table."""
        return [*self.faults, "single run"] if len(self.runs) == 1 else self.faults

    @cached_property
    def known(self) -> dict[str, Any]:
        return with_implied(self.settings)

    def setting(self, key: str) -> Any:
        return self.known.get(key)

    def label(self, keys: Sequence[str]) -> str:
        """Name the configuration by the settings `keys` and the conditions that set it apart."""
        pairs = [(key, self.setting(key)) for key in keys if self.setting(key) is not None]
        pairs += [(key, self.conditions[key]) for key in self.apart]
        if self.outdated:
            pairs.append((OUTDATED, True))
        return " ".join(f"{key}={show(value)}" for key, value in pairs)


def mean_and_se(values: ArrayLike) -> Estimate:
    """Return the mean and standard error of the defined values, by the sample deviation."""
    array = np.asarray(values, float)
    array = array[~np.isnan(array)]
    n = len(array)
    se = float(array.std(ddof=1)) / math.sqrt(n) if n > 1 else math.nan
    return Estimate(float(array.mean()) if n else math.nan, se, n)


def estimate(group: Group[Metrics], metric: str) -> Estimate:
    """Return a metric's mean and standard error. The error is NaN if some runs are copies."""
    found = mean_and_se([run.value.overall[metric] for run in group.runs])
    return replace(found, se=math.nan) if group.copies else found


def noise_floor(group: Group[Metrics], metric: str) -> float:
    return mean_and_se([run.value.floor[f"{metric}_floor"] for run in group.runs]).mean


def paired(first: Group[Metrics], second: Group[Metrics], metric: str) -> list[float]:
    """Return `first` minus `second` for each seed that defines the metric in both.

    Runs with one seed share their initialisation, batches and test images.
    """
    a, b = ({run.seed: run.value.overall[metric] for run in g.runs} for g in (first, second))
    return [a[seed] - b[seed] for seed in a if seed in b and not math.isnan(a[seed] - b[seed])]


def count(group: Group[Metrics], what: str) -> int:
    return sum(run.value.counts[what] for run in group.runs)


def magnitude(groups: Iterable[Group[Metrics]]) -> float:
    """Return the smallest typical value of the runs' score, which sets the decimals shown."""
    return min((run.value.magnitude for group in groups for run in group.runs), default=1.0)


def by_score(groups: Iterable[Group[Value]]) -> dict[Score, list[Group[Value]]]:
    """Split configurations by their score, with accuracy first."""
    parts: dict[Score, list[Group[Value]]] = {}
    for group in sorted(groups, key=lambda group: score_order(group.score)):
        parts.setdefault(group.score, []).append(group)
    return parts


def value_order(value: Any) -> tuple[Any, ...]:
    """Make a sort key for any mix of types: numbers by size, lists by their items."""
    if isinstance(value, tuple):
        return (2, tuple(map(value_order, value)))
    return (1, value) if isinstance(value, int | float) else (3, value) if value else (0,)


def _key_order(key: str) -> tuple[bool, bool, bool, str]:
    return key not in NAMES, key != "optimizer.lr", not key.startswith("optimizer"), key


def pool(items: Iterable[Item[Value]], include_diverged: bool = False) -> list[Group[Value]]:
    """Group the runs that agree in their settings and conditions, by score and settings."""
    by_settings: dict[str, dict[str, list[Item[Value]]]] = {}
    for item in sorted(items, key=lambda item: (item.conditions[OUTDATED], value_order(item.seed))):
        pools = by_settings.setdefault(json.dumps(item.settings), {})
        pools.setdefault(json.dumps(item.conditions), []).append(item)
    groups = []
    for pools in by_settings.values():
        for runs in pools.values():
            own = runs[0].conditions
            others = [other[0].conditions for other in pools.values()]
            others = [other for other in others if other[OUTDATED] == own[OUTDATED]]
            apart = tuple(key for key in CONDITIONS if any(o[key] != own[key] for o in others))
            counted = [run for run in runs if include_diverged or not run.diverged]
            diverged = sum(run.diverged for run in runs)
            groups.append(Group(runs[0].settings, own, runs[0].score, apart, counted, diverged))
    keys = sorted({key for group in groups for key in group.settings}, key=_key_order)
    groups.sort(key=lambda group: [value_order(group.setting(key)) for key in keys])
    return sorted(groups, key=lambda group: score_order(group.score))


def differing(groups: Sequence[Group[Any]]) -> list[str]:
    """Return the name or optimizer, and the settings that differ between groups.

    What only follows from the others, such as `optimizer.nesterov`, is shown only where two groups
    would look alike without it. The score is not among them, since each output names it itself.
    """
    keys = sorted({key for group in groups for key in group.settings} - SCORE_KEYS, key=_key_order)

    def rows(chosen: Sequence[str]) -> int:
        return len({(g.score, *(show(g.setting(key)) for key in chosen)) for g in groups})

    def varies(key: str) -> bool:
        having = (g for g in groups if key in g.known)
        return len({show(group.setting(key)) for group in having}) > 1

    def is_added(key: str) -> bool:
        """Whether it names a branch's part, or is a change that some runs lack altogether."""
        in_named_part = any(key.startswith(f"{part}.") and part in keys for part in _BRANCH_PARTS)
        is_change = key == "adapter" or key.startswith(("branch.", "lr_factors."))
        is_partial = is_change and not in_named_part and bool(varying(groups, [key]))
        return key in _BRANCH_PARTS or is_partial

    derived = (
        "bounds",
        *(f"{g}._target_" for g in ("optimizer", "method", "data", *_BRANCH_PARTS)),
    )
    shown = [
        key
        for key in keys
        if key in NAMES or (key not in derived and (varies(key) or is_added(key)))
    ]
    for key in sorted(keys, key=lambda key: key in derived):
        if rows([*shown, key]) > rows(shown):
            shown.append(key)
    return sorted(shown, key=_key_order)


def varying(groups: Sequence[Group[Any]], keys: Iterable[str]) -> list[str]:
    """Return those of `keys` in which `groups` differ, also by lacking one."""
    return [key for key in keys if len({show(group.setting(key)) for group in groups}) > 1]
