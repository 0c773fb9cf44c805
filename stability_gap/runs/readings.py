"""What the probes measured, and its form as `probes.csv`."""

import csv
import io
import re

Readings = dict[str, dict[str, dict[float, float]]]  # Probe → series → place → value.
_HEADER = ["probe", "series", "x", "value"]


def count(readings: Readings) -> int:
    return sum(len(points) for probe in readings.values() for points in probe.values())


def to_csv(readings: Readings) -> str:
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(_HEADER)
    for probe, lines in readings.items():
        for series, points in lines.items():
            writer.writerows([probe, series, *point] for point in points.items())
    return out.getvalue()


def from_csv(text: str) -> Readings:
    """Read readings, or raise ValueError unless `text` is a whole file of `to_csv`."""
    try:
        header, *rows = csv.reader(io.StringIO(text))
    except csv.Error as error:
        raise ValueError(error) from error
    if header != _HEADER or not text.endswith("\n"):
        raise ValueError("it is cut off, or has another header")
    readings: Readings = {}
    for probe, series, place, value in rows:
        readings.setdefault(probe, {}).setdefault(series, {})[_number(place)] = _number(value)
    return readings


def _number(text: str) -> float:
    """Release 0.2.0 wrote a probe's 0-d tensor as torch prints it, such as `tensor(0.5000)`."""
    printed = re.fullmatch(r"tensor\(\[*([^],)]+)\]*(,.*)?\)", text)
    return float(printed[1] if printed else text)
