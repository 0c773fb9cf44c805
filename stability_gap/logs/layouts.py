"""Find the header, the steps and the series in rows of cells, wide or long."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stability_gap.errors import InputError, suggest
from stability_gap.logs.cells import Row, is_missing, number, step_numbers
from stability_gap.logs.naming import family, is_accuracy, plain
from stability_gap.logs.series import MAX_TASKS, Choices, Log, Points, Series, check_size

# Column names, as `plain` spells them. Among the steps, an earlier name wins.
_STEPS = (
    *("trainerglobalstep", "globalstep", "trainstep", "trainingstep", "step", "steps"),
    *("iteration", "iterations", "iter", "it", "update", "updates"),
)
_TASKS = (
    *("task", "taskid", "taskname", "taskindex", "evaltask", "testtask", "evalexp"),
    *("experience", "context", "domain", "dataset"),
)
_PARTS = ("split", "set", "phase", "mode", "metric", "metricname", "tag", "key", "variable")
_RUNS = ("run", "runid", "runname", "optimizer", "method", "experiment", "config", "model")
_SEEDS = ("seed", "trial", "repeat")
_VALUES = ("value", "val", "score")
_HEADER_WITHIN = 100  # Rows.


class NoTable(InputError):
    """The rows hold nothing that looks like a log."""


@dataclass(frozen=True)
class _Table:
    header: list[str]
    rows: list[Row]
    steps: NDArray[np.int64]

    def column(self, index: int) -> list[str]:
        return [cells[index] if index < len(cells) else "" for _, cells in self.rows]

    def points(self, index: int, rows: Iterable[int]) -> Points:
        kept, values, signs = [], [], set()
        for row in rows:
            line, cells = self.rows[row]
            if index < len(cells) and not is_missing(cell := cells[index]):
                if (value := number(cell)) is None:
                    raise InputError(
                        f"'{cell[:40]}' in line {line}, column '{self.header[index]}', is not a "
                        "number. Correct it, or choose other columns with --columns."
                    )
                kept.append(row)
                values.append(value)
                if cell.endswith("%") or 0 < value <= 1:
                    signs.add(cell.endswith("%"))
        if len(signs) > 1:
            raise InputError(
                f"'{self.header[index]}' mixes values in % with what may be fractions."
            )
        return Points(self.steps[kept], np.array(values), True in signs)


def _step_column(header: Sequence[str], choices: Choices) -> int | None:
    if choices.step_column in header:
        return header.index(choices.step_column)
    names = [plain(name) for name in header]
    wanted = [plain(choices.step_column)] if choices.step_column else _STEPS
    return next((names.index(name) for name in wanted if name in names), None)


def _is_text(cells: Sequence[str]) -> bool:
    return all(number(cell) is None for cell in cells)


def _find_header(rows: Sequence[Row], choices: Choices) -> int | None:
    """The widest row that names the steps, or else the widest row of text above the numbers."""
    top = [cells for _, cells in rows[:_HEADER_WITHIN]]
    named = [i for i, cells in enumerate(top) if _step_column(cells, choices) is not None]
    data = next((i for i, cells in enumerate(top) if not _is_text(cells)), 0)
    return max(named or range(data), key=lambda i: sum(map(bool, top[i])), default=None)


def _steps_of(header: list[str], choices: Choices) -> int | None:
    """The column of steps, or None where --every counts rows."""
    if (found := _step_column(header, choices)) is not None:
        if choices.every:
            raise InputError(f"it has the steps in '{header[found]}', so --every does not apply.")
        return found
    if choices.step_column:
        hint = suggest(choices.step_column, header)
        raise NoTable(f"it has no column '{choices.step_column}'. {hint}")
    if not choices.every:
        raise NoTable(
            f"none of its columns ({', '.join(header[:12])[:200]}) is named as the step. Name one "
            "with --step-column, or give --every N if its rows are N steps apart from step 0."
        )
    return None


def _table(rows: list[Row], choices: Choices) -> tuple[_Table, int | None]:
    if (at := _find_header(rows, choices)) is None:
        width = max((len(cells) for _, cells in rows), default=0)
        header, body = [f"column_{i + 1}" for i in range(width)], rows
    else:
        header = rows[at][1]
        body = [row for row in rows[at + 1 :] if row[1] != header]  # A restart repeats it.
    body = [row for row in body if not row[1][0].startswith("#")]
    if all(_is_text(cells) for _, cells in body):
        raise NoTable("it holds no numbers.")
    column = _steps_of(header, choices)
    if column is None:
        body = [row for row in body if not _is_text(row[1])]
        steps = [float(i * (choices.every or 1)) for i in range(len(body))]
    else:
        body, steps = _with_steps(body, column, choices)
    for line, cells in body:
        if len(cells) > len(header):
            raise InputError(
                f"line {line} has more cells than the header. With decimal commas, separate the "
                "columns by semicolons or quote the numbers."
            )
    return _Table(header, body, np.array(steps, np.int64)), column


def _with_steps(body: list[Row], column: int, choices: Choices) -> tuple[list[Row], list[float]]:
    """The rows that have a step. Text may stand anywhere, and totals below the last step."""
    texts = [cells[column] if column < len(cells) else "" for _, cells in body]
    steps = step_numbers(texts)
    last = max((i for i, step in enumerate(steps) if step is not None), default=None)
    if last is None:
        raise InputError("its column of steps holds no numbers. Name another with --step-column.")
    for i, ((line, cells), step) in enumerate(zip(body, steps, strict=True)):
        if step is None and not _is_text(cells[1:]):
            if i < last:
                raise InputError(f"line {line} has values, but '{texts[i][:40]}' for a step.")
            choices.notes.append(f"line {line} has no step and is left out")
        elif step is not None and (step % 1 or not 0 <= step < 2**53):
            raise InputError(f"the step '{texts[i][:40]}' in line {line} is no count of updates.")
    kept = [(row, step) for row, step in zip(body, steps, strict=True) if step is not None]
    return [row for row, _ in kept], [step for _, step in kept]


def _groups(table: _Table, columns: Sequence[int], rows: Iterable[int]) -> dict[str, list[int]]:
    """The rows by the labels that they have in `columns`."""
    labels = []
    for index in columns:
        word = "seed" if plain(table.header[index]) in _SEEDS else table.header[index]
        cells = table.column(index)
        spelled = {c: c if number(c) is None else f"{word} {number(c):.15g}" for c in set(cells)}
        first: dict[str, str] = {}
        for cell in cells:  # Letter case does not tell two labels apart.
            first.setdefault(spelled[cell].lower(), spelled[cell])
        labels.append([first[spelled[cell].lower()] for cell in cells])
    groups: dict[str, list[int]] = {}
    for row in rows:
        groups.setdefault(" ".join(column[row] for column in labels), []).append(row)
    check_size(len(groups), 10 * MAX_TASKS, "runs or series")
    return groups


def table_logs(path: Path, rows: list[Row], choices: Choices) -> list[Log]:
    table, step = _table(rows, choices)
    names = {i: plain(name) for i, name in enumerate(table.header) if i != step}
    everything = range(len(table.rows))
    if any(name.endswith("__MIN") for name in table.header):
        return _chart_export(path, table)

    def mask_logits(words: Sequence[str]) -> list[int]:
        return [i for i, name in names.items() if name in words]

    runs = [i for i in mask_logits(_RUNS + _SEEDS) if len(set(table.column(i))) > 1]
    tasks, parts = mask_logits(_TASKS), mask_logits(_PARTS)
    values = [i for i in names if i not in (*mask_logits(_RUNS + _SEEDS), *tasks, *parts)]
    families = [family(table.header[i]) for i in values if is_accuracy(table.header[i])]
    wide = len(set(families)) < len(families)  # A `task` column then names the one in training.
    if not wide and not tasks and not parts and mask_logits(_VALUES):
        parts = mask_logits(["name"])
    if not wide and (tasks or parts):
        keys = parts + _evaluated(table, tasks)
        values = mask_logits(_VALUES) or values
    else:
        keys = [i for i in parts if len(set(table.column(i))) > 1]
    logs = []
    for run, chosen in _groups(table, runs, everything).items():
        series = [
            Series(_name(table.header[i], key), partial(table.points, i, some))
            for key, some in _groups(table, keys, chosen).items()
            for i in values
        ]
        logs.append(Log(path, series, run))
    return logs


def _evaluated(table: _Table, tasks: list[int]) -> list[int]:
    """Of several task columns, the one that says which task was evaluated."""
    varying = [i for i in tasks if len(set(table.column(i))) > 1]
    explicit = [i for i in varying if re.match("eval|test", plain(table.header[i]))]
    return (explicit or varying or tasks)[:1]


def _name(column: str, key: str) -> str:
    return key if key and plain(column) in _VALUES else f"{column} {key}".strip()


def _chart_export(path: Path, table: _Table) -> list[Log]:
    """Weights & Biases names a column `run - metric`, and adds `__MIN` and `__MAX` to each."""
    runs: dict[str, list[Series]] = {}
    for index, name in enumerate(table.header):
        if f"{name}__MIN" in table.header:
            run, _, metric = name.rpartition(" - ")
            read = partial(table.points, index, range(len(table.rows)))
            runs.setdefault(run, []).append(Series(metric, read))
    return [Log(path, series, run) for run, series in runs.items()]
