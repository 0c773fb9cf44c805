"""Which configurations may be ranked against each other, and which is best.

A network that learns little has little to lose, and so has a small gap. A gap can therefore win
only if its configuration clears the bar: the accuracies of the most accurate candidate, less a
margin. The leaderboard and `--best` both use that bar.
"""

import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from stability_gap.analysis.collect import Item
from stability_gap.analysis.conditions import MEASUREMENT, SCORE_KEYS, split_by_conditions
from stability_gap.analysis.pooling import Group, by_score, estimate, mean_and_se
from stability_gap.errors import InputError
from stability_gap.metrics.definitions import DIRECTION, Metrics, direction
from stability_gap.metrics.scores import ACCURACY, Score

Levels = Mapping[str, float]  # A value for each of `BAR_LEVELS`, among any others.
Bar = Mapping[str, float]  # The worst value that each level may have.

BAR_LEVELS = ("ACC", "baseline", "anytime-ACC")
# In points, or in percent of the level for a score that is no percentage.
MARGINS: Mapping[str, float] = {"ACC": 1, "baseline": 1, "anytime-ACC": 2}
_BRANCH = "branch."
_ROUNDING = 1e-11  # Of a level.
# The settings that say what is measured, by their keys or the first part of those. All others say
# how the model trains, which is what a ranking is about. `dataset` and `benchmark` are users'.
_ASPECTS: dict[str, str | None] = {
    **dict.fromkeys(("data", "dataset"), "data"),
    **dict.fromkeys(("scenario", "benchmark", "diagnosis", "bounds"), "tasks"),
    **dict.fromkeys(("eval.samples", "eval.resample", "eval.split"), "test set"),
    **dict.fromkeys(SCORE_KEYS, "score"),
    "eval": "evaluation schedule",
    "init_weights": "initial weights",
    **dict.fromkeys(("data.verify", "data.augment", "eval.average")),
    **dict.fromkeys(("scenario.batch_size", "scenario.growing")),
}


def levels_of(metrics: Metrics) -> dict[str, float]:
    """Return a run's `BAR_LEVELS`. `baseline` is the mean level that `depth` is measured from."""
    bases: dict[int, list[float]] = {}
    for (task, _), gap in metrics.windows.items():
        bases.setdefault(task, []).append(gap.base)
    baseline = fmean(map(fmean, bases.values())) if bases else math.nan
    values = metrics.overall | {"baseline": baseline}
    return {level: values[level] for level in BAR_LEVELS}


def bar_of(
    candidates: Sequence[Levels], margins: Mapping[str, float] = MARGINS, score: Score = ACCURACY
) -> Bar:
    """Return the levels of the candidate with the best sum of them, less the margins.

    A level that some candidate lacks, as under sparse evaluation, is no part of the bar.
    """
    known = [
        level
        for level in BAR_LEVELS
        if not any(math.isnan(candidate[level]) for candidate in candidates)
    ]
    best = max(
        candidates, key=lambda candidate: score.sign * sum(candidate[level] for level in known)
    )
    bar = {}
    for level in known:
        point = 1 if score.unit == "%" else abs(best[level]) / 100
        bar[level] = best[level] - score.sign * margins[level] * point
    return bar


def shortfalls(levels: Levels, bar: Bar, score: Score = ACCURACY) -> dict[str, float]:
    """Return the levels that miss the bar by more than rounding, each with its shortfall."""
    missing = {level: score.sign * (bar[level] - levels[level]) for level in bar}
    return {
        level: amount for level, amount in missing.items() if amount > _ROUNDING * abs(bar[level])
    }


def aspect_of(key: str) -> str | None:
    """Return the aspect of the measurement that a setting describes, or None if it is training."""
    key = key.removeprefix(_BRANCH)
    return _ASPECTS.get(key, _ASPECTS.get(key.partition(".")[0]))


def _measurement(group: Group[Any]) -> dict[str, Any]:
    """Return the settings that say what is measured. A branch's count where they change any."""
    facts = {}
    for key, value in sorted(group.known.items()):
        is_unchanged = key.startswith(_BRANCH) and value == group.setting(key.removeprefix(_BRANCH))
        if aspect_of(key) and value is not None and not is_unchanged:
            facts[key] = value
    return facts


def comparable_groups(groups: Sequence[Group[Any]]) -> list[list[Group[Any]]]:
    """Split the configurations into sets that measure the same thing in the same way."""
    return split_by_conditions(
        groups, lambda g: json.dumps(_measurement(g)), lambda g: g.conditions
    )


def differing_aspects(first: Group[Any], second: Group[Any]) -> list[str]:
    """Return the aspects of the measurement in which two configurations are not known to agree."""
    a = _measurement(first)
    b = _measurement(second)
    aspects = {aspect_of(key) for key in a.keys() | b.keys() if a.get(key) != b.get(key)}
    for key, aspect in MEASUREMENT.items():
        if len({first.conditions[key], second.conditions[key]} - {None}) > 1:
            aspects.add(aspect)
    return sorted(filter(None, aspects))


def is_bound(runs: Iterable[Item[Metrics]], metric: str) -> bool:
    """Return whether a mean over `runs` is only a lower bound, as a window never recovered."""
    return metric == "TBP" and any(run.value.counts["never_recovered"] for run in runs)


def below_the_bar(groups: Sequence[Group[Metrics]]) -> dict[Group[Metrics], list[str]]:
    """Return the configurations that miss the bar, each with the levels that it misses."""
    low: dict[Group[Metrics], list[str]] = {}
    for alike in comparable_groups(groups):
        missed = _group_shortfalls(alike, _unmitigated(alike) or alike)
        low |= {group: list(levels) for group, levels in missed.items() if levels}
    return low


def _unmitigated(groups: Sequence[Group[Metrics]]) -> list[Group[Metrics]]:
    """Return the configurations that have no mitigation and no fault."""
    return [g for g in groups if not g.is_mitigated and not g.faults]


def _group_shortfalls(
    groups: Sequence[Group[Metrics]], references: Sequence[Group[Metrics]]
) -> dict[Group[Metrics], dict[str, float]]:
    """Return by how much `groups` miss the bar that the most accurate of `references` sets."""
    candidates = [g for g in references if not g.faults] or [g for g in references if g.runs]
    if not candidates:
        return {group: {} for group in groups}
    score = candidates[0].score
    bar = bar_of([_mean_levels(group) for group in candidates], score=score)
    return {group: shortfalls(_mean_levels(group), bar, score) for group in groups}


def _mean_levels(group: Group[Metrics]) -> Levels:
    runs = [levels_of(run.value) for run in group.runs]
    return {level: mean_and_se([run[level] for run in runs]).mean for level in BAR_LEVELS}


def _can_be_best(group: Group[Metrics], metric: str) -> bool:
    return not group.flags and estimate(group, metric).n > 1


def _signed_mean(group: Group[Metrics], metric: str) -> float:
    """Return a metric's mean with the sign under which higher is better."""
    return direction(metric, group.score) * estimate(group, metric).mean


def best_groups(
    groups: Sequence[Group[Metrics]], metric: str, barred: Collection[Group[Metrics]] = ()
) -> list[Group[Metrics]]:
    """Return the best of each set of two or more comparable configurations.

    A configuration that is flagged, or among `barred`, is never the best.
    """
    if metric not in DIRECTION:
        return []
    best = []
    for rivals in comparable_groups(groups):
        means = {group: _signed_mean(group, metric) for group in rivals}
        if sum(not math.isnan(mean) for mean in means.values()) > 1:
            eligible = [g for g in rivals if _can_be_best(g, metric) and g not in barred]
            top = max((means[group] for group in eligible), default=math.nan)
            best += [group for group in eligible if means[group] == top]
    return best


def best_per_optimizer(groups: Sequence[Group[Metrics]], metric: str) -> list[Group[Metrics]]:
    """Keep the best of the configurations that differ only in their optimizer's settings.

    The ranking goes by these rules, in turn: no faults; the least shortfall from the bar, unless
    `metric` is one of its levels; more than one run; the best mean.
    """
    if metric not in DIRECTION:
        raise InputError(f"Cannot rank by '{metric}'. Choose from: {', '.join(DIRECTION)}.")
    for score, part in (parts := by_score(groups)).items():
        if all(math.isnan(estimate(group, metric).mean) for group in part):
            runs = f"the runs of {score.label}" if len(parts) > 1 else "these runs"
            raise InputError(f"Cannot rank by {metric}: it is undefined for all of {runs}.")

    def other_settings(group: Group[Metrics]) -> str:
        return json.dumps(
            {k: v for k, v in group.settings.items() if not k.startswith("optimizer.")}
        )

    like = {group: alike for alike in comparable_groups(groups) for group in alike}
    return [
        _winner(rivals, _unmitigated(like[rivals[0]]), metric)
        for rivals in split_by_conditions(groups, other_settings, lambda g: g.conditions)
    ]


def _winner(
    rivals: Sequence[Group[Metrics]], plain: Sequence[Group[Metrics]], metric: str
) -> Group[Metrics]:
    """Choose the best of `rivals`. The bar comes from the best of them and the `plain` ones."""
    missed = _group_shortfalls(rivals, [] if metric in BAR_LEVELS else [*plain, *rivals])

    def rank_key(group: Group[Metrics]) -> tuple[bool, bool, float, bool, float]:
        mean = _signed_mean(group, metric)
        shortfall = sum(missed[group].values())
        return not math.isnan(mean), not group.faults, -shortfall, _can_be_best(group, metric), mean

    return max(rivals, key=rank_key)
