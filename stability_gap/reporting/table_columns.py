"""The columns that a table of configurations can have."""

from collections.abc import Collection, Sequence
from typing import Any

from stability_gap.analysis.columns import metric_key
from stability_gap.analysis.conditions import CONDITIONS
from stability_gap.analysis.default_metrics import tabulated
from stability_gap.analysis.filters import setting_name
from stability_gap.analysis.pooling import Group, count, estimate, magnitude, noise_floor
from stability_gap.analysis.ranking import best_groups, is_bound
from stability_gap.analysis.summary import Summary
from stability_gap.analysis.task_names import TASK_COLUMNS, tasks_of
from stability_gap.config.identity import show
from stability_gap.errors import InputError, suggest
from stability_gap.metrics.definitions import LEVELS, METRICS, Metrics, decimals, heading
from stability_gap.metrics.noise import FLOORED
from stability_gap.reporting.tables import UNDEFINED, Cell, Number

NAME = "configuration"  # The column of the rows' names.
_FLOORS = {f"{metric} floor": metric for metric in FLOORED}
_COUNTS = ("n", "never recovered", "diverged", "flags")


def decimals_of(groups: Sequence[Group[Metrics]], metric: str) -> int:
    """Return the decimals of a metric in a table of `groups`, which share their score."""
    return decimals(metric, groups[0].score, magnitude(groups))


def metric_column(
    groups: Sequence[Group[Metrics]], metric: str, barred: Collection[Group[Metrics]] = ()
) -> list[Number]:
    """Return mean ± SE per group, with the best among like groups in bold, unless `barred`."""
    best = set(best_groups(groups, metric, barred))
    digits = decimals_of(groups, metric)
    estimates = {group: estimate(group, metric) for group in groups}
    return [Number(e.mean, e.se, digits, g in best) for g, e in estimates.items()]


def result_column(summary: Summary, metric: str) -> list[Number]:
    """Return a `metric_column` in which a gap is bold only above the bar, and a bound is marked."""
    numbers = metric_column(summary.groups, metric, () if metric in LEVELS else summary.low)
    return [
        number.as_bound() if is_bound(group.runs, metric) else number
        for group, number in zip(summary.groups, numbers, strict=True)
    ]


def never_recovered(group: Group[Metrics]) -> str:
    windows = count(group, "windows")
    return f"{count(group, 'never_recovered')} of {windows}" if windows else UNDEFINED


def result_columns(summary: Summary, metrics: Sequence[str] | None, floors: bool) -> list[str]:
    """Return the usual columns that follow the settings, by default with the main metrics.

    `floors` adds the noise floors, if any run has sampling noise.
    """
    groups = summary.groups
    columns = [*summary.conditions, "n"]
    noisy = floors and any(noise_floor(group, "GD") > 0 for group in groups)
    for metric in metrics or tabulated(groups):
        columns += [metric, f"{metric} floor"] if noisy and metric in FLOORED else [metric]
    needed = {
        "never recovered": any(count(group, "windows") for group in groups),
        "diverged": any(group.diverged for group in groups),
        "flags": any(group.flags for group in groups),
    }
    return columns + [key for key, is_needed in needed.items() if is_needed]


def column(summary: Summary, key: str) -> tuple[str, Sequence[Cell]]:
    """Return the heading and the cells of a column, for a `summary` of one score."""
    groups, (score,) = summary.groups, summary.scores
    settings = {name: setting for setting, name in summary.columns.items()}
    if key in settings:
        return key, [_text(group.setting(settings[key])) for group in groups]
    if (metric := metric_key(key)) in METRICS:
        return heading(metric, score), result_column(summary, metric)
    if key in _FLOORS:
        digits = decimals_of(groups, _FLOORS[key])
        return key, [Number(noise_floor(g, _FLOORS[key]), decimals=digits) for g in groups]
    return key, [_cell(group, key) for group in groups]


def check_column(summary: Summary, key: str) -> None:
    settings = {setting: None for group in summary.groups for setting in group.known}
    ours = [NAME, *METRICS, *_FLOORS, *_COUNTS, *CONDITIONS, *TASK_COLUMNS]
    if metric_key(key) in ours or setting_name(key, settings) in settings:
        return
    offered = {name.lower(): name for name in (*settings, *ours)}
    advice = suggest(offered.get(key.lower(), key), offered.values())
    raise InputError(f"There is no column '{key}'. {advice}")


def _cell(group: Group[Metrics], key: str) -> Cell:
    match key:
        case "n":
            return Number(len(group.runs), decimals=0)
        case "diverged":
            return Number(group.diverged, decimals=0)
        case "never recovered":
            return never_recovered(group)
        case "flags":
            return ", ".join(group.flags)
    if key in TASK_COLUMNS:
        return tasks_of(group)[key]
    if key in CONDITIONS:
        return _text(group.conditions[key])
    return _text(group.setting(setting_name(key, group.known)))


def _text(value: Any) -> str:
    return "" if value is None else show(value)
