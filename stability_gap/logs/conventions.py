"""Turn a log's steps into counts of updates, by the convention of the tool that wrote it."""

from dataclasses import replace
from typing import NamedTuple

from stability_gap.logs import avalanche, callback_keys, lightning, wandb
from stability_gap.logs.series import Choices, Layout, Log, Tasks, all_steps
from stability_gap.logs.timing import ends_evenly
from stability_gap.logs.words import plain

_HINT = "if the value after update k is logged as step k - 1, give --offset 1"


class Counted(NamedTuple):
    """`tasks` with true steps. `offset` was added to the logged ones, or to those that lagged."""

    tasks: Tasks
    layout: Layout
    offset: int


def count_updates(log: Log, tasks: Tasks, choices: Choices) -> Counted:
    """Recognise the tool, and correct its steps. --offset replaces the correction."""
    layout = log.layout
    if avalanche.wrote(tasks):
        layout = Layout.AVALANCHE
    elif lightning.wrote(log, tasks):
        layout = Layout.LIGHTNING
    elif layout == Layout.WANDB and not choices.step_column:
        wandb.check_step(log, tasks, choices)
    if plain(log.step_column or "") in ("epoch", "epochs"):
        choices.notes.append(
            "its steps are epochs, so times are in epochs, and the thesis variant reads ACC and "
            "FORG one epoch before each task's end"
        )
    if choices.offset is not None:
        return _shifted(tasks, layout, choices.offset)
    if callback_keys.wrote(tasks):
        return Counted(tasks, layout, 0)
    if log.counts_tasks:
        return _shifted(tasks, layout, _first_task_offset(log, tasks, choices))
    if layout == Layout.LIGHTNING:
        lags = lightning.lags(log, tasks, choices)
    elif layout == Layout.AVALANCHE:
        lags = avalanche.lags(log, tasks, choices)
    else:
        lags = None
    if lags is None or not any(early.any() for early in lags.values()):
        if _may_lag(layout, tasks, choices):
            choices.notes.append(f"its steps are taken as they are; {_HINT}")
        return Counted(tasks, layout, 0)
    choices.notes.append(
        f"{layout} logs the value after update k as step k - 1, so 1 is added to those steps; "
        "--offset replaces that"
    )
    corrected = {name: replace(p, steps=p.steps + lags[name]) for name, p in tasks.items()}
    return Counted(corrected, layout, 1)


def _shifted(tasks: Tasks, layout: Layout, offset: int) -> Counted:
    shifted = {name: replace(points, steps=points.steps + offset) for name, points in tasks.items()}
    return Counted(shifted, layout, offset)


def _first_task_offset(log: Log, tasks: Tasks, choices: Choices) -> int:
    """Return 1 for a task matrix that numbers the trained tasks from 0."""
    count = len(tasks) if choices.switches is None else len(choices.later_switches) + 1
    steps = all_steps(tasks)
    if log.layout == Layout.AVALANCHE or (steps[0] == 0 and steps[-1] == count - 1):
        return 1
    if steps[0] == 0:
        choices.notes.append("its row 0 counts as before any training; --offset 1 changes that")
    return 0


def _may_lag(layout: Layout, tasks: Tasks, choices: Choices) -> bool:
    """Whether the steps could be one early: they go v − 1, 2v − 1, ..., or the tool can lag."""
    if layout in (Layout.OURS, Layout.TRAINER_STATE):
        return False
    if layout in (Layout.LIGHTNING, Layout.AVALANCHE):
        return True
    steps = all_steps(tasks)
    return len(steps) > 1 and 2 * steps[0] + 1 == steps[1] and not ends_evenly(tasks, choices)
