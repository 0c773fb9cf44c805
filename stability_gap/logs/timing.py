"""Put a log's tasks on one time axis, and find its switches where the log shows them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stability_gap.errors import InputError
from stability_gap.logs.series import MAX_CELLS, Choices, Tasks, all_steps, check_size
from stability_gap.metrics.curves import Curves, Steps

TASK_MATRIX_SCALE = 10  # Any length from 2 on leaves a task's inside without an evaluation.


def _text(switches: Sequence[int]) -> str:
    return ",".join(map(str, switches))


def equally_long(switches: Sequence[int], end: int) -> bool:
    """Whether there are several tasks, all of one length."""
    return len(switches) > 0 and len(set(np.diff([0, *switches, end]))) == 1


def ends_evenly(tasks: Tasks, choices: Choices, missing: int = 0) -> bool:
    """Whether all tasks are equally long, given `missing` more steps at the log's end.

    They start at --switches, or else where their curves do.
    """
    starts = sorted(int(points.steps.min()) for points in tasks.values())
    switches = choices.later_switches if choices.switches else starts[1:]
    return equally_long(switches, all_steps(tasks)[-1] + missing)


def _infer(tasks: Tasks, steps: Steps, choices: Choices) -> tuple[int, ...]:
    """A task is first evaluated either at its switch, or at the next evaluation after it."""
    starts = np.array([task.steps[0] for task in tasks.values()])
    if len(tasks) == 1 or (np.diff(starts) <= 0).any():
        cause = "it has one curve" if len(tasks) == 1 else "its tasks do not start one by one"
        raise InputError(
            f"the switches cannot be inferred, since {cause}. Give the steps at which the second "
            "and each later task start, as in --switches 500,1000. If the first task was trained "
            "before the log began, give --switches 0."
        )
    at = tuple(starts[1:].tolist())
    before = tuple(steps[np.searchsorted(steps, at) - 1].tolist())
    # The first task shows the habit: it is evaluated before any update, or only after one.
    readings = (at, before) if starts[0] == 0 else (before, at)
    end = choices.end or steps[-1]
    fitting = [r for r in readings if equally_long(r, end) or equally_long(r, end + 1)]
    dense = starts[0] <= 1 and (np.subtract(at, before) == 1).all()
    if not fitting and not dense:
        raise InputError(
            f"the switches cannot be inferred: they may be at {_text(at)}, at {_text(before)} or "
            "in between. Give them with --switches."
        )
    found = (fitting or readings)[0]
    choices.notes.append(f"inferred --switches {_text(found)} from where each curve starts")
    return found


def _check(switches: Sequence[int], tasks: int, last: int, choices: Choices) -> None:
    only_past = tasks == choices.past_tasks
    if tasks > len(switches) + 1 or (tasks <= len(switches) and not (choices.partial or only_past)):
        message = (
            f"it has {tasks} curves, but --switches {_text(switches)} makes {len(switches) + 1} "
            "tasks. Correct --switches, or choose the curves with --columns."
        )
        if tasks <= len(switches) and choices.past_tasks:
            message += " A switch at 0 is for a task that was trained before the log began."
        if tasks <= len(switches):
            message += " If only the first tasks were logged, add --partial."
        if switches and last <= switches[0]:
            message += " If each task's training has a log of its own, give --files phases."
        raise InputError(message)
    if switches and switches[-1] >= last:
        raise InputError(
            f"it ends at step {last}, before an update on the task that --switches starts at "
            f"{switches[-1]}. Switches count updates from the run's start; see --step-column, "
            "--every and --offset. If each task's training has a log of its own, give --files "
            "phases."
        )
    if only_past and not choices.partial:
        choices.notes.append("its curves count as the old tasks', and no new task as evaluated")


def _check_baselines(tasks: Tasks, choices: Choices) -> None:
    for name, points in list(tasks.items())[: choices.past_tasks]:
        if points.steps[0] > 0:
            raise InputError(
                f"'{name}' has no value at step 0, and begins at step {points.steps[0]}. After a "
                "switch at 0, the value before the first update is the baseline. Log it, as "
                "Hugging Face's eval_on_start=True does, or Lightning's validate() before fit(). "
                "If this is no old task, list the tasks in order with --columns."
            )


def timeline(tasks: Tasks, choices: Choices) -> Curves:
    """Return the tasks as curves. Their points are sorted, and one per step."""
    steps = all_steps(tasks)
    if steps[0] < 0:
        raise InputError(f"it begins at step {steps[0]}. Shift it with --offset.")
    switches = _infer(tasks, steps, choices) if choices.switches is None else choices.switches
    last = int(steps[-1])
    end = last if choices.end is None else choices.end
    if end < last:
        raise InputError(f"it goes on to step {last}, beyond --end {end}.")
    _check(switches, len(tasks), last, choices)
    _check_baselines(tasks, choices)
    if choices.end is None and equally_long(switches[choices.past_tasks :], last + 1):
        end = last + 1
        choices.notes.append(f"the last task counts as ending at step {end}; --end changes that")
    steps = np.union1d(steps, [end])
    check_size(len(steps) * (len(switches) + 1), MAX_CELLS, "steps times tasks")
    values = np.full((len(steps), len(switches) + 1), np.nan)
    for index, task in enumerate(tasks.values()):
        values[np.searchsorted(steps, task.steps), index] = task.values
    if end == 0:
        raise InputError("it has no step after 0.")
    curves = Curves(steps, values, switches, choices.measured)
    for index in range(len(tasks)):
        _check_span(curves, index, last, choices)
    return curves


def _check_span(curves: Curves, index: int, last: int, choices: Choices) -> None:
    steps, _ = curves.task(index)
    own = curves.bounds[index : index + 2]
    if not len(steps) or steps[0] > own[1]:
        raise InputError(
            f"task {index + 1} has no value while it trains, from step {own[0]} to {own[1]}. "
            "Check --switches, and the order of the tasks with --columns."
        )
    if last - steps[-1] > np.diff(steps).max(initial=1):
        choices.notes.append(
            f"task {index + 1} is not evaluated after step {steps[-1]}, "
            "so a later recovery is missed"
        )


def spread_tasks(curves: Curves, choices: Choices) -> tuple[Curves, int]:
    """Lengthen tasks that are each one step long, and return the factor, which is 1 otherwise.

    Such a step is a whole task. Taken as one update, it would count as a measured window, and the
    `thesis` variant would end each task before its training.
    """
    if not curves.has_one_step_per_task:
        return curves, 1
    scale = TASK_MATRIX_SCALE
    choices.notes.append(
        "it has one evaluation per task, which gives ACC and FORG, and no gap metrics; in the plot "
        f"and a stored run, each task counts as {scale} steps"
    )
    switches = tuple(scale * switch for switch in curves.switches)
    return replace(curves, steps=scale * curves.steps, switches=switches), scale
