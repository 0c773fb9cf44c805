"""Which configurations may be ranked against each other, and which is best."""

import json
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from stability_gap.analysis import accuracy_bar
from stability_gap.analysis.collect import Item
from stability_gap.analysis.conditions import MEASUREMENT, like_sets
from stability_gap.analysis.pooling import Group, by_score, estimate, mean_and_se
from stability_gap.analysis.scores import SCORE_KEYS
from stability_gap.errors import InputError
from stability_gap.metrics.definitions import DIRECTION, Metrics, direction

# The settings that say what is measured, by their keys or the first part of those. All others say
# how the model trains, which is what a ranking is about. `dataset` and `benchmark` are users'.
_ASPECTS: dict[str, str | None] = {
    **dict.fromkeys(("data", "dataset"), "data"),
    **dict.fromkeys(("scenario", "benchmark", "bounds"), "tasks"),
    **dict.fromkeys(("eval.samples", "eval.resample", "eval.split"), "test set"),
    **dict.fromkeys(SCORE_KEYS, "score"),
    "eval": "evaluation schedule",
    "init_weights": "initial weights",
    **dict.fromkeys(("data.verify", "scenario.batch_size", "scenario.growing", "eval.average")),
}


def aspect_of(key: str) -> str | None:
    """Return the aspect of the measurement that a setting describes, or None if it is training."""
    return _ASPECTS.get(key, _ASPECTS.get(key.partition(".")[0]))


def _measurement(group: Group[Any]) -> dict[str, Any]:
    known = sorted(group.known.items())
    return {key: value for key, value in known if aspect_of(key) and value is not None}


def like_groups(groups: Sequence[Group[Any]]) -> list[list[Group[Any]]]:
    """Split the configurations into sets that measure the same thing in the same way."""
    return like_sets(groups, lambda g: json.dumps(_measurement(g)), lambda g: g.conditions)


def unlike_in(first: Group[Any], second: Group[Any]) -> list[str]:
    """Return the aspects of the measurement in which two configurations are not known to agree."""
    a, b = _measurement(first), _measurement(second)
    aspects = {aspect_of(key) for key in a.keys() | b.keys() if a.get(key) != b.get(key)}
    for key, aspect in MEASUREMENT.items():
        if len({first.conditions[key], second.conditions[key]} - {None}) > 1:
            aspects.add(aspect)
    return sorted(filter(None, aspects))


def is_bound(runs: Iterable[Item[Metrics]], metric: str) -> bool:
    """Return whether a mean over `runs` is only a lower bound, as a window never recovered."""
    return metric == "TBP" and any(run.value.counts["never_recovered"] for run in runs)


def below_the_bar(groups: Sequence[Group[Metrics]]) -> dict[Group[Metrics], list[str]]:
    """Return the configurations that miss the bar of their like, with the levels that do."""
    low: dict[Group[Metrics], list[str]] = {}
    for alike in like_groups(groups):
        missed = _shortfalls(alike, _plain(alike) or alike)
        low |= {group: list(levels) for group, levels in missed.items() if levels}
    return low


def _plain(groups: Sequence[Group[Metrics]]) -> list[Group[Metrics]]:
    """Return the sound configurations without a mitigation."""
    return [g for g in groups if g.setting("mitigation") in (None, "none") and not g.faults]


def _shortfalls(
    groups: Sequence[Group[Metrics]], setters: Sequence[Group[Metrics]]
) -> dict[Group[Metrics], dict[str, float]]:
    """Return by how much `groups` miss the bar that the most accurate of `setters` sets."""
    candidates = [g for g in setters if not g.faults] or [g for g in setters if g.runs]
    if not candidates:
        return {group: {} for group in groups}
    score = candidates[0].score
    bar = accuracy_bar.bar_of([_levels(group) for group in candidates], score=score)
    return {group: accuracy_bar.shortfalls(_levels(group), bar, score) for group in groups}


def _levels(group: Group[Metrics]) -> accuracy_bar.Levels:
    runs = [accuracy_bar.levels_of(run.value) for run in group.runs]
    return {level: mean_and_se([run[level] for run in runs]).mean for level in accuracy_bar.LEVELS}


def _can_be_best(group: Group[Metrics], metric: str) -> bool:
    return not group.flags and estimate(group, metric).n > 1


def _goodness(group: Group[Metrics], metric: str) -> float:
    """Return a metric's mean with the sign under which higher is better."""
    return direction(metric, group.score) * estimate(group, metric).mean


def best_groups(
    groups: Sequence[Group[Metrics]], metric: str, barred: Collection[Group[Metrics]] = ()
) -> list[Group[Metrics]]:
    """Return the best of each set of like configurations that offers a choice.

    None is flagged, or among `barred`.
    """
    if metric not in DIRECTION:
        return []
    best = []
    for rivals in like_groups(groups):
        means = {group: _goodness(group, metric) for group in rivals}
        if sum(not math.isnan(mean) for mean in means.values()) > 1:
            sound = [g for g in rivals if _can_be_best(g, metric) and g not in barred]
            top = max((means[group] for group in sound), default=math.nan)
            best += [group for group in sound if means[group] == top]
    return best


def best_per_optimizer(groups: Sequence[Group[Metrics]], metric: str) -> list[Group[Metrics]]:
    """Keep the best of the like configurations that differ only in the optimizer's own settings.

    Unless `metric` is one of the bar's levels, those that clear the bar come first, and the others
    in the order of their shortfall. Next, a single run ranks below those with several. One with any
    other flag ranks last.
    """
    if metric not in DIRECTION:
        raise InputError(f"Cannot rank by '{metric}'. Choose from: {', '.join(DIRECTION)}.")
    for score, part in (parts := by_score(groups)).items():
        if all(math.isnan(estimate(group, metric).mean) for group in part):
            runs = f"the runs of {score.label}" if len(parts) > 1 else "these runs"
            raise InputError(f"Cannot rank by {metric}: it is undefined for all of {runs}.")

    def rest(group: Group[Metrics]) -> str:
        return json.dumps(
            {k: v for k, v in group.settings.items() if not k.startswith("optimizer.")}
        )

    like = {group: alike for alike in like_groups(groups) for group in alike}
    return [
        _winner(rivals, _plain(like[rivals[0]]), metric)
        for rivals in like_sets(groups, rest, lambda g: g.conditions)
    ]


def _winner(
    rivals: Sequence[Group[Metrics]], plain: Sequence[Group[Metrics]], metric: str
) -> Group[Metrics]:
    """Choose among `rivals`. They set the bar too, in case all `plain` ones are far below them."""
    missed = _shortfalls(rivals, [] if metric in accuracy_bar.LEVELS else [*plain, *rivals])

    def merit(group: Group[Metrics]) -> tuple[bool, bool, float, bool, float]:
        mean = _goodness(group, metric)
        shortfall = sum(missed[group].values())
        return not math.isnan(mean), not group.faults, -shortfall, _can_be_best(group, metric), mean

    return max(rivals, key=merit)
