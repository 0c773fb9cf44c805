"""Logs whose steps go back: a count that restarts at each task, and steps that were redone."""

from dataclasses import replace

import numpy as np

from stability_gap.errors import InputError
from stability_gap.logs.series import Choices, Points, Tasks, all_steps
from stability_gap.metrics.curves import Steps

REPEATS = ("last", "first")


def chain_phases(tasks: Tasks, choices: Choices) -> Tasks:
    """Make the steps cumulative if each task counts them from 0, as a new trainer does."""
    stretches = {name: _stretches(points.steps) for name, points in tasks.items()}
    longest = max(stretches.values(), key=len)
    switches = choices.later_switches
    stops_short = bool(switches) and all_steps(tasks)[-1] <= switches[-1]
    if stops_short and _are_phases(longest, switches):
        choices.notes.append("its steps restart at each task, and are counted on from --switches")
        chained = {}
        for name, parts in stretches.items():
            starts = (0, *switches)[-len(parts) :]  # A later task is in the last phases only.
            steps = np.concatenate([p + start for p, start in zip(parts, starts, strict=True)])
            chained[name] = replace(tasks[name], steps=steps)
        return chained
    restarts = len(longest) > 1 and all(part[0] <= longest[0][0] for part in longest)
    if restarts and choices.repeats is None and any(map(_clashes, tasks.values())):
        message = (
            f"its steps start again from {longest[1][0]}, in {len(longest)} stretches. If each is "
            "a task, give --switches as totals of updates, or make the steps cumulative."
        )
        if not stops_short and (switches or len(longest) != len(tasks)):
            message += " If the whole run was started again, give --repeats last."
        raise InputError(message)
    return tasks


def _stretches(steps: Steps) -> list[Steps]:
    """Split where the steps go back. One evaluation per task repeats a single step."""
    if (steps == steps[0]).all():
        return np.split(steps, len(steps))
    return np.split(steps, np.flatnonzero(np.diff(steps) < 0) + 1)


def _are_phases(stretches: list[Steps], switches: tuple[int, ...]) -> bool:
    """Whether there is a stretch per task, which ends within one evaluation of its switch."""
    if len(stretches) != len(switches) + 1:
        return False
    for steps, length in zip(stretches, np.diff([0, *switches]), strict=False):
        spacing = np.diff(steps).max(initial=1)
        if not length - spacing <= steps[-1] <= length:
            return False
    return True


def _clashes(points: Points) -> list[tuple[int, float, float]]:
    """Return a step that has two values, with them, or nothing."""
    ordered = points.take(np.argsort(points.steps, kind="stable"))
    steps, values = ordered.steps, ordered.values
    found = np.flatnonzero((steps[1:] == steps[:-1]) & (values[1:] != values[:-1]))
    return [(steps[i], values[i], values[i + 1]) for i in found[:1]]


def once_per_step(name: str, points: Points, choices: Choices) -> Points:
    """Sort the points by step, and keep one for each, by --repeats if they differ."""
    if choices.repeats is None and (clashes := _clashes(points)):
        step, first, second = clashes[0]
        raise InputError(
            f"step {step} is repeated in '{name}', with {first:g} and {second:g}, as after a "
            "restart. Give --repeats last to keep what was logged last, or --repeats first."
        )
    points = points.take(np.argsort(points.steps, kind="stable"))
    new = np.diff(points.steps) > 0
    return points.take(np.r_[True, new] if choices.repeats == "first" else np.r_[new, True])
