"""What the page keeps of each run."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stability_gap.analysis.filters import Tasks
from stability_gap.config.overrides import command_for
from stability_gap.metrics.definitions import Metrics
from stability_gap.reporting.page.packing import Line, LineStore
from stability_gap.reporting.panels import probe_series
from stability_gap.reporting.verdicts import verdict_records
from stability_gap.runs.measuring import measure_run
from stability_gap.runs.store import Run


@dataclass(frozen=True)
class Probe:
    line: Line
    over_steps: bool  # Or else along the path from a switch to its recovery.


@dataclass(frozen=True)
class Details:
    metrics: Metrics
    verdicts: list[dict[str, Any]]  # One per window, as docs/verdicts.md describes them.
    command: str
    curves: dict[int, Line]  # Of the tasks that were evaluated, counted from 1.
    probes: dict[str, Probe]


def details_of(
    run: Run, variant: str, tasks: Tasks, tolerance: float | None, lines: LineStore
) -> Details:
    """Measure and judge `tasks` of a run, and put all its curves and readings into `lines`."""
    verdicts = verdict_records(run.curves, variant, run.record["diverged_at"], tolerance)
    return Details(
        metrics=measure_run(run, variant, tasks),
        verdicts=[verdict for verdict in verdicts if tasks is None or verdict["task"] in tasks],
        command=command_for(run.record),
        curves=_curves(run, lines),
        probes=_probes(run, lines),
    )


def _curves(run: Run, lines: LineStore) -> dict[int, Line]:
    curves = {}
    for task in range(run.curves.tasks):
        steps, values = run.curves.task(task)
        if len(steps):
            curves[task + 1] = lines.add(steps, values)
    return curves


def _probes(run: Run, lines: LineStore) -> dict[str, Probe]:
    probes = {}
    for name, series in probe_series(run.probes).items():
        x, y = np.array(sorted(series.points.items())).T
        probes[name] = Probe(lines.add(x, y), series.panel.over_steps)
    return probes
