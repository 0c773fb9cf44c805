"""Read numbers that have no named columns: .npy files, and task matrices."""

import re
import tokenize
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stability_gap.errors import InputError
from stability_gap.logs.series import (
    MAX_CELLS,
    MAX_STEP,
    MAX_TASKS,
    Choices,
    Layout,
    Log,
    NoTable,
    Unsettled,
    check_size,
    points_frame,
)
from stability_gap.logs.spelling import as_text, is_missing, is_text, number

ROWS = ("steps", "tasks")
Matrix = NDArray[np.float64]


def load_npy(path: Path) -> NDArray[np.generic]:
    """Map the file, so that its header cannot claim more memory than the file has."""
    try:
        with warnings.catch_warnings(action="ignore"):  # About an old or odd header.
            return np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, TypeError, EOFError, OverflowError, SyntaxError, tokenize.TokenError) as e:
        raise InputError(
            f"it is cut off, or holds Python objects, which are never unpickled ({e})."
        ) from e


def array_logs(path: Path, array: NDArray[np.generic], choices: Choices) -> list[Log]:
    """Read one curve, a matrix of curves, or a matrix per run."""
    if array.dtype.kind not in "fiu" or not 1 <= array.ndim <= 3 or not array.size:
        raise InputError(f"it holds {array.dtype} of shape {list(array.shape)}, not curves.")
    check_size(array.size, MAX_CELLS, "cells")
    with np.errstate(all="ignore"):  # Adding 0 quiets a NaN that would warn at each use.
        values = np.array(array, float) + 0
    if values.ndim < 3:
        return [_log(path, values.reshape(len(values), -1), choices)]
    check_size(len(values), MAX_TASKS, "runs")
    return [_log(path, matrix, choices, run=f"seed {i}") for i, matrix in enumerate(values)]


def matrix_logs(path: Path, cells: pd.DataFrame, choices: Choices) -> list[Log]:
    """Read a table's numbers as a matrix. Its first row and its first column may be labels."""
    if is_text(cells.to_numpy().flat):
        raise NoTable("it holds no numbers.")
    # Labels that are numbers show only by the corner, which is empty or says what they count.
    corner = as_text(cells.iat[0, 0])
    has_corner = not corner or bool(re.match("task|after|train|exp|domain|context", corner, re.I))
    has_corner = has_corner and not re.search(r"\d", corner)
    body = cells.iloc[1:] if has_corner else cells
    body = body.loc[[any(number(cell) is not None for cell in row) for row in body.to_numpy()]]
    labels = []
    if has_corner or is_text(body.iloc[:, 0]):
        labels = [as_text(cell) for cell in body.iloc[:, 0]]
        body = body.iloc[:, 1:]
    if body.empty:
        raise NoTable("it holds no numbers.")
    for line, row in zip(body.index, body.to_numpy(), strict=True):
        for cell in row:
            if number(cell) is None and not is_missing(cell):
                raise InputError(f"'{cell[:40]}' in line {line} is not a number.")
    names_tasks = choices.rows == "tasks" and is_text(labels) and len(set(labels)) == len(body)
    matrix = body.map(number).to_numpy(float, na_value=np.nan)
    return [_log(path, matrix, choices, names=labels if names_tasks else ())]


def _log(
    path: Path, matrix: Matrix, choices: Choices, run: str = "", names: Sequence[str] = ()
) -> Log:
    curves = matrix.T if _rows_are_steps(matrix, choices) else matrix
    check_size(len(curves), MAX_TASKS, "tasks")
    layout = Layout.ARRAY
    step_column = None
    steps = np.arange(curves.shape[1]) * (choices.every or 1)
    if _first_holds_steps(curves, choices):
        if choices.every:
            raise InputError("its first column holds the steps, so --every does not apply.")
        step_column = "column_1"
        steps = curves[0].astype(np.int64)
        curves = curves[1:]
        names = names[1:]
    elif not choices.every and len(steps) == len(curves) > 1:
        layout = Layout.TASK_MATRIX
    elif not choices.every:
        choices.notes.append("the array's rows count as steps 0, 1, ...; --every changes that")
    task_names: dict[str, str | None] = {name: name for name in names}
    task_names = task_names or dict.fromkeys(f"task_{task + 1}" for task in range(len(curves)))
    rows = np.arange(len(steps))
    series = {
        name: points_frame(steps, curve, rows)
        for name, curve in zip(task_names, curves, strict=True)
    }
    counts_tasks = layout == Layout.TASK_MATRIX
    return Log(path, layout, step_column, series, run, counts_tasks, task_names)


def _rows_are_steps(matrix: Matrix, choices: Choices) -> bool:
    """Tell which axis is time: by --rows, as the longer one, or by a square's empty cells."""
    if choices.rows:
        return choices.rows == "steps"
    rows, columns = matrix.shape
    if not rows <= columns <= rows + 1:  # A square may have a column of steps beside it.
        return rows > columns
    square = matrix[:, columns - rows :]
    empty_above = np.triu(np.isnan(square), 1).any()
    empty_below = np.tril(np.isnan(square), -1).any()
    if empty_above != empty_below:  # A task has no value before it is trained.
        return bool(empty_above)
    if choices.every and rows == columns:  # Which says how far apart the rows are.
        return True
    raise Unsettled(
        f"its shape of {rows} by {columns} does not show which axis is time. Say whether each row "
        "is an evaluation of all tasks, or a task:",
        [["--rows", rows] for rows in ROWS],
    )


def _first_holds_steps(curves: Matrix, choices: Choices) -> bool:
    """Whether the first curve is one more than --switches make tasks, or else counts up."""
    first = curves[0]
    if len(curves) == 1 or not ((first >= 0) & (first < MAX_STEP)).all() or (first % 1).any():
        return False
    if choices.switches is not None and not choices.partial and not choices.past_tasks:
        return len(curves) == len(choices.switches) + 2
    return len(first) > 1 and bool((np.diff(first) > 0).all())
