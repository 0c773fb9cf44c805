"""Write and read `curves.csv`."""

import io
import math
from collections.abc import Iterable

import numpy as np

from stability_gap.metrics.curves import Curves
from stability_gap.metrics.scores import ACCURACY, Score


def _header(tasks: int) -> str:
    return ",".join(["step", *(f"task_{task + 1}" for task in range(tasks))])


def csv_row(step: int, values: Iterable[float | None]) -> str:
    """Write a row with the shortest digits that read back as the same floats."""
    cells = ("" if value is None or math.isnan(value) else repr(value) for value in values)
    return ",".join([str(step), *cells])


def to_csv(curves: Curves) -> str:
    rows = map(csv_row, curves.steps.tolist(), curves.values.tolist())
    return "\n".join([_header(curves.tasks), *rows, ""])


def from_csv(
    text: str,
    switches: tuple[int, ...],
    score: Score = ACCURACY,
    names: tuple[str | None, ...] = (),
) -> Curves:
    """Read curves, or raise ValueError unless `text` is a whole file of `to_csv`."""
    header, _, body = text.partition("\n")
    if header != _header(len(switches) + 1):
        raise ValueError(f"its header is not {_header(len(switches) + 1)}")
    if not body.endswith("\n") or not body.strip():
        raise ValueError("it is cut off")
    filled = body.replace(",,", ",nan,").replace(",,", ",nan,").replace(",\n", ",nan\n")
    table = np.loadtxt(io.StringIO(filled), delimiter=",", ndmin=2, comments=None)
    steps = table[:, 0]
    if not (np.abs(steps) < 2**53).all() or (steps != steps.round()).any():
        raise ValueError("a step is not a whole number")
    return Curves(steps.astype(np.int64), table[:, 1:], switches, score, names)
