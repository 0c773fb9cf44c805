"""Split a table into runs and series, by its shape: wide, long, a W&B chart or a bare matrix."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from stability_gap.errors import InputError
from stability_gap.logs import score_columns
from stability_gap.logs.arrays import array_logs
from stability_gap.logs.cells import (
    NoTable,
    Row,
    is_evaluation,
    is_missing,
    is_text,
    logged_value,
    number,
)
from stability_gap.logs.series import (
    MAX_CELLS,
    MAX_SERIES,
    MAX_TASKS,
    Choices,
    Layout,
    Log,
    Series,
    check_size,
)
from stability_gap.logs.step_columns import WANDB_STEP, counts_tasks, names_steps
from stability_gap.logs.tables import Table, find_table
from stability_gap.logs.words import Kind, kind, may_be_task, pattern, plain
from stability_gap.metrics.scores import ACCURACY, Score

# Column names, as `plain` spells them.
_TASKS = (
    *("task", "taskid", "taskname", "taskindex", "evaltask", "testtask", "evalexp"),
    *("experience", "context", "domain", "dataset"),
)
_PARTS = ("split", "set", "phase", "mode", "metric", "metricname", "tag", "key", "variable")
_RUNS = ("run", "runid", "runname", "optimizer", "method", "experiment", "config", "model")
_SEEDS = ("seed", "trial", "repeat")
_VALUES = ("value", "val", "score")
_AVALANCHE = {"evalexp", "trainingexp", "evalaccuracy"}  # Of its eval_results.csv.
_TENSORBOARD = ["walltime", "step", "value"]


def table_logs(path: Path, rows: list[Row], choices: Choices) -> list[Log]:
    """Return a log for each run in `rows`. Raises `NoTable` if they hold none."""
    stepless = bool(choices.rows) and not any(names_steps(row[1], choices) for row in rows[:100])
    if choices.rows == "tasks" or (stepless and not (rows and is_text(rows[0][1]))):
        return matrix_logs(path, rows, choices)
    per_task = stepless and not choices.every
    table = find_table(rows, replace(choices, every=1) if per_task else choices)
    step = None if table.step_index is None else table.header[table.step_index]
    per_task = per_task or counts_tasks(step or "")
    layout = _layout(table, per_task)
    if any(name.endswith("__MIN") for name in table.header):
        runs = _chart_export(table)
    elif layout == Layout.TENSORBOARD:  # Only the file's name says what it holds.
        tag = re.fullmatch(r"run-.*-tag-(.+)", path.stem)
        read = partial(table.points, 2, range(len(table.rows)))
        runs = {"": [Series(tag[1] if tag and not choices.columns else table.header[2], read)]}
    else:
        runs = _wide_or_long(table, choices.measured)
    return [Log(path, series, layout, step, run, per_task) for run, series in runs.items()]


def _layout(table: Table, per_task: bool) -> Layout:
    names = [plain(name) for name in table.header]
    if WANDB_STEP in table.header or any(name.endswith("__MIN") for name in table.header):
        return Layout.WANDB
    if set(names) >= _AVALANCHE:
        return Layout.AVALANCHE
    if names == _TENSORBOARD:
        return Layout.TENSORBOARD
    return Layout.TASK_MATRIX if per_task else Layout.TABLE


def _may_be_task(name: str, score: Score) -> bool:
    return may_be_task(name) if score == ACCURACY else score_columns.may_be_task(name, score)


def _states(name: str, score: Score) -> bool:
    return kind(name) == Kind.ACCURACY if score == ACCURACY else score_columns.states(name, score)


def _wide_or_long(table: Table, score: Score) -> dict[str, list[Series]]:
    names = {i: plain(name) for i, name in enumerate(table.header) if i != table.step_index}

    def named(words: Sequence[str]) -> list[int]:
        return [i for i, name in names.items() if name in words]

    tasks, parts = named(_TASKS), named(_PARTS)
    labels = {*named(_RUNS + _SEEDS), *tasks, *parts}
    values = [i for i in names if i not in labels]
    patterns = [
        pattern(table.header[i]).lower() for i in values if _may_be_task(table.header[i], score)
    ]
    wide = len(set(patterns)) < len(patterns)  # A `task` column then names the one in training.
    if not wide and not tasks and not parts and named(_VALUES):
        parts = named(["name"])
    if not wide and (tasks or parts):
        keys = parts + _evaluated(table, tasks)
        if named(_VALUES):
            values = named(_VALUES) + [i for i in values if _states(table.header[i], score)]
    else:
        keys = _varying(table, parts)
    run_labels = [_labels(table, index) for index in _varying(table, named(_RUNS + _SEEDS))]
    runs = _by_label(run_labels, range(len(table.rows)))
    key_labels = [_labels(table, index) for index in keys]
    groups = {run: _by_label(key_labels, rows) for run, rows in runs.items()}
    count = sum(map(len, groups.values()))
    check_size(count * len(values), 20 * MAX_SERIES, "series")
    if table.step_index is None and count > 1:
        raise InputError(
            "its rows belong to several tasks or runs, so --every cannot count them. Name a column "
            "of steps with --step-column. If each row is one task's curve, give --rows tasks."
        )
    return {
        run: [
            Series(_name(table.header[i], key), partial(table.points, i, rows))
            for key, rows in group.items()
            for i in values
        ]
        for run, group in groups.items()
    }


def _varying(table: Table, columns: list[int]) -> list[int]:
    return [i for i in columns if len(set(table.column(i))) > 1]


def _labels(table: Table, index: int) -> list[str]:
    """Return a column as labels: a number gets the column's name, and case makes no difference."""
    word = "seed" if plain(table.header[index]) in _SEEDS else table.header[index]
    cells = table.column(index)
    spelled = {c: c[:200] if number(c) is None else f"{word} {number(c):.15g}" for c in set(cells)}
    first: dict[str, str] = {}
    return [first.setdefault(spelled[cell].lower(), spelled[cell]) for cell in cells]


def _by_label(labels: Sequence[list[str]], rows: Iterable[int]) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {}
    for row in rows:
        groups.setdefault(" ".join(column[row] for column in labels), []).append(row)
    check_size(len(groups), 10 * MAX_TASKS, "runs or series")
    return groups


def _evaluated(table: Table, tasks: list[int]) -> list[int]:
    """Of several task columns, return the one that says which task was evaluated."""
    varying = _varying(table, tasks)
    found = [i for i in varying if re.match("eval|test", plain(table.header[i]))] or varying
    return sorted(found or tasks, key=lambda i: _TASKS.index(plain(table.header[i])))[:1]


def _name(column: str, key: str) -> str:
    return key if key and plain(column) in _VALUES else f"{column} {key}".strip()


def _chart_export(table: Table) -> dict[str, list[Series]]:
    """W&B names a column `run - metric`, and adds one with `__MIN` and one with `__MAX`."""
    runs: dict[str, list[Series]] = {}
    names = set(table.header)
    for index, name in enumerate(table.header):
        if f"{name}__MIN" in names:
            run, _, metric = name.rpartition(" - ")
            read = partial(table.points, index, range(len(table.rows)))
            runs.setdefault(run, []).append(Series(metric, read))
    if not runs:
        raise InputError("it has W&B's __MIN columns, but not the values that they belong to.")
    return runs


def matrix_logs(path: Path, rows: list[Row], choices: Choices) -> list[Log]:
    """Read the numbers in `rows` as an array, without the labels of its rows and columns."""
    corner = plain(rows[0][1][0]) if rows and rows[0][1] else None
    labelled = corner == "" or corner in _TASKS or counts_tasks(corner or "")
    body = [row for row in (rows[1:] if labelled else rows) if is_evaluation(row[1], choices)]
    if not body:
        raise NoTable("it holds no numbers.")
    first = 1 if labelled or is_text([cells[0] for _, cells in body]) else 0
    width = max(len(cells) for _, cells in body) - first
    check_size(len(body) * width, MAX_CELLS, "cells")
    matrix = np.full((len(body), width), np.nan)
    for row, (line, cells) in enumerate(body):
        for column, cell in enumerate(cells[first:]):
            if (value := logged_value(cell)) is not None:
                matrix[row, column] = value
            elif not is_missing(cell):
                raise InputError(f"'{cell[:40]}' in line {line} is not a number.")
    return array_logs(path, matrix, choices)
