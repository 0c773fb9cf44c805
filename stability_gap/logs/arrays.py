"""Read arrays of numbers without names: .npy files, and task matrices."""

import tokenize
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stability_gap.errors import InputError
from stability_gap.logs.series import (
    MAX_CELLS,
    MAX_STEP,
    MAX_TASKS,
    Choices,
    Layout,
    Log,
    Points,
    Series,
    check_size,
)
from stability_gap.metrics.curves import Steps
from stability_gap.metrics.scores import ACCURACY, LOSS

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
    if array.ndim < 3:
        return [_matrix_log(path, array.reshape(len(array), -1), "", choices)]
    check_size(len(array), 10 * MAX_TASKS, "runs")
    return [_matrix_log(path, run, f"seed {i}", choices) for i, run in enumerate(array)]


def _matrix_log(path: Path, array: NDArray[np.generic], run: str, choices: Choices) -> Log:
    check_size(array.size, MAX_CELLS, "cells")
    with np.errstate(all="ignore"):  # Adding 0 quiets a NaN that would warn at each use.
        matrix = np.array(array, float) + 0
    lines = matrix.T if _rows_are_steps(matrix, choices) else matrix
    check_size(len(lines), MAX_TASKS, "tasks")
    if _first_holds_steps(lines, choices):
        if choices.every:
            raise InputError("its first column holds the steps, so --every does not apply.")
        return Log(
            path, _series(lines[0].astype(np.int64), lines[1:]), Layout.ARRAY, "column_1", run
        )
    series = _series(np.arange(lines.shape[1]) * (choices.every or 1), lines)
    if not choices.every and lines.shape[1] == len(lines) > 1:
        return Log(path, series, Layout.TASK_MATRIX, None, run, counts_tasks=True)
    if not choices.every:
        choices.notes.append("the array's rows count as steps 0, 1, ...; --every changes that")
    return Log(path, series, Layout.ARRAY, None, run)


def _rows_are_steps(matrix: Matrix, choices: Choices) -> bool:
    """Tell which axis is time: by --rows, by a line of steps, by length, or by empty cells."""
    if choices.rows:
        return choices.rows == "steps"
    rows, columns = matrix.shape
    if rows > columns:
        return True
    # A task matrix with a column of steps is as wide as it is long, or wider.
    with_steps = columns - 2 == len(choices.switches) if choices.switches else rows == columns
    if with_steps and _count_up(matrix[:, 0]) and not _count_up(matrix[0]):
        return True
    if rows < columns or (with_steps and _count_up(matrix[0]) and not _count_up(matrix[:, 0])):
        return False
    above, below = np.triu(np.isnan(matrix), 1).any(), np.tril(np.isnan(matrix), -1).any()
    if above != below:  # A task has no value before it is trained.
        return bool(above)
    if choices.every:  # Which says how far apart the rows are.
        return True
    raise InputError(
        f"it is a square of {rows} by {rows}, which does not show which axis is time. Give --rows "
        "steps if each row is an evaluation of all tasks, or --rows tasks if each row is a task."
    )


def _are_counts(line: Matrix) -> bool:
    return bool(((line >= 0) & (line < MAX_STEP)).all() and not (line % 1).any())


def _count_up(line: Matrix) -> bool:
    return len(line) > 1 and _are_counts(line) and bool((np.diff(line) > 0).all())


def _first_holds_steps(lines: Matrix, choices: Choices) -> bool:
    if len(lines) == 1 or not _are_counts(lines[0]):
        return False
    if lines[0].max() > 100 and choices.measured in (ACCURACY, LOSS):
        return True
    if choices.switches is not None and not choices.partial and not choices.past_tasks:
        return len(lines) == len(choices.switches) + 2
    return _count_up(lines[0])


def _series(steps: Steps, lines: Matrix) -> list[Series]:
    return [Series(f"task_{t}", partial(_points, steps, line)) for t, line in enumerate(lines, 1)]


def _points(steps: Steps, line: Matrix) -> Points:
    return Points(steps, line, np.arange(len(line))).finite()
