"""What the probes measured, and its form as `probes.csv`."""

import csv
import io

from stability_gap.runs.migrations import parse_probe_number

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
        points = readings.setdefault(probe, {}).setdefault(series, {})
        points[parse_probe_number(place)] = parse_probe_number(value)
    return readings
