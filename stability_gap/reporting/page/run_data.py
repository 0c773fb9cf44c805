"""What the page keeps of each run, and how it is compressed. assets/unpack.js decompresses it."""

import base64
import json
import zlib
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from stability_gap.analysis.filters import Tasks
from stability_gap.config.overrides import command_for
from stability_gap.errors import InputError
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.definitions import Metrics
from stability_gap.metrics.verdicts import Verdict, judge
from stability_gap.reporting.guard import describe_guard
from stability_gap.reporting.probe_panels import GUARD, probe_series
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
    guard: dict[str, Line]  # The steps of each kind of intervention.
    guard_text: str
    is_control: bool
    # If the run has a control: that one's curves, the run's less those, and the verdicts on these.
    control: dict[int, Line] = field(default_factory=dict)
    difference: dict[int, Line] = field(default_factory=dict)
    paired_verdicts: dict[Verdict, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    """How the page measures its runs, and where it keeps their lines."""

    variant: str
    tasks: Tasks
    tolerance: float | None
    lines: LineStore = field(default_factory=LineStore)

    def verdicts(self, run: Run, control: Curves | None = None) -> dict[Verdict, str]:
        judged = judge(run.curves, self.variant, run.record["diverged_at"], self.tolerance, control)
        chosen = (verdict for verdict in judged if self.tasks is None or verdict.task in self.tasks)
        return {verdict: verdict_text(verdict, run.curves) for verdict in chosen}

    def details(self, run: Run) -> Details:
        """Measure and judge a run, and put all its curves and readings into `lines`."""
        guard = run.record.get("guard")
        interventions = run.probes.get(GUARD, {})
        return Details(
            metrics=measure_run(run, self.variant, self.tasks),
            verdicts=self.verdicts(run),
            command=command_for(run.record),
            curves=_add_curves(run, self.lines),
            probes={
                name: Probe(_add_points(series.points, self.lines), series.panel.over_steps)
                for name, series in probe_series(run.probes, run.curves.score).items()
            },
            guard={kind: _add_points(points, self.lines) for kind, points in interventions.items()},
            guard_text=describe_guard(guard, run.curves.score) if guard else "",
            is_control=run.curves.plan.control_from is not None,
        )


def _add_curves(run: Run, lines: LineStore) -> dict[int, Line]:
    curves = {}
    for task in range(run.curves.tasks):
        steps, values = run.curves.task(task)
        if len(steps):
            curves[task + 1] = lines.add(steps, values)
    return curves


def _add_points(points: dict[float, float], lines: LineStore) -> Line:
    return lines.add(*np.array(sorted(points.items())).T)
