"""Find the step from which a loss, or another score, was logged as NaN or as infinite."""

import numpy as np

from stability_gap.errors import InputError
from stability_gap.logs.series import Choices, Points, Tasks
from stability_gap.metrics.curves import Steps
from stability_gap.metrics.scores import ACCURACY

NANS = ("diverged", "missing")


def diverged_at(title: str, logged: Tasks, counted: Tasks, choices: Choices) -> int | None:
    """Return the first step at which a task's value is not finite, and note each such task.

    `counted` has the points of `logged`, in the same order, with their steps as counts of updates.
    """
    found = []
    for name, points in logged.items():
        broken = _broken(points, counted[name].steps, choices)
        if broken is None or not len(broken.steps):
            continue
        step, value = int(broken.steps[0]), broken.values[0]
        what = f"'{name}' is {value} at step {step}"
        if choices.measured == ACCURACY:
            raise InputError(f"{what}, which is no accuracy. Check --columns and --score.")
        advice = "; if nan only marks a step without an evaluation, give --nan missing"
        choices.notes.append(
            f"{title}: {what}, so the run diverged; its values that are not finite "
            f"({len(broken.steps)}) are left out{advice if np.isnan(value) else ''}"
        )
        found.append(step)
    return min(found, default=None)


def _broken(points: Points, counted: Steps, choices: Choices) -> Points | None:
    """Return the values that show a divergence, with their steps counted like their neighbours'."""
    if (broken := points.not_finite) is None:
        return None
    before = np.searchsorted(points.records, broken.records, side="right") - 1
    near = before.clip(min=0)
    distance = broken.steps - points.steps[near]
    restarted = (before >= 0) & (distance < 0) & (choices.repeats is None)  # As for a new task.
    steps = counted[near] + np.where(restarted, np.maximum(broken.steps, 1), distance)
    shows = np.isinf(broken.values)
    if choices.measured != ACCURACY and choices.nan != "missing":
        shows |= before >= 0  # Before a task's first value, NaN says that it has not begun.
    if choices.repeats == "last":  # A restart may have done those steps again.
        last_index = {step: index for index, step in enumerate(counted.tolist())}
        shows &= np.array([last_index.get(step, -1) for step in steps.tolist()]) <= before
    return Points(steps, broken.values, broken.records).take(shows)
