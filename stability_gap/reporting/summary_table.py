"""The table of `aggregate`: a row per configuration, and a column per setting or metric."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from stability_gap.analysis.collect import Problem, note
from stability_gap.analysis.conditions import CONDITIONS, with_direction
from stability_gap.analysis.default_metrics import leading, tabulated
from stability_gap.analysis.filters import metric_key, setting_name
from stability_gap.analysis.pooling import Group, count, estimate, magnitude, noise_floor
from stability_gap.analysis.ranking import best_groups, is_bound
from stability_gap.analysis.summary import Summary
from stability_gap.analysis.task_names import OF_ALL_TASKS, TASK_COLUMNS, tasks_of
from stability_gap.config.identity import show
from stability_gap.errors import InputError, suggest
from stability_gap.metrics.definitions import LEVELS, METRICS, Metrics, decimals, heading
from stability_gap.metrics.noise import FLOORED
from stability_gap.metrics.scores import Score
from stability_gap.reporting.names import Names, name_groups
from stability_gap.reporting.tables import (
    TABLE_FORMATS,
    UNDEFINED,
    Cell,
    Number,
    Table,
    to_csv,
    to_json,
)

Columns = Mapping[str, str | None]  # Each with its heading, or None for its usual one.
RowNames = Mapping[Group[Metrics], str]
NAME = "configuration"  # The column of the rows' names.
_FLOORS = {f"{metric} floor": metric for metric in FLOORED}
_COUNTS = ("n", "never recovered", "diverged", "flags")


def render_tables(
    summary: Summary,
    form: str,
    columns: Columns | None = None,
    names: Names | None = None,
    metrics: Sequence[str] | None = None,
    floors: bool = False,
) -> tuple[str, list[Problem]]:
    """Return a table per score, and notes on what the chosen columns hide.

    Args:
        summary: The configurations.
        form: One of `TABLE_FORMATS`.
        columns: The user's columns. By default, those of `result_columns` follow each row's name
            if there are `names`, and else the settings that differ.
        names: The user's names for rows. If it is empty, all rows get their default names.
        metrics: The metrics of the default columns.
        floors: Whether the default columns include the noise floors.
    """
    if form not in TABLE_FORMATS:
        raise InputError(
            f"Chosen columns and names need one of the formats {', '.join(TABLE_FORMATS)}, "
            f"not '{form}'."
        )
    for key in columns or ():
        _check_column(summary, key)
    if names and columns and NAME not in columns:
        columns = {NAME: None, **columns}
    row_names = name_groups(summary.groups, names) if columns or names is not None else {}
    ordered = replace(summary, groups=list(row_names or summary.groups))
    texts = []
    notes = []
    for score, part in ordered.parts.items():
        first = [NAME] if row_names else part.columns.values()
        shown = columns or dict.fromkeys([*first, *result_columns(part, metrics, floors)])
        table = build_table(part, shown, row_names)
        texts.append(TABLE_FORMATS[form](captioned(table, summary, score)))
        if row_names:
            notes += _notes_on_omissions(table, shown, {g: row_names[g] for g in part.groups})
    return "\n".join(texts), notes


def render_records(summary: Summary, form: str, variant: str, metrics: Sequence[str] | None) -> str:
    """Return the unrounded numbers for other programs, as "csv" or "json"."""
    records = summary.records(metrics or METRICS)
    if form == "csv":
        return to_csv(records)
    problems = [asdict(problem) for problem in summary.problems]
    return to_json(
        {
            "variant": variant,
            "configurations": records,
            "problems": problems,
            "tasks": summary.tasks,
        }
    )


def build_table(summary: Summary, columns: Columns, row_names: RowNames | None = None) -> Table:
    """Return a row per configuration of a `summary` with one score."""
    header = []
    body = []
    for key, chosen_heading in columns.items():
        cells: Sequence[Cell]
        if key == NAME and row_names:
            usual_heading = NAME
            cells = [row_names[group] for group in summary.groups]
        else:
            usual_heading, cells = _column(summary, key)
        header.append(usual_heading if chosen_heading is None else chosen_heading)
        body.append(cells)
    return Table(header, list(zip(*body, strict=True)))


def _notes_on_omissions(table: Table, columns: Columns, row_names: RowNames) -> list[Problem]:
    """Note rows that look alike, and faults that the table has no column for."""
    notes = []
    labelling = [i for i in table.left if list(columns)[i] not in ("never recovered", "flags")]
    if len({tuple(row[i] for i in labelling) for row in table.rows}) < len(table.rows):
        notes.append(f"these columns do not tell all rows apart; add '{NAME}', or more settings")
    if "flags" not in columns:
        notes += [
            f"without the column 'flags', the table does not show that {name} has: "
            + ", ".join(group.faults)
            for group, name in row_names.items()
            if group.faults
        ]
    return [note(text) for text in notes]


def short_columns(summary: Summary, metrics: Sequence[str] | None = None) -> Columns:
    """Return columns that fit a paper's column: the leading metrics, and any flags."""
    metrics = metrics or leading(summary.groups)
    flags = ["flags"] if any(group.faults for group in summary.groups) else []
    return dict.fromkeys([NAME, *summary.conditions, "n", *metrics, *flags])


def captioned(table: Table, summary: Summary, score: Score) -> Table:
    """Add a caption that names the score and the tasks. Unnamed accuracies get a footnote."""
    part = summary.parts[score]
    lines = []
    if not summary.only_accuracy:
        unit = f", in {score.difference_unit}," if score.unit else ""
        lines.append(f"Score: {with_direction(score)}. A gap{unit} is positive when it got worse.")
    if part.has_names:
        lines += task_lines(part)
    shown = {*table.header, *(row[0] for row in table.rows)}
    means = [name for metric in OF_ALL_TASKS if (name := heading(metric, score)) in shown]
    scope = f"Means of all tasks, old and new: {', '.join(means)}." if means else ""
    if summary.tasks:
        scope = f"The metrics are those of {', '.join(part.chosen_tasks)} alone."
    if lines:
        return replace(table, caption=[*lines, scope] if scope else lines)
    return replace(table, footnote=scope)


def task_lines(summary: Summary) -> list[str]:
    """Say which tasks are old, and which is new."""
    rows = [tasks_of(group) for group in summary.groups]
    lines = []
    for key, title in zip(TASK_COLUMNS, ("Old tasks", "New task"), strict=True):
        if names := " or ".join(dict.fromkeys(row[key] for row in rows if row[key])):
            lines.append(f"{title}: {names}.")
    return lines


def decimals_of(groups: Sequence[Group[Metrics]], metric: str) -> int:
    """Return the decimals of a metric in a table of `groups`, which share their score."""
    return decimals(metric, groups[0].score, magnitude(groups))


def metric_column(
    groups: Sequence[Group[Metrics]], metric: str, barred: Collection[Group[Metrics]] = ()
) -> list[Number]:
    """Return mean ± SE per group. The best of comparable groups is bold, unless it is `barred`."""
    best = set(best_groups(groups, metric, barred))
    digits = decimals_of(groups, metric)
    estimates = {group: estimate(group, metric) for group in groups}
    return [Number(e.mean, e.se, digits, g in best) for g, e in estimates.items()]


def result_column(summary: Summary, metric: str) -> list[Number]:
    """Return a metric's column, with lower bounds marked.

    A gap is bold only if its configuration clears the accuracy bar.
    """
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


def _column(summary: Summary, key: str) -> tuple[str, Sequence[Cell]]:
    """Return the heading and the cells of a column, for a `summary` of one score."""
    groups = summary.groups
    (score,) = summary.scores
    settings = {name: setting for setting, name in summary.columns.items()}
    if key in settings:
        return key, [_text(group.setting(settings[key])) for group in groups]
    if (metric := metric_key(key)) in METRICS:
        return heading(metric, score), result_column(summary, metric)
    if key in _FLOORS:
        digits = decimals_of(groups, _FLOORS[key])
        return key, [Number(noise_floor(g, _FLOORS[key]), decimals=digits) for g in groups]
    return key, [_cell(group, key) for group in groups]


def _check_column(summary: Summary, key: str) -> None:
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
