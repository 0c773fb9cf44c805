"""Write and read a run's two tables: its curves in curves.csv, and its probes in probes.csv."""

import csv
import io
import math
from collections.abc import Iterable

import numpy as np

from stability_gap.metrics.curves import Curves
from stability_gap.metrics.scores import ACCURACY, Score
from stability_gap.runs.migrations import parse_probe_number

Readings = dict[str, dict[str, dict[float, float]]]  # Probe → series → x → value.
PROBES_HEADER = ["probe", "series", "x", "value"]


def _curves_header(tasks: int) -> str:
    return ",".join(["step", *(f"task_{task + 1}" for task in range(tasks))])


def csv_row(step: int, values: Iterable[float | None]) -> str:
    """Write a row with the shortest digits that read back as the same floats."""
    cells = ("" if value is None or math.isnan(value) else repr(value) for value in values)
    return ",".join([str(step), *cells])


def curves_to_csv(curves: Curves) -> str:
    rows = map(csv_row, curves.steps.tolist(), curves.values.tolist())
    return "\n".join([_curves_header(curves.tasks), *rows, ""])


def curves_from_csv(
    text: str,
    switches: tuple[int, ...],
    score: Score = ACCURACY,
    names: tuple[str | None, ...] = (),
) -> Curves:
    """Read curves, or raise ValueError unless `text` is a whole file of `curves_to_csv`."""
    header, _, body = text.partition("\n")
    if header != _curves_header(len(switches) + 1):
        raise ValueError(f"its header is not {_curves_header(len(switches) + 1)}")
    if not body.endswith("\n") or not body.strip():
        raise ValueError("it is cut off")
    filled = body.replace(",,", ",nan,").replace(",,", ",nan,").replace(",\n", ",nan\n")
    table = np.loadtxt(io.StringIO(filled), delimiter=",", ndmin=2, comments=None)
    steps = table[:, 0]
    if not (np.abs(steps) < 2**53).all() or (steps != steps.round()).any():
        raise ValueError("a step is not a whole number")
    return Curves(steps.astype(np.int64), table[:, 1:], switches, score, names)


def reading_rows(readings: Readings) -> list[tuple[str, str, float, float]]:
    """Return a row per reading, with the columns of `PROBES_HEADER`."""
    return [
        (probe, series, *point)
        for probe, lines in readings.items()
        for series, points in lines.items()
        for point in points.items()
    ]


def readings_to_csv(readings: Readings) -> str:
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows([PROBES_HEADER, *reading_rows(readings)])
    return out.getvalue()


def readings_from_csv(text: str) -> Readings:
    """Read readings, or raise ValueError unless `text` is a whole file of `readings_to_csv`."""
    try:
        header, *rows = csv.reader(io.StringIO(text))
    except csv.Error as error:
        raise ValueError(error) from error
    if header != PROBES_HEADER or not text.endswith("\n"):
        raise ValueError("it is cut off, or has another header")
    readings: Readings = {}
    for probe, series, place, value in rows:
        points = readings.setdefault(probe, {}).setdefault(series, {})
        points[parse_probe_number(place)] = parse_probe_number(value)
    return readings
