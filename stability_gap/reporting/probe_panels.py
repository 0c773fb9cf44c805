"""Sort the probes' readings into panels, each with one unit."""

import re
from dataclasses import dataclass

from stability_gap.metrics.scores import Score
from stability_gap.runs.csv_files import Readings

PATH_AXIS_LABEL = "Share of the way from the switch to the recovery"
GUARD = "guard"  # The probe whose series say at which steps the guard stepped in, and how.
INTERVENTIONS = ("steered", "shortened", "undone")
LEARNING_RATE = "Learning rate"
_TITLES = {
    "loss": "Test loss",
    "classes": "Accuracy per class (%)",
    "update": "Length of the update",
    "angles": "Angle (degrees)",
    "sharpness": "Sharpness",
    "path": "Old tasks on the line ({unit})",
    "learning rate": LEARNING_RATE,
}
_STEP_SIZE = "effective step size"


@dataclass(frozen=True)
class ProbePanel:
    title: str
    lines: dict[str, dict[float, float]]
    logarithmic: bool = False
    over_steps: bool = True


@dataclass(frozen=True)
class ProbeSeries:
    panel: ProbePanel
    points: dict[float, float]


def probe_series(readings: Readings, score: Score) -> dict[str, ProbeSeries]:
    """Return each line of each panel, under a name that it has in the other runs too."""
    named = {}
    for panel in probe_panels(readings, score):
        for line, points in panel.lines.items():
            # A path ends at another step in each run, so it goes by its start.
            name = re.sub(r"^(step \d+) to .*", r"\1 on", line)
            title = panel.title if panel.title == LEARNING_RATE else f"{panel.title}: {name}"
            named[title] = ProbeSeries(panel, points)
    return named


def probe_panels(readings: Readings, score: Score) -> list[ProbePanel]:
    """Sort the readings into panels, those over the steps first. The guard's are left out."""
    panels = []
    for probe, lines in readings.items():
        if probe == GUARD:
            continue
        title = _TITLES[probe].format(unit=score.unit) if probe in _TITLES else probe
        rest = {name: points for name, points in lines.items() if name != _STEP_SIZE}
        logarithmic = probe in ("loss", "update")
        panels.append(ProbePanel(title, rest, logarithmic, probe != "path"))
        if _STEP_SIZE in lines:
            panels.append(
                ProbePanel("Effective step size", {"all layers": lines[_STEP_SIZE]}, True)
            )
    return sorted((panel for panel in panels if panel.lines), key=lambda p: not p.over_steps)
