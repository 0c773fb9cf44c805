"""Pair a run's curves with those of its control: the same training without the new data."""

import numpy as np

from stability_gap.errors import InputError
from stability_gap.metrics.curves import Curves, Values


def control_values(curves: Curves, control: Curves) -> Values:
    """Return the control's values at the run's steps, laid out like `curves.values`.

    Only old tasks are paired, since a control's "new task" repeats the old data. The tasks before
    the first switch must be the run's. A later one is left empty unless it is the run's too.
    The control may be longer than the run, evaluated more often, and without any switch.
    """
    if control.score != curves.score:
        raise InputError(
            f"The run measures the {curves.score.label}, and its control the {control.score.label}."
        )
    shared = min(len(curves.switches), len(control.switches))
    if curves.switches[:shared] != control.switches[:shared]:
        raise InputError(
            f"The run switches at the steps {list(curves.switches)}, and its control at "
            f"{list(control.switches)}."
        )
    paired = np.full(curves.values.shape, np.nan)
    _, rows, control_rows = np.intersect1d(curves.steps, control.steps, return_indices=True)
    for task in range(curves.tasks - 1):
        if not len(curves.task(task)[0]):
            continue
        if reason := _why_unlike(curves, control, task):
            if task < max(curves.past_tasks, 1):
                raise InputError(f"{curves.label(task)} cannot be paired: {reason}.")
            continue
        paired[rows, task] = control.values[control_rows, task]
        _check_steps(curves, paired, task)
    return paired


def _why_unlike(curves: Curves, control: Curves, task: int) -> str | None:
    """Say why the control's curve in the place of `task` is not one of that task, or None."""
    own_tasks = control.plan.control_from or control.tasks
    if task >= own_tasks or np.isnan(control.values[:, task]).all():
        return "the control has no curve of its test set"
    if len({curves.names[task], control.names[task]} - {None}) > 1:
        return f"the control has {control.label(task)} in its place"
    known = ~np.isnan(control.values[:, task])
    if task and np.array_equal(control.values[known, task], control.values[known, task - 1]):
        return "the control's curve repeats that of the task before"
    return None


def _check_steps(curves: Curves, paired: Values, task: int) -> None:
    """Refuse a control that lacks an evaluation of `task`, from the last before its switch on."""
    rows = np.flatnonzero(~np.isnan(curves.values[:, task]))
    before = np.count_nonzero(curves.steps[rows] <= curves.bounds[task + 1])
    needed = rows[max(before - 1, 0) :]
    missing = curves.steps[needed[np.isnan(paired[needed, task])]]
    if len(missing):
        raise InputError(
            f"The control has no value of {curves.label(task)} at {len(missing)} of the run's "
            f"steps, first at step {missing[0]}. It must be as long as the run, and be evaluated "
            "at the same steps."
        )
