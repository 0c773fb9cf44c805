"""Turn a table's cells into a log per run: find its header, its steps, and its columns of labels.

Every other column is a series. In a long table, a column such as `task` splits each of them.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stability_gap.errors import InputError, suggest
from stability_gap.logs import tasks
from stability_gap.logs.matrices import matrix_logs
from stability_gap.logs.series import (
    MAX_RUNS,
    MAX_SERIES,
    MAX_STEP,
    Choices,
    Layout,
    Log,
    NoTable,
    Unsettled,
    check_names,
    check_size,
    listing,
    points_frame,
)
from stability_gap.logs.spelling import (
    Cell,
    as_text,
    finite_number,
    is_missing,
    is_text,
    maybe_thousands,
    number,
    step_numbers,
)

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
    """The rows below the header, indexed by line. A column is known by its place in `header`."""

    header: list[str]
    body: pd.DataFrame
    steps: pd.Series  # Of each row.
    stepless: dict[int, int]  # By place: a line in which that column has a value, but no step.
    step_place: int | None  # None where the rows are counted.

    def places(self, pattern: str) -> list[int]:
        """Return the places of the columns whose names match, except that of the steps."""
        found = (i for i, name in enumerate(self.header) if re.fullmatch(pattern, plain(name)))
        return [place for place in found if place != self.step_place]

    def place(self, name: str) -> int:
        """Return the place of a column that a flag names."""
        if name not in self.header:
            raise InputError(f"it has no column '{name}'. {suggest(name, self.header[:100])}")
        return self.header.index(name)

    def labels_overlap(self, place: int) -> bool:
        """Whether a column's labels are in use at the same time, and not one after the other."""
        spans = self.steps.groupby(self.body[place].map(as_text)).agg(["min", "max"])
        spans = spans.sort_values("min")
        return bool((spans["min"] <= spans["max"].shift()).any())


def plain(name: str) -> str:
    """Return a name without its case, its punctuation and a unit in brackets."""
    if name == "_step":
        return name
    return re.sub(r"\([^()]*\)|\[[^\[\]]*\]|[\W_]", "", name.lower())


def table_logs(path: Path, cells: pd.DataFrame, choices: Choices) -> list[Log]:
    """Return a log for each run in the cells. Raises `NoTable` if they hold none."""
    if cells.size < 2:
        raise NoTable("it holds no numbers.")
    counts_rows = bool(choices.rows or choices.every) and len(cells) > 1
    if counts_rows and re.fullmatch(_TOTAL, plain(as_text(cells.iat[-1, 0]))):
        choices.notes.append(f"line {cells.index[-1]} sums up the others, and is left out")
        cells = cells.iloc[:-1]
    top = cells.to_numpy()[:_HEADER_WITHIN].tolist()
    naming_steps = [index for index, row in enumerate(top) if _step_ranks(row, choices)]
    if choices.rows == "tasks" or (choices.rows and not naming_steps and not is_text(top[0])):
        return matrix_logs(path, cells, choices)
    # The header is the fullest row that names the steps, or else the fullest above the numbers.
    first_numbers = next((index for index, row in enumerate(top) if not is_text(row)), 0)
    candidates = naming_steps or range(first_numbers)
    header_row = max(candidates, key=lambda index: _fullness(top[index]), default=None)
    table = _table(cells, header_row, choices)

    step_column = None if table.step_place is None else table.header[table.step_place]
    counts_tasks = _counts_tasks(step_column) if step_column else not choices.every
    layout = _layout(table.header, counts_tasks)
    template = Log(path, layout, step_column, [], pd.DataFrame(), counts_tasks=counts_tasks)
    if any(name.endswith("__MIN") for name in table.header):
        return _chart_export_logs(template, table)
    if layout == Layout.TENSORBOARD:  # Only the file's name says what it holds.
        tag = re.fullmatch(r"run-.*-tag-(.+)", path.stem)
        name = tag[1] if tag and not choices.columns else table.header[2]
        return [_log(template, table, {2: name})]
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


def _table(cells: pd.DataFrame, header_row: int | None, choices: Choices) -> _Table:
    """Return the table without its titles, comments, repeated headers and totals."""
    body = cells.set_axis(range(cells.shape[1]), axis=1)
    header = [f"column_{place + 1}" for place in body]
    if header_row is not None:
        names = body.iloc[header_row]
        _check_one_header(body, names)
        body = body.iloc[header_row + 1 :]
        body = body[(body.to_numpy() != names.to_numpy()).any(axis=1)]
        header = [as_text(name) or f"Unnamed: {place}" for place, name in names.items()]
    body = body.loc[[not str(cell).startswith("#") for cell in body[0]]]
    if is_text(body.to_numpy().flat):
        raise NoTable("it holds no numbers.")
    check_names(header)
    if sum(plain(name).startswith("after") for name in header) > 1 and not choices.columns:
        raise Unsettled(
            f"its columns {listing(header)} look like moments of training. Name the tasks with "
            "--columns or, if each row is a task:",
            [["--rows", "tasks"]],
        )
    step_place = _step_place(header, body, choices)
    stepless: dict[int, int] = {}
    if step_place is None:
        rows = body.to_numpy()
        with_numbers = np.flatnonzero([any(number(c) is not None for c in row) for row in rows])
        body = body.iloc[with_numbers[0] : with_numbers[-1] + 1]
        steps = pd.Series(np.arange(len(body)) * (choices.every or 1), body.index)
    else:
        steps, stepless = _steps(body, step_place, header[step_place], choices)
        body = body.loc[steps.index]
    if header_row is not None and names.iloc[-1] == "":
        beyond = body.iloc[:, np.flatnonzero(names != "")[-1] + 1 :]
        if len(lines := beyond.index[(beyond != "").any(axis=1)]):
            raise NoTable(
                f"line {lines[0]} has more cells than the header. With decimal commas, separate "
                "the columns by semicolons or quote the numbers."
            )
    return _Table(header, body, steps, stepless, step_place)


def _check_one_header(cells: pd.DataFrame, header: pd.Series) -> None:
    """Refuse a header that is repeated with other columns, as when two logs were joined."""
    names = [name for name in header if name != "" and number(name) is None]
    alike = cells[cells.isin(names).sum(axis=1) > 1]
    if len(lines := alike.index[(alike.to_numpy() != header.to_numpy()).any(axis=1)]):
        raise NoTable(
            f"line {lines[0]} has a header with other columns than that of line {header.name}. "
            "Give the file one header, or split it and give --files phases."
        )


def _step_ranks(header: Sequence[Cell], choices: Choices) -> dict[int, int]:
    """Return the places of the columns that may hold the steps, each with its rank, 0 the best."""
    ranks = {}
    for place, cell in enumerate(header):
        if number(cell) is not None and not choices.step_column:
            continue
        name = as_text(cell)
        spelled = plain(name)
        if choices.step_column:
            matches = [name == choices.step_column, spelled == plain(choices.step_column)]
        else:
            matches = [bool(re.fullmatch(pattern, spelled)) for pattern in _STEPS]
        if any(matches):
            ranks[place] = matches.index(True)
    return ranks


def _step_place(header: Sequence[str], body: pd.DataFrame, choices: Choices) -> int | None:
    """Return the place of the column of steps, or None where the rows are counted."""
    ranks = _step_ranks(header, choices)
    places = sorted(ranks, key=lambda place: ranks[place])[:10]
    if len(places) > 1 or choices.every:  # A setting such as `total_steps` never changes.
        changing = [place for place in places if len(set(body[place]) - {""}) > 1]
        places = changing if changing or choices.every else places
    if not places:
        _check_rows_can_be_counted(header, choices)
        return None
    best, *others = places
    if choices.every and not _counts_tasks(header[best]):
        raise InputError(f"it has the steps in '{header[best]}', so --every does not apply.")
    for other in others:
        ours, theirs = (body[place].map(finite_number).astype(float) for place in (best, other))
        if (ours.isna() | (ours == theirs)).all():
            best = other if theirs.count() > ours.count() else best
        elif ranks[other] == ranks[best]:
            raise Unsettled(
                f"both '{header[best]}' and '{header[other]}' may be the steps. Name one:",
                [["--step-column", header[place]] for place in (best, other)],
            )
        elif not choices.step_column and not _counts_tasks(header[other]):
            choices.notes.append(
                f"the steps are '{header[best]}', not '{header[other]}'; --step-column changes that"
            )
    return None if choices.every else best


def _check_rows_can_be_counted(header: Sequence[str], choices: Choices) -> None:
    if choices.step_column:
        hint = suggest(choices.step_column, header[:100])
        raise NoTable(f"it has no column '{choices.step_column}'. {hint}")
    if not choices.every and not choices.rows:
        raise NoTable(
            f"none of its columns ({listing(header)}) is named as the step. Name one with "
            "--step-column, or give --every N if its rows are N steps apart from step 0. For a "
            "task matrix, say with --rows whether its rows are steps or tasks."
        )


def _steps(
    body: pd.DataFrame, place: int, name: str, choices: Choices
) -> tuple[pd.Series, dict[int, int]]:
    """Return `_Table.steps` and `_Table.stepless`. Text may stand anywhere, and totals last."""
    steps = pd.Series(step_numbers(body[place].tolist()), body.index, dtype=float)
    known = steps.dropna()
    if known.empty:
        raise NoTable("its column of steps holds no numbers. Name another with --step-column.")
    if len(wrong := known.index[(known % 1 != 0) | (known < 0) | (known >= MAX_STEP)]):
        step = as_text(body.at[wrong[0], place])
        raise InputError(f"the step '{step[:40]}' in line {wrong[0]} is no count of updates.")
    stepless: dict[int, int] = {}
    others = body[steps.isna()]
    for line, row in zip(others.index, others.to_numpy(), strict=True):
        before_avalanche_trains = name == "training_exp" and row[place] == "None"
        if is_text(row) or before_avalanche_trains:
            continue
        if line > known.index[-1]:
            choices.notes.append(f"line {line} has no step and is left out")
        else:
            stepless = {i: line for i, cell in enumerate(row) if not is_text([cell])} | stepless
    return known, stepless


def _chart_export_logs(template: Log, table: _Table) -> list[Log]:
    """W&B names a column `run - metric`, and adds one with `__MIN` and one with `__MAX`."""
    runs: dict[str, dict[int, str]] = {}
    names = set(table.header)
    for place, name in enumerate(table.header):
        if f"{name}__MIN" in names:
            run, _, metric = name.rpartition(" - ")
            runs.setdefault(run, {})[place] = metric
    if not runs:
        raise InputError("it has W&B's __MIN columns, but not the values that they belong to.")
    return [_log(replace(template, run=run), table, columns) for run, columns in runs.items()]


def _labelled_logs(template: Log, table: _Table, choices: Choices) -> list[Log]:
    """Split the rows into runs, and each run's columns into series, by their labels."""
    run_places = {*table.places(_SEEDS), *map(table.place, choices.run_columns)}
    for place in table.places(_RUNS):  # An `optimizer` may also change within a run.
        if table.step_place is None or table.labels_overlap(place):
            run_places.add(place)
    varying = [place for place in sorted(run_places) if table.body[place].nunique() > 1]
    runs = _labels(table, varying, of_runs=True)
    check_size(runs.nunique(), MAX_RUNS, "runs")
    logs = []
    for run, body in table.body.groupby(runs, sort=False):
        part = replace(table, body=body, steps=table.steps[body.index])
        label_places = [place for place in _label_places(part, choices) if place not in varying]
        if table.step_place is None and (varying or label_places):
            raise InputError(
                "its rows belong to several tasks or runs, so they cannot be counted as steps. "
                "Name a column of steps with --step-column. If each row is one task's curve, give "
                "--rows tasks."
            )
        used = {table.step_place, *varying, *label_places}
        columns = {place: name for place, name in enumerate(table.header) if place not in used}
        logs.append(_log(replace(template, run=run), part, columns, label_places))
    return logs


def _label_places(table: _Table, choices: Choices) -> list[int]:
    """Return the columns whose labels say which series a row belongs to.

    A column such as `task` or `phase` may instead say what is being trained. It does so if its
    labels follow one another in time, or if the header already has a column for each task.
    """
    places = set(table.places(_LABELS))
    has_values = bool(table.places(_VALUES))
    if has_values and not places:
        places = set(table.places("name"))
    if choices.task_column or table.places(_EVALUATED_TASK):
        places -= set(table.places(_TASKS))
    is_wide = tasks.has_column_per_task(table.header, choices.measured)
    found = []
    for place in sorted(places):
        labels = [as_text(label) for label in table.body[place].unique()]
        may_split = not is_wide or all(map(tasks.is_split, labels))
        if (may_split and table.labels_overlap(place)) or (has_values and len(labels) == 1):
            found.append(place)
    if choices.task_column:
        found.append(table.place(choices.task_column))
    return list(dict.fromkeys(found))


def _labels(table: _Table, places: Sequence[int], of_runs: bool = False) -> pd.Series:
    """Return each row's labels as one text. A number gets a word, and case makes no difference."""
    joined = pd.Series("", table.body.index, dtype=object)
    for place in places:
        word = table.header[place] if of_runs else "task"
        if re.fullmatch(_SEEDS, plain(word)):
            word = "seed"
        labels = {}
        first_spelling: dict[str, str] = {}
        for cell in table.body[place].unique():
            value = finite_number(cell)
            label = as_text(cell)[:200] if value is None else f"{word} {as_text(value)}"
            labels[cell] = first_spelling.setdefault(label.lower(), label)
        separator = "" if place == places[0] else " "
        joined = joined + separator + table.body[place].map(labels).astype(object)
    return joined


def _log(
    template: Log, table: _Table, columns: dict[int, str], label_places: Sequence[int] = ()
) -> Log:
    """Return the log with a series for each of the named `columns` under each label."""
    label_codes, labels = pd.factorize(_labels(table, label_places))
    check_size(len(labels) * len(columns), MAX_SERIES, "series")
    names = [_series_name(column, label) for label in labels for column in columns.values()]
    grid = table.body[list(columns)].to_numpy()
    rows, places = np.nonzero(grid != "")
    cells = grid[rows, places]
    series = np.array(names, object)[label_codes[rows] * len(columns) + places]
    lines = table.body.index[rows]
    values = [number(cell) for cell in cells]
    is_number = np.array([value is not None for value in values], bool)
    percent = [isinstance(cell, str) and cell.endswith("%") for cell in cells]
    frame = points_frame(series, table.steps.to_numpy()[rows], values, lines, percent)

    faults = _faults(pd.DataFrame({"series": series, "line": lines, "cell": cells}), is_number)
    for name, count in Counter(names).items():
        if count > 1:
            faults[name] = f"two columns have one name, '{name}'. Rename one of them."
    for index, place in enumerate(columns):
        if line := table.stepless.get(place):
            fault = f"line {line} has values, but no step. Correct it, or see --step-column."
            faults |= dict.fromkeys(names[index :: len(columns)], fault)
    return replace(
        template,
        names=list(dict.fromkeys(names)),
        frame=frame[is_number],
        faults=faults,
        cells=table.body.set_axis(table.header, axis=1),
    )


def _series_name(column: str, label: str) -> str:
    if label and re.fullmatch(_VALUES, plain(column)):
        return label
    return f"{column} {label}".strip()


def _faults(cells: pd.DataFrame, is_number: NDArray[np.bool_]) -> dict[str, str]:
    """Return, for each series that has a cell which cannot be read, a message on the first."""
    faults = {}
    for name, numbers in cells[is_number].groupby("series", sort=False)["cell"]:
        if doubtful := maybe_thousands(numbers.tolist()):
            faults[name] = (
                f"'{doubtful}' in column '{name}' may have decimals or a thousands separator. "
                "Save the values without thousands separators."
            )
    texts = cells[~is_number]
    unreadable = texts.loc[[not is_missing(cell) for cell in texts["cell"].to_numpy()]]
    for row in unreadable.drop_duplicates("series").itertuples():
        faults[row.series] = (
            f"'{row.cell[:40]}' in line {row.line}, column '{row.series}', is not a number. "
            "Correct it, or choose other columns with --columns."
        )
    return faults
