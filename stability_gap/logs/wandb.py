"""Weights & Biases, whose own step counts the calls of `wandb.log` unless they pass `step=`."""

import numpy as np

from stability_gap.errors import InputError
from stability_gap.logs.series import Choices, Log, Series, Tasks, all_steps
from stability_gap.logs.step_columns import WANDB_STEP
from stability_gap.logs.words import words
from stability_gap.metrics.curves import Steps


def check_step(log: Log, tasks: Tasks, choices: Choices) -> None:
    """Refuse W&B's own step where the log shows that it counts calls, or say that it may."""
    if log.step_column not in (WANDB_STEP, "Step"):
        return
    own, steps = [np.unique(points.steps) for points in tasks.values()], all_steps(tasks)
    overlap = len(own) > 1 and max(one[0] for one in own) < min(one[-1] for one in own)
    advice = "Name the column of updates with --step-column."
    if overlap and sum(map(len, own)) == len(steps):
        raise InputError(
            f"no two tasks share a '{log.step_column}', so it counts the calls of wandb.log and "
            f"not updates. {advice}"
        )
    for series in log.series:
        if series.name not in tasks and _is_slower_counter(series, max(own, key=len)):
            raise InputError(
                f"'{log.step_column}' may count the calls of wandb.log, and '{series.name}' the "
                f"updates. {advice}"
            )
    choices.notes.append(
        f"W&B's '{log.step_column}' counts the calls of wandb.log, unless they passed step=; if "
        "there was not one call per update, name the true steps with --step-column"
    )


def _is_slower_counter(series: Series, evaluations: Steps) -> bool:
    """Whether the series counts up with each evaluation, and clearly slower than W&B's step."""
    if series.name.startswith("_") or "epoch" in words(series.name):
        return False
    try:
        points = series.read()
    except InputError:
        return False
    counts = points.values
    if len(np.unique(counts)) < max(len(evaluations), 10) or (counts % 1).any():
        return False
    return bool((np.diff(counts) >= 0).all() and 1.5 * np.ptp(counts) < np.ptp(points.steps))
