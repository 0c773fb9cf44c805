"""What the page's script needs to draw its charts."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.colors import to_hex
from numpy.typing import NDArray

from stability_gap.analysis.comparisons import interval
from stability_gap.analysis.scores import with_direction
from stability_gap.analysis.summary import Summary
from stability_gap.errors import InputError
from stability_gap.metrics.scores import ACCURACY
from stability_gap.reporting import bands
from stability_gap.reporting.panels import ALONG, probe_panels
from stability_gap.runs.store import Run

MOST_VALUES = 30_000_000  # About 160 MB of page, which is as much as a browser takes with ease.


class Lines:
    """Packs curves as base64. Most of them share their steps, which are kept once."""

    def __init__(self) -> None:
        self.steps: dict[str, int] = {}
        self._count = 0

    def pack(self, steps: NDArray[Any], values: NDArray[Any]) -> dict[str, Any]:
        self._count += len(values)
        if self._count > MOST_VALUES:
            raise InputError(
                f"These runs have over {MOST_VALUES:,} values, too many for one page. "
                "Keep fewer with --where."
            )
        x = self.steps.setdefault(_base64(steps, "<f8"), len(self.steps))
        return {"x": x, "y": _base64(values, "<f4")}

    def of_run(self, run: Run) -> dict[str, Any]:
        tasks = [self.pack(*run.curves.task(task)) for task in range(run.curves.tasks)]
        probes = {
            f"{panel.title}: {series}": self.pack(*np.array(list(points.items())).T)
            | ({} if panel.over_steps else {"axis": ALONG})
            for panel in probe_panels(run.probes)
            for series, points in panel.lines.items()
        }
        return {"tasks": tasks, "probes": probes}


def _base64(values: NDArray[Any], kind: str) -> str:
    with np.errstate(over="ignore"):  # A diverging loss can outgrow float32, and is not drawn then.
        return base64.b64encode(values.astype(kind).tobytes()).decode()


def of_score(
    summary: Summary, labels: Sequence[str], runs: Sequence[Sequence[dict[str, Any]]]
) -> dict[str, Any]:
    """Return the charts' data for one score. `runs` holds each configuration's, diverged too."""
    (score,) = summary.scores
    colours = bands.optimizer_colours(summary.groups)
    configurations = [
        {
            "label": label,
            "colour": to_hex(colour),
            "switches": group.setting("bounds")[1:-1],
            "end": group.setting("bounds")[-1],
            "ACC": interval(group, "ACC")[:3],
            "GD": interval(group, "GD")[:3],
            "depth": interval(group, "depth")[:3],
            "runs": own,
        }
        for group, label, colour, own in zip(summary.groups, labels, colours, runs, strict=True)
    ]
    return {
        "title": with_direction(score),
        "label": score.label,
        "final": "Final accuracy, ACC (%)" if score == ACCURACY else f"Final {score.label}",
        "gapUnit": score.difference_unit,
        "higherIsBetter": score.higher_is_better,
        "configurations": configurations,
    }
