"""Each metric in plain words, with its unit, for a score of either direction."""

import math
from collections.abc import Sequence

from stability_gap.metrics.definitions import Metrics, decimals
from stability_gap.metrics.scores import Score
from stability_gap.reporting.tables import UNDEFINED

# Each metric's meaning, in the words below, and the kind of its unit.
_MEANING = {
    "ACC": ("final {score}", "level"),
    "old-ACC": ("final {score} on old tasks", "level"),
    "new-ACC": ("final {score} on the last task", "level"),
    "FORG": ("forgetting", "change"),
    "min-ACC": ("{lowest} {score} on old tasks", "level"),
    "TBP": ("time {below} the earlier {score}", "time"),
    "GD": ("{drop} of the smoothed curve", "change"),
    "DS": ("{decrease_slope}", "slope"),
    "RS": ("recovery slope", "slope"),
    "WC-ACC": ("worst-case {score}", "level"),
    "WF-10": ("largest {drop} within 10 evaluations", None),
    "WF-100": ("largest {drop} within 100 evaluations", None),
    "WP-10": ("largest {rise} within 10 evaluations", None),
    "WP-100": ("largest {rise} within 100 evaluations", None),
    "depth": ("{drop} to the {lowest} value", "change"),
    "rel-depth": ("depth as a share of the earlier {score}", None),
    "area": ("the {dip} without lasting forgetting", "area"),
    "anytime-ACC": ("mean {score} over all steps", "level"),
}
_OF_ALL_TASKS = {"ACC": ", mean of all tasks", "anytime-ACC": " and tasks"}
# What each word becomes where higher is better, and where lower is.
_WORDS = {
    "lowest": ("lowest", "highest"),
    "below": ("below", "above"),
    "drop": ("drop", "rise"),
    "rise": ("rise", "drop"),
    "dip": ("dip", "spike"),
    "decrease_slope": ("decrease slope", "slope into the gap (negative is worse)"),
}


def direction_words(score: Score) -> dict[str, str]:
    """Return the words for a score's changes: where an accuracy drops, a loss rises."""
    return {key: up if score.higher_is_better else down for key, (up, down) in _WORDS.items()}


def meaning(metric: str, score: Score, tasks: Sequence[str] = ()) -> str:
    """Say what a metric is, if it is taken over all tasks, or only over those named in `tasks`."""
    template, _ = _MEANING[metric]
    text = template.format(score=score.name, **direction_words(score))
    if tasks and metric not in ("old-ACC", "new-ACC"):
        return f"{text}, {'mean of ' * (len(tasks) > 1)}{', '.join(tasks)}"
    return text + _OF_ALL_TASKS.get(metric, "")


def unit(metric: str, score: Score) -> str:
    """Return the metric's unit, or "" if it has none."""
    _, kind = _MEANING[metric]
    change = score.difference_unit
    return {
        None: "",
        "time": "steps",
        "level": score.unit,
        "change": change,
        "slope": f"{change} per step".lstrip(),
        "area": "point-steps" if change == "points" else f"{change or score.name} × steps",
    }[kind]


def meaning_with_unit(metric: str, score: Score) -> str:
    return ", ".join(filter(None, [meaning(metric, score), unit(metric, score)]))


def format_value(value: float, metric: str, metrics: Metrics) -> str:
    """Round a value of one of a run's `metrics`."""
    if math.isnan(value):
        return UNDEFINED
    return f"{value:z.{decimals(metric, metrics.score, metrics.magnitude)}f}"


def format_change(value: float, score: Score, digits: int) -> str:
    """Round a change of a score, and add its unit."""
    return f"{value:z.{digits}f} {score.difference_unit}".rstrip()


def format_bound(value: float, score: Score, digits: int) -> str:
    """Round an upper bound on a change up, so that the printed bound holds too."""
    scale = 10**digits
    return format_change(math.ceil(value * scale) / scale, score, digits)
