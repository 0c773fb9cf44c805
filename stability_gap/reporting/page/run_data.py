"""What the page keeps of each run, and how it is compressed. assets/unpack.js decompresses it."""

import base64
import json
import zlib
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from stability_gap.analysis.filters import Tasks
from stability_gap.config.overrides import command_for
from stability_gap.errors import InputError
from stability_gap.metrics.definitions import Metrics
from stability_gap.metrics.verdicts import Verdict, judge
from stability_gap.reporting.probe_panels import probe_series
from stability_gap.reporting.verdicts import verdict_text
from stability_gap.runs.measuring import measure_run
from stability_gap.runs.store import Run, without_nan

MOST_VALUES = 30_000_000  # They take 120 MB of the browser's memory.
_ZLIB_LEVEL = 3


class Line(TypedDict):
    """Where a line is in a `LineStore`."""

    x: int  # An index into its `axes`.
    start: int  # The place of the first value.


class LineStore:
    """The values of all lines, as one array of float32. Lines share their x where it is equal."""

    def __init__(self) -> None:
        self.axes: list[list[float]] = []
        self._axis_index: dict[bytes, int] = {}
        self._values = bytearray()

    def add(self, x: NDArray[Any], y: NDArray[Any]) -> Line:
        start = len(self._values) // np.float32().itemsize
        if start + len(y) > MOST_VALUES:
            raise InputError(
                f"These runs have over {MOST_VALUES:,} values, too many for one page. "
                "Keep fewer with --where."
            )
        key = x.astype(float).tobytes()
        if key not in self._axis_index:
            self._axis_index[key] = len(self.axes)
            self.axes.append(x.tolist())
        with np.errstate(over="ignore"):  # A diverging loss can outgrow float32, and is not drawn.
            self._values += y.astype("<f4").tobytes()
        return {"x": self._axis_index[key], "start": start}

    def packed_values(self) -> str:
        return _pack(self._values)


def pack_json(content: dict[str, Any]) -> str:
    return _pack(json.dumps(without_nan(content), separators=(",", ":")).encode())


def _pack(data: bytes | bytearray) -> str:
    return base64.b64encode(zlib.compress(data, _ZLIB_LEVEL)).decode()


@dataclass(frozen=True)
class Probe:
    line: Line
    over_steps: bool  # Or else along the path from a switch to its recovery.


@dataclass(frozen=True)
class Details:
    metrics: Metrics
    verdicts: dict[Verdict, str]  # One per window, with its words.
    command: str
    curves: dict[int, Line]  # Of the tasks that were evaluated, counted from 1.
    probes: dict[str, Probe]


def details_of(
    run: Run, variant: str, tasks: Tasks, tolerance: float | None, lines: LineStore
) -> Details:
    """Measure and judge `tasks` of a run, and put all its curves and readings into `lines`."""
    verdicts = judge(run.curves, variant, run.record["diverged_at"], tolerance)
    return Details(
        metrics=measure_run(run, variant, tasks),
        verdicts={
            v: verdict_text(v, run.curves) for v in verdicts if tasks is None or v.task in tasks
        },
        command=command_for(run.record),
        curves=_add_curves(run, lines),
        probes=_add_probes(run, lines),
    )


def _add_curves(run: Run, lines: LineStore) -> dict[int, Line]:
    curves = {}
    for task in range(run.curves.tasks):
        steps, values = run.curves.task(task)
        if len(steps):
            curves[task + 1] = lines.add(steps, values)
    return curves


def _add_probes(run: Run, lines: LineStore) -> dict[str, Probe]:
    probes = {}
    for name, series in probe_series(run.probes).items():
        x, y = np.array(sorted(series.points.items())).T
        probes[name] = Probe(lines.add(x, y), series.panel.over_steps)
    return probes
