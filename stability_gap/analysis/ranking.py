"""Which configurations may be ranked against each other, and which is best."""

import json
import math
from collections.abc import Sequence
from typing import Any

from stability_gap.analysis.conditions import CONDITIONS, like_sets
from stability_gap.analysis.pooling import Group, by_score, estimate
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
    for key, aspect in CONDITIONS.items():
        if len({first.conditions[key], second.conditions[key]} - {None}) > 1:
            aspects.add(aspect)
    return sorted(filter(None, aspects))


def _can_be_best(group: Group[Metrics], metric: str) -> bool:
    return not group.flags and estimate(group, metric).n > 1


def _goodness(group: Group[Metrics], metric: str) -> float:
    """Return a metric's mean with the sign under which higher is better."""
    return direction(metric, group.score) * estimate(group, metric).mean


def best_groups(groups: Sequence[Group[Metrics]], metric: str) -> list[Group[Metrics]]:
    """Return the best of each set of like configurations that offers a choice. None is flagged."""
    if metric not in DIRECTION:
        return []
    best = []
    for rivals in like_groups(groups):
        means = {group: _goodness(group, metric) for group in rivals}
        if sum(not math.isnan(mean) for mean in means.values()) > 1:
            sound = [group for group in rivals if _can_be_best(group, metric)]
            top = max((means[group] for group in sound), default=math.nan)
            best += [group for group in sound if means[group] == top]
    return best


def best_per_optimizer(groups: Sequence[Group[Metrics]], metric: str) -> list[Group[Metrics]]:
    """Keep the best of the like configurations that differ only in the optimizer's own settings.

    A single run ranks below those with several, and one with any other flag below a single run.
    """
    if metric not in DIRECTION:
        raise InputError(f"Cannot rank by '{metric}'. Choose from: {', '.join(DIRECTION)}.")
    for score, part in (parts := by_score(groups)).items():
        if all(math.isnan(estimate(group, metric).mean) for group in part):
            runs = f"the runs of {score.label}" if len(parts) > 1 else "these runs"
            raise InputError(f"Cannot rank by {metric}: it is undefined for all of {runs}.")

    def merit(group: Group[Metrics]) -> tuple[bool, bool, bool, float]:
        mean = _goodness(group, metric)
        return not math.isnan(mean), not group.faults, _can_be_best(group, metric), mean

    def rest(group: Group[Metrics]) -> str:
        return json.dumps(
            {k: v for k, v in group.settings.items() if not k.startswith("optimizer.")}
        )

    return [max(rivals, key=merit) for rivals in like_sets(groups, rest, lambda g: g.conditions)]
