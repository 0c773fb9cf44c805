"""Put a log's tasks on one time axis: steps that restart or repeat, the switches, and the end."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from stability_gap.errors import InputError
from stability_gap.logs.series import (
    MAX_CELLS,
    Choices,
    Log,
    Tasks,
    Unsettled,
    all_steps,
    check_size,
    listing,
)
from stability_gap.logs.tasks import columns_flag
from stability_gap.metrics.curves import Curves, Steps

REPEATS = ("last", "first")
TASK_MATRIX_SCALE = 10  # Any length from 2 on leaves a task's inside without an evaluation.


def equally_long(switches: Sequence[int], end: int) -> bool:
    """Whether there are several tasks, all of one length."""
    return len(switches) > 0 and len(set(np.diff([0, *switches, end]))) == 1


def ends_evenly(tasks: Tasks, choices: Choices, missing: int = 0) -> bool:
    """Whether all tasks are equally long, given `missing` more steps at the log's end.

    They start at --switches, or else where their curves do.
    """
    starts = sorted(int(points["step"].min()) for points in tasks.values())
    switches = choices.later_switches if choices.switches else starts[1:]
    return equally_long(switches, all_steps(tasks)[-1] + missing)


def chain_phases(log: Log, tasks: Tasks, choices: Choices) -> Tasks:
    """Make the steps cumulative if each task counts them from 0, as a new trainer does."""
    stretches = {name: _stretches(points["step"].to_numpy()) for name, points in tasks.items()}
    longest = max(stretches.values(), key=len)
    switches = choices.later_switches
    stops_short = bool(switches) and all_steps(tasks)[-1] <= switches[-1]
    if stops_short and _are_phases(longest, switches):
        choices.notes.append("its steps restart at each task, and are counted on from --switches")
        chained = {}
        for name, parts in stretches.items():
            starts = (0, *switches)[-len(parts) :]  # A later task is in the last phases only.
            steps = [part + start for part, start in zip(parts, starts, strict=True)]
            chained[name] = tasks[name].assign(step=np.concatenate(steps))
        return chained
    clashing = [name for name, points in tasks.items() if len(_clashes(points))]
    if clashing and not stops_short:
        _check_no_column_explains(log, clashing[0], tasks[clashing[0]], choices)
    restarts = len(longest) > 1 and all(part[0] <= longest[0][0] for part in longest)
    if restarts and clashing and choices.repeats is None:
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


def _clashes(points: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of the steps that have several different values."""
    distinct = points.drop_duplicates(["step", "value"])
    return distinct[distinct.duplicated("step", keep=False)]


def _check_no_column_explains(
    log: Log, series: str, points: pd.DataFrame, choices: Choices
) -> None:
    """Refuse repeated steps that a table's column tells apart: they are other runs or tasks.

    Such a column has no more labels than a step has rows, which a clock or a score would.
    """
    if log.cells is None:
        return
    steps = points["step"].to_numpy()
    most_rows = points["step"].value_counts().max()
    found = []
    for name, labels in log.cells.loc[points["record"]].items():
        pairs = pd.DataFrame({"step": steps, "label": labels.to_numpy()}).drop_duplicates()
        is_label = labels.nunique() <= most_rows and name != series
        if is_label and len(pairs) > len(set(steps)):
            found.append(str(name))
    # Lightning's and Avalanche's counters differ between the two values that they log at a step.
    found = [name for name in found if name != "epoch"]
    if found and choices.repeats:
        choices.notes.append(f"--repeats leaves out rows that differ in {listing(found)}")
    elif found:
        raise Unsettled(
            f"its steps repeat, in rows that differ in {listing(found)}. Say whether that tells "
            "runs apart, or the evaluated tasks:",
            [
                ["--run-columns", ",".join([*choices.run_columns, *found])],
                *(["--task-column", name] for name in found),
            ],
        )


def once_per_step(name: str, points: pd.DataFrame, choices: Choices) -> pd.DataFrame:
    """Sort the points by step, and keep one for each, by --repeats if they differ."""
    points = points.sort_values("step", kind="stable")
    if choices.repeats is None and len(clashes := _clashes(points)):
        first, second = clashes["value"].iloc[:2]
        raise InputError(
            f"step {clashes['step'].iloc[0]} is repeated in '{name}', with {first:g} and "
            f"{second:g}, as after a restart. Give --repeats last to keep what was logged last, "
            "or --repeats first."
        )
    return points.drop_duplicates("step", keep=choices.repeats or "last")


def to_curves(tasks: Tasks, choices: Choices) -> Curves:
    """Return the tasks as curves. Their points are finite, sorted, and one per step."""
    steps = all_steps(tasks)
    if steps[0] < 0:
        raise InputError(f"it begins at step {steps[0]}. Shift it with --offset.")
    switches = _infer_switches(tasks, choices) if choices.switches is None else choices.switches
    last = int(steps[-1])
    end = last if choices.end is None else choices.end
    if end < last:
        raise InputError(f"it goes on to step {last}, beyond --end {end}.")
    _check_switches(switches, list(tasks), last, choices)
    _check_baselines(tasks, choices)
    if choices.end is None and equally_long(switches[choices.past_tasks :], last + 1):
        end = last + 1
        choices.notes.append(f"the last task counts as ending at step {end}; --end changes that")
    if end == 0:
        raise InputError("it has no step after 0.")
    steps = np.union1d(steps, [end])
    check_size(len(steps) * (len(switches) + 1), MAX_CELLS, "steps times tasks")
    values = np.full((len(steps), len(switches) + 1), np.nan)
    for index, points in enumerate(tasks.values()):
        values[np.searchsorted(steps, points["step"]), index] = points["value"]
    try:
        curves = Curves(steps, values, switches, choices.measured)
    except ValueError as error:  # A damaged record may state any switches.
        raise InputError(f"{error}. Give --switches.") from error
    for index in range(len(tasks)):
        _check_span(curves, index, last, choices)
    return curves


def _spelled(switches: Sequence[int]) -> str:
    return ",".join(map(str, switches))


def _infer_switches(tasks: Tasks, choices: Choices) -> tuple[int, ...]:
    """A task is first evaluated either at its switch, or at the next evaluation after it."""
    steps = all_steps(tasks)
    starts = np.array([points["step"].iloc[0] for points in tasks.values()])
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
            f"the switches cannot be inferred: they may be at {_spelled(at)}, at "
            f"{_spelled(before)} or in between. Give them with --switches."
        )
    found = (fitting or readings)[0]
    choices.notes.append(f"inferred --switches {_spelled(found)} from where each curve starts")
    return found


def _check_switches(switches: Sequence[int], names: list[str], last: int, choices: Choices) -> None:
    """Refuse switches that do not fit the number of curves, or the log's last step."""
    mismatch = (
        f"it has {len(names)} curves, {listing(names)}, but --switches {_spelled(switches)} makes "
        f"{len(switches) + 1} tasks. Correct --switches"
    )
    phases = " If each task's training has a log of its own, give --files phases."
    only_past = len(names) == choices.past_tasks
    if len(names) > len(switches) + 1:
        raise Unsettled(f"{mismatch}, or keep only the tasks in this line:", [columns_flag(names)])
    if len(names) <= len(switches) and not (choices.partial or only_past):
        message = f"{mismatch}, or choose the curves with --columns."
        if choices.past_tasks:
            message += " A switch at 0 is for a task that was trained before the log began."
        message += " If only the first tasks were logged, add --partial."
        raise InputError(message + phases if last <= switches[0] else message)
    if switches and switches[-1] >= last:
        raise InputError(
            f"it ends at step {last}, before an update on the task that --switches starts at "
            f"{switches[-1]}. Switches count updates from the run's start; see --step-column, "
            f"--every and --offset.{phases}"
        )
    if only_past and not choices.partial:
        choices.notes.append("its curves count as the old tasks', and no new task as evaluated")


def _check_baselines(tasks: Tasks, choices: Choices) -> None:
    for name in list(tasks)[: choices.past_tasks]:
        if (start := tasks[name]["step"].iloc[0]) > 0:
            raise InputError(
                f"'{name}' has no value at step 0, and begins at step {start}. After a switch at "
                "0, the value before the first update is the baseline. Log it, as Hugging Face's "
                "eval_on_start=True does, or Lightning's validate() before fit(). If this is no "
                "old task, list the tasks in order with --columns."
            )


def _check_span(curves: Curves, index: int, last: int, choices: Choices) -> None:
    steps, _ = curves.task(index)
    start, end = curves.bounds[index : index + 2]
    if not len(steps) or steps[0] > end:
        raise InputError(
            f"task {index + 1} has no value while it trains, from step {start} to {end}. "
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
