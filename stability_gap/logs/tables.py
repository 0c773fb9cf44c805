"""Find the header and the steps in rows of cells."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from stability_gap.errors import InputError
from stability_gap.logs.cells import (
    NoTable,
    Row,
    is_evaluation,
    is_missing,
    is_text,
    logged_value,
    maybe_thousands,
    number,
    step_numbers,
)
from stability_gap.logs.series import (
    MAX_CELLS,
    MAX_SERIES,
    MAX_STEP,
    Choices,
    Points,
    check_names,
    check_size,
)
from stability_gap.logs.step_columns import names_steps, step_column
from stability_gap.metrics.curves import Steps

_HEADER_WITHIN = 100  # Rows.


def _column(rows: Sequence[Row], index: int) -> list[str]:
    return [cells[index] if index < len(cells) else "" for _, cells in rows]


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[Row]
    steps: Steps  # One for each row.
    step_index: int | None = None  # None where the rows are counted.
    # By column: why it cannot be read, which is that one of its values has no step.
    faults: dict[int, str] = field(default_factory=dict)

    def column(self, index: int) -> list[str]:
        return _column(self.rows, index)

    def points(self, index: int, rows: Iterable[int]) -> Points:
        """Parse the values that the column `index` has in `rows`."""
        if index in self.faults:
            raise InputError(self.faults[index])
        kept, values, signs = [], [], set()
        for row in rows:
            line, cells = self.rows[row]
            if index >= len(cells) or not (cell := cells[index]):
                continue
            if (value := logged_value(cell)) is not None:
                kept.append(row)
                values.append(value)
                if cell.endswith("%") or 0 < value <= 1:
                    signs.add(cell.endswith("%"))
            elif not is_missing(cell):
                raise InputError(
                    f"'{cell[:40]}' in line {line}, column '{self.header[index]}', is not a "
                    "number. Correct it, or choose other columns with --columns."
                )
        if len(signs) > 1:
            raise InputError(
                f"'{self.header[index]}' mixes values in % with what may be fractions."
            )
        if doubtful := maybe_thousands([self.rows[row][1][index] for row in kept]):
            raise InputError(
                f"'{doubtful}' in column '{self.header[index]}' may have decimals or a thousands "
                "separator. Save the values without thousands separators."
            )
        records = np.array(kept, np.int64)
        return Points(self.steps[kept], np.array(values), records, True in signs).finite()


def find_table(rows: list[Row], choices: Choices) -> Table:
    """Return the table in `rows`, without titles, comments and totals. Raises `NoTable`."""
    if (at := _find_header(rows, choices)) is None:
        width = max((len(cells) for _, cells in rows), default=0)
        header, body = [f"column_{i + 1}" for i in range(width)], rows
    else:
        header = rows[at][1]
        body = [row for row in rows[at + 1 :] if row[1] != header]  # A restart repeats it.
    body = [row for row in body if not row[1][0].startswith("#")]
    if all(is_text(cells) for _, cells in body):
        raise NoTable("it holds no numbers.")
    check_names(header)
    check_size(len(header) * len(body), MAX_CELLS, "cells")
    if (index := step_column(header, partial(_column, body), choices)) is None:
        body = [row for row in body if is_evaluation(row[1], choices)]
        table = Table(header, body, np.arange(len(body)) * (choices.every or 1))
    else:
        table = _with_steps(header, body, index, choices)
    for line, cells in table.rows:
        if len(cells) > len(header):
            raise NoTable(
                f"line {line} has more cells than the header. With decimal commas, separate the "
                "columns by semicolons or quote the numbers."
            )
    return table


def _find_header(rows: Sequence[Row], choices: Choices) -> int | None:
    """Find the widest row that names the steps, or else the widest text above the numbers."""
    top = [cells for _, cells in rows[:_HEADER_WITHIN]]
    check_size(max(map(len, top), default=0), MAX_SERIES, "columns")
    named = [i for i, cells in enumerate(top) if names_steps(cells, choices)]
    data = next((i for i, cells in enumerate(top) if not is_text(cells)), 0)
    return max(named or range(data), key=lambda i: sum(map(bool, top[i])), default=None)


def _with_steps(header: list[str], body: list[Row], index: int, choices: Choices) -> Table:
    """Keep the rows that have a step. Text may stand anywhere, and totals below the last step."""
    texts = _column(body, index)
    steps = step_numbers(texts)
    last = max((i for i, step in enumerate(steps) if step is not None), default=None)
    if last is None:
        raise NoTable("its column of steps holds no numbers. Name another with --step-column.")
    rows, kept = [], []
    faults: dict[int, str] = {}
    for i, (row, step) in enumerate(zip(body, steps, strict=True)):
        line, cells = row
        if step is not None:
            if step % 1 or not 0 <= step < MAX_STEP:
                raise InputError(
                    f"the step '{texts[i][:40]}' in line {line} is no count of updates."
                )
            rows.append(row)
            kept.append(step)
        elif is_text(cells) or (texts[i] == "None" and header[index] == "training_exp"):
            continue  # The second is how Avalanche marks an evaluation before any training.
        elif i < last:
            fault = (
                f"line {line} has values, but '{texts[i][:40]}' for a step in '{header[index]}'. "
                "Correct it, or see --step-column."
            )
            for column, cell in enumerate(cells):
                if number(cell) is not None:
                    faults.setdefault(column, fault)
        else:
            choices.notes.append(f"line {line} has no step and is left out")
    return Table(header, rows, np.array(kept, np.int64), index, faults)
