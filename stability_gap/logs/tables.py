"""Turn a table's cells into a log per run: find its header, its steps, and its columns of labels.

Every other column is a series. In a long table, a column such as `task` splits each of them.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from stability_gap.errors import InputError, suggest
from stability_gap.logs import spelling, tasks
from stability_gap.logs.matrices import matrix_logs
from stability_gap.logs.series import (
    MAX_NAME,
    MAX_SERIES,
    MAX_STEP,
    Choices,
    Layout,
    Log,
    NoTable,
    Unsettled,
    check_size,
    listing,
    points_frame,
)
from stability_gap.logs.spelling import Cell, as_text, is_text, number

# Names of columns, as `plain` spells them. Of the steps, an earlier one wins.
_TRAINED_TASK = r"(train|training|trained|after)(task|exp|experience)(id|index)?|after"
_STEPS = (
    r"trainerglobalstep",
    r"(train)?globalstep",
    r"train(ing)?step",
    r"steps?",
    r"iter(ation)?s?|it|updates?",
    r"(train|training|trainer|eval|val|test|global|total|num|n|optimizer|opt|gradient|grad){0,3}"
    r"(step|iteration|iter|itr|update)s?(count|num|idx)?",
    r"_step",  # W&B's own, which may count the calls of wandb.log.
    _TRAINED_TASK,  # The time of a task matrix.
)
_SEEDS = r"seed|trial|repeat"
_RUNS = r"run(id|name)?|optimizer|method|experiment|config|model"
_TASKS = r"task(id|name|index)?|experience|context|domain|dataset"
_EVALUATED_TASK = r"(eval|test)(task|exp)"
_LABELS = rf"{_TASKS}|{_EVALUATED_TASK}|split|set|phase|mode|metric(name)?|tag|key|variable"
_VALUES = r"value|val|score"
_TOTAL = r"mean|avg|average|total"  # The label of a last row.
_HEADER_WITHIN = 100  # Rows.


@dataclass(frozen=True)
class _Table:
    """The rows that have a step, indexed by line, without the column of steps."""

    body: pd.DataFrame
    steps: pd.Series
    stepless: pd.DataFrame  # The rows in between that have numbers, but no step.

    def named(self, pattern: str) -> list[str]:
        """Return the columns whose plain names match."""
        return [name for name in self.body if re.fullmatch(pattern, plain(name))]

    def labels_overlap(self, column: str) -> bool:
        """Whether a column's labels are in use at the same time, and not one after the other."""
        spans = self.steps.groupby(self.body[column].map(as_text)).agg(["min", "max"])
        spans = spans.sort_values("min")
        return bool((spans["min"] <= spans["max"].shift()).any())


def plain(name: str) -> str:
    """Return a name without its case, its punctuation and a unit in brackets."""
    if name == "_step":
        return name
    return re.sub(r"\([^()]*\)|\[[^\[\]]*\]|[\W_]", "", name.lower())


def table_logs(path: Path, cells: pd.DataFrame, choices: Choices) -> list[Log]:
    """Return a log for each run in the cells. Raises `NoTable` if they hold none."""
    filled = cells != ""
    cells = cells.loc[:, filled.any(axis=0)][filled.any(axis=1)]
    if is_text(cell for column in cells for cell in cells[column]):
        raise NoTable("it holds no numbers.")
    counts_rows = bool(choices.rows or choices.every) and len(cells) > 1
    if counts_rows and re.fullmatch(_TOTAL, plain(as_text(cells.iat[-1, 0]))):
        choices.notes.append(f"line {cells.index[-1]} sums up the others, and is left out")
        cells = cells.iloc[:-1]
    top = cells.head(_HEADER_WITHIN).to_numpy().tolist()
    naming_steps = [
        index for index, row in enumerate(top) if _step_ranks(map(as_text, row), choices)
    ]
    if choices.rows == "tasks" or (choices.rows and not naming_steps and not is_text(top[0])):
        return matrix_logs(path, cells, choices)
    # The header is the fullest row that names the steps, or else the fullest above the numbers.
    first_numbers = next((index for index, row in enumerate(top) if not is_text(row)), 0)
    candidates = naming_steps or range(first_numbers)
    body = _body(cells, max(candidates, key=lambda index: _fullness(top[index]), default=None))
    header = list(body)
    if sum(plain(name).startswith("after") for name in header) > 1 and not choices.columns:
        raise Unsettled(
            f"its columns {listing(header)} look like moments of training. Name the tasks with "
            "--columns or, if each row is a task:",
            [["--rows", "tasks"]],
        )
    step_column = _step_column(body, choices)
    table = _with_steps(body, step_column, choices)

    counts_tasks = _counts_tasks(step_column) if step_column else not choices.every
    template = Log(path, _layout(header, counts_tasks), step_column, {}, counts_tasks=counts_tasks)
    if runs := _chart_export_runs(list(table.body)):
        return [_log(replace(template, run=run), table, columns) for run, columns in runs.items()]
    if template.layout == Layout.TENSORBOARD:  # Only the file's name says what it holds.
        tag = re.fullmatch(r"run-.*-tag-(.+)", path.stem)
        return [
            _log(template, table, {header[2]: tag[1] if tag and not choices.columns else header[2]})
        ]
    return _labelled_logs(template, table, choices)


def _fullness(row: Sequence[Cell]) -> tuple[int, int]:
    """Count a row's cells with text, and those with anything."""
    filled = [cell for cell in row if cell != ""]
    return sum(number(cell) is None for cell in filled), len(filled)


def _layout(header: Sequence[str], counts_tasks: bool) -> Layout:
    names = [plain(name) for name in header]
    if "_step" in header or any(name.endswith("__MIN") for name in header):
        return Layout.WANDB
    if {"evalexp", "trainingexp", "evalaccuracy"} <= set(names):  # Its eval_results.csv.
        return Layout.AVALANCHE
    if names == ["walltime", "step", "value"]:
        return Layout.TENSORBOARD
    return Layout.TASK_MATRIX if counts_tasks else Layout.TABLE


def _counts_tasks(name: str) -> bool:
    return bool(re.fullmatch(_TRAINED_TASK, plain(name)))


def _body(cells: pd.DataFrame, header_row: int | None) -> pd.DataFrame:
    """Return the rows below the header, under its names, without comments and repeated headers."""
    cells = cells.set_axis(range(cells.shape[1]), axis=1)
    if header_row is None:
        return cells.rename(columns=lambda place: f"column_{place + 1}")
    names = cells.iloc[header_row]
    repeats = (cells == names).all(axis=1)
    words = [name for name in names if name != "" and number(name) is None]
    if len(lines := cells.index[(cells.isin(words).sum(axis=1) > 1) & ~repeats]):
        raise NoTable(
            f"line {lines[0]} has a header with other columns than that of line {names.name}. "
            "Give the file one header, or split it and give --files phases."
        )
    comments = cells[0].map(lambda cell: str(cell).startswith("#")).astype(bool)
    body = cells[(cells.index > names.name) & ~repeats & ~comments]
    beyond = body.iloc[:, np.flatnonzero(names != "")[-1] + 1 :]
    for line, row in beyond[(beyond != "").any(axis=1)].iterrows():
        if not is_text([body.at[line, 0]]) and not all(map(spelling.is_missing, row)):
            raise NoTable(
                f"line {line} has more cells than the header. With decimal commas, separate the "
                "columns by semicolons or quote the numbers."
            )
    header = pd.Index([as_text(name) or f"Unnamed: {place}" for place, name in names.items()])
    check_size(max(map(len, header)), MAX_NAME, "characters in a name")
    if header.has_duplicates:
        raise NoTable(f"two columns have one name, '{header[header.duplicated()][0]}'. Rename one.")
    return body.set_axis(header, axis=1)


def _step_ranks(header: Iterable[str], choices: Choices) -> dict[str, int]:
    """Return the names that may be those of the steps, each with its rank, 0 the best."""
    ranks = {}
    for name in header:
        spelled = plain(name[:MAX_NAME])
        if choices.step_column:
            matches = [name == choices.step_column, spelled == plain(choices.step_column)]
        else:
            matches = [bool(re.fullmatch(pattern, spelled)) for pattern in _STEPS]
        if any(matches):
            ranks[name] = matches.index(True)
    return ranks


def _step_column(body: pd.DataFrame, choices: Choices) -> str | None:
    """Return the column of steps, or None where the rows are counted."""
    ranks = _step_ranks(body, choices)
    found = sorted(ranks, key=lambda name: ranks[name])
    if len(found) > 1 or choices.every:  # A setting such as `total_steps` never changes.
        changing = [name for name in found if len(set(body[name]) - {""}) > 1]
        found = changing if changing or choices.every else found
    if not found and choices.step_column:
        raise NoTable(_no_column(choices.step_column, body))
    if not found and not choices.every and not choices.rows:
        raise NoTable(
            f"none of its columns ({listing(body)}) is named as the step. Name one with "
            "--step-column, or give --every N if its rows are N steps apart from step 0. For a "
            "task matrix, say with --rows whether its rows are steps or tasks."
        )
    if choices.every and found and not _counts_tasks(found[0]):
        raise InputError(f"it has the steps in '{found[0]}', so --every does not apply.")
    if choices.every or not found:
        return None
    best, *others = found
    for other in others:
        if body[other].equals(body[best]) or _counts_tasks(other):
            continue
        if ranks[other] == ranks[best]:
            raise Unsettled(
                f"both '{best}' and '{other}' may be the steps. Name one:",
                [["--step-column", best], ["--step-column", other]],
            )
        choices.notes.append(f"the steps are '{best}', not '{other}'; --step-column changes that")
    return best


def _no_column(name: str, body: pd.DataFrame) -> str:
    return f"it has no column '{name}'. {suggest(name, body.columns[:100])}"


def _with_steps(body: pd.DataFrame, column: str | None, choices: Choices) -> _Table:
    """Give each row its step. Rows of text may stand anywhere, and totals last."""
    if column is None:
        has_numbers = [any(number(cell) is not None for cell in row) for row in body.to_numpy()]
        kept = np.flatnonzero(has_numbers)
        body = body.iloc[min(kept, default=0) : max(kept, default=-1) + 1]
        steps = pd.Series(np.arange(len(body)) * (choices.every or 1), body.index)
        return _Table(body, steps, body[:0])
    steps = pd.Series(spelling.step_numbers(list(map(as_text, body[column]))), body.index, float)
    known = steps.dropna()
    if known.empty:
        raise NoTable(f"'{column}' holds no steps. Name another column with --step-column.")
    if len(wrong := known.index[(known % 1 != 0) | (known < 0) | (known >= MAX_STEP)]):
        step = as_text(body.at[wrong[0], column])
        raise InputError(f"the step '{step[:40]}' in line {wrong[0]} is no count of updates.")
    stepless = body[steps.isna()]
    if column == "training_exp":  # Avalanche writes None there before it trains.
        stepless = stepless[stepless[column] != "None"]
    stepless = stepless.loc[[not is_text(row) for row in stepless.to_numpy()]]
    last = known.index[-1]
    choices.notes.extend(
        f"line {line} has no step and is left out" for line in stepless.loc[last:].index
    )
    return _Table(body[steps.notna()].drop(columns=column), known, stepless.loc[:last])


def _chart_export_runs(header: Sequence[str]) -> dict[str, dict[str, str]]:
    """W&B names a column `run - metric`, and adds one with `__MIN`. Return each run's metrics."""
    runs: dict[str, dict[str, str]] = {}
    names = set(header)
    for name in header:
        if f"{name}__MIN" in names:
            run, _, metric = name.rpartition(" - ")
            runs.setdefault(run, {})[name] = metric
    return runs


def _labelled_logs(template: Log, table: _Table, choices: Choices) -> list[Log]:
    """Split the rows into runs, and each run's columns into series, by their labels."""
    for name in filter(None, [*choices.run_columns, choices.task_column]):
        if name not in table.body:
            raise InputError(_no_column(name, table.body))
    is_counted = template.step_column is None
    of_runs = {*table.named(_SEEDS), *choices.run_columns}
    # An `optimizer` may also change within a run.
    of_runs |= {name for name in table.named(_RUNS) if is_counted or table.labels_overlap(name)}
    varying = [name for name in table.body if name in of_runs and table.body[name].nunique() > 1]
    logs = []
    for run, part in _split(table, varying, of_runs=True).items():
        labels = [name for name in _label_columns(part, choices) if name not in varying]
        if is_counted and (varying or labels):
            raise InputError(
                "its rows belong to several tasks or runs, so they cannot be counted as steps. "
                "Name a column of steps with --step-column. If each row is one task's curve, give "
                "--rows tasks."
            )
        columns = {name: name for name in part.body if name not in (*varying, *labels)}
        logs.append(_log(replace(template, run=run), part, columns, labels))
    return logs


def _label_columns(table: _Table, choices: Choices) -> list[str]:
    """Return the columns whose labels say which series a row belongs to.

    A column such as `task` or `phase` may instead say what is being trained. It does so if its
    labels follow one another in time, or if the header already has a column for each task.
    """
    has_values = bool(table.named(_VALUES))
    names = table.named(_LABELS) or (table.named("name") if has_values else [])
    if choices.task_column or table.named(_EVALUATED_TASK):
        names = [name for name in names if name not in table.named(_TASKS)]
    is_wide = bool(names) and tasks.has_column_per_task(list(table.body), choices.measured)
    found = []
    for name in names:
        labels = [as_text(label) for label in table.body[name].unique()]
        may_split = not is_wide or all(map(tasks.is_split, labels))
        if (may_split and table.labels_overlap(name)) or (has_values and len(labels) == 1):
            found.append(name)
    return list(dict.fromkeys(filter(None, [*found, choices.task_column])))


def _split(table: _Table, columns: Sequence[str], of_runs: bool = False) -> dict[str, _Table]:
    """Split the rows by their labels. A number gets a word, and case makes no difference."""
    if not columns:
        return {"": table}
    joined = pd.Series("", table.body.index, dtype=object)
    for column in columns:
        word = column if of_runs else "task"
        if re.fullmatch(_SEEDS, plain(word)):
            word = "seed"
        labels = {}
        first_spelling: dict[str, str] = {}
        for cell in table.body[column].unique():
            value = spelling.finite_number(cell)
            label = as_text(cell)[:200] if value is None else f"{word} {as_text(value)}"
            labels[cell] = first_spelling.setdefault(label.lower(), label)
        separator = "" if column == columns[0] else " "
        joined = joined + separator + table.body[column].map(labels).astype(object)
    check_size(joined.nunique() * table.body.shape[1], MAX_SERIES, "series")
    parts = table.body.groupby(joined, sort=False)
    return {
        label: replace(table, body=rows, steps=table.steps[rows.index]) for label, rows in parts
    }


def _log(template: Log, table: _Table, columns: dict[str, str], labels: Sequence[str] = ()) -> Log:
    """Return the log with a series for each of `columns`, as renamed there, under each label."""
    series = {}
    faults = {}
    for label, part in _split(table, labels).items():
        for column, name in columns.items():
            name = (
                label if label and re.fullmatch(_VALUES, plain(name)) else f"{name} {label}".strip()
            )
            cells = part.body[column]
            values = [number(cell) for cell in cells.to_numpy()]
            is_number = np.array([value is not None for value in values], bool)
            numbers = cells[is_number]
            fault = _fault(name, numbers, cells[~is_number & (cells != "")], table.stepless[column])
            if fault or name in series:
                faults[name] = fault or f"two columns have one name, '{name}'. Rename one."
            percent = ["%" in str(cell) for cell in numbers.to_numpy()]
            known = np.array(values, float)[is_number]
            series[name] = points_frame(part.steps[is_number], known, numbers.index, percent)
    return replace(template, series=series, faults=faults, cells=table.body)


def _fault(name: str, numbers: pd.Series, texts: pd.Series, stepless: pd.Series) -> str | None:
    """Say why a series cannot be read. That counts only if it turns out to be a task."""
    for line, cell in stepless.items():
        if not is_text([cell]):
            return f"line {line} has values, but no step. Correct it, or see --step-column."
    for line, cell in texts.items():
        if not spelling.is_missing(cell):
            return (
                f"'{cell[:40]}' in line {line}, column '{name}', is not a number. "
                "Correct it, or choose other columns with --columns."
            )
    if doubtful := spelling.maybe_thousands(numbers.tolist()):
        return (
            f"'{doubtful}' in column '{name}' may have decimals or a thousands separator. "
            "Save the values without thousands separators."
        )
    return None
