"""Avalanche, whose clock counts an update only after the plugins have seen it.

What is logged after an iteration has the step k − 1 for update k. What is logged before or after
an epoch or an experience has the true step.
"""

import re
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from stability_gap.errors import InputError
from stability_gap.logs.series import Choices, Log, Points, Tasks, all_steps
from stability_gap.logs.timing import ends_evenly

_NAME = re.compile(r"[/_](train|eval)_phase[/_]")
_OF_TRAINING_BATCHES = re.compile(r"Top\d+_(Running)?Acc_(MB|Epoch)|(Running)?Loss_(MB|Epoch)")


def wrote(tasks: Tasks) -> bool:
    return all(_NAME.search(name) for name in tasks)


def lags(log: Log, tasks: Tasks, choices: Choices) -> dict[str, NDArray[np.bool_]] | None:
    """Return which of each task's points are one step early, or None if the steps are true."""
    steps = all_steps(tasks)
    if steps[0] != 0 or len(steps) < 2 or any(map(_OF_TRAINING_BATCHES.match, tasks)):
        return None
    dense = np.median(np.diff(steps)) == 1
    repeated = np.concatenate([p.steps[1:][np.diff(p.steps) == 0] for p in tasks.values()])
    if len(repeated):  # Periodic evaluation, which adds one before and one after each experience.
        if not (dense or _changes_within_a_step(log, tasks)):
            return None
        boundaries = np.union1d(repeated, steps[-1:])
        return {name: _after_iteration(points, boundaries) for name, points in tasks.items()}
    if dense and log.find("TrainingExperience"):  # W&B, which keeps one value of each step.
        return {name: _after_iteration(points, steps[-1:]) for name, points in tasks.items()}
    tracked = all("train_phase" in name for name in tasks)  # By a plugin, during training.
    if (dense or tracked) and not ends_evenly(tasks, choices):
        return {name: np.ones(len(points.steps), bool) for name, points in tasks.items()}
    return None


def _changes_within_a_step(log: Log, tasks: Tasks) -> bool:
    """Whether one step has two results, so that an update lay between them. A loss shows it too."""
    evaluated = list(tasks.values())
    with suppress(InputError):
        evaluated += [one.read() for one in log.series if one.name.startswith("Loss_Exp/")]
    return any(((np.diff(p.steps) == 0) & (np.diff(p.values) != 0)).any() for p in evaluated)


def _after_iteration(points: Points, boundaries: NDArray[np.int64]) -> NDArray[np.bool_]:
    """At a boundary between experiences, only a value that training goes on from is early."""
    steps = points.steps
    last_of_step = np.r_[steps[1:] != steps[:-1], True]
    inside = ~np.isin(steps, boundaries)
    early = last_of_step & (inside | np.r_[inside[1:], False])
    if len(steps) > 1 and steps[-1] == steps[-2] + 1 and points.values[-1] != points.values[-2]:
        early[-1] = True  # The run was stopped before its final evaluation.
    return early
