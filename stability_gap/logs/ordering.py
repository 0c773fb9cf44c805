"""Put the tasks of a log in the order of their training."""

import numpy as np

from stability_gap.errors import InputError
from stability_gap.logs.families import counts_from_start, listing
from stability_gap.logs.series import Choices, Tasks
from stability_gap.logs.words import last_number, task_number
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.scores import ACCURACY, LOSS

_CLEARLY = 10  # Points of accuracy. Of other scores, percent of a typical value.


def in_order(tasks: Tasks, choices: Choices) -> tuple[Tasks, bool]:
    """Sort by the tasks' numbers, or else by their first steps. Also return if that decided it."""
    keys: list[tuple[int, ...]] = [(n,) for n in map(task_number, tasks) if n is not None]
    if len(keys) < len(tasks):
        numbers = [n for n in map(last_number, tasks) if n is not None]
        if len(numbers) < len(tasks) or not counts_from_start(numbers):
            numbers = [0] * len(tasks)
        starts = [int(points.steps.min()) for points in tasks.values()]
        if choices.past_tasks:  # An old task that lacks its step 0 must not pass for the new one.
            first_switch = min(choices.later_switches, default=np.inf)
            starts = [start if start >= first_switch else 0 for start in starts]
        keys = list(zip(starts, numbers, strict=True))
    key = dict(zip(tasks, keys, strict=True))
    ordered = {name: tasks[name] for name in sorted(tasks, key=lambda name: key[name])}
    return ordered, len(set(keys)) == len(keys)


def check_order(names: list[str], curves: Curves, decided: bool, choices: Choices) -> None:
    """Object if two tasks each gain in the other's phase, and say if the order is a guess."""
    # A log may show a task's gain from its switch on, or from the evaluation before.
    benefit = np.minimum(*(_swap_benefit(curves, len(names), side) for side in (0, 1)))
    first, second = sorted(np.unravel_index(benefit.argmax(), benefit.shape))
    if curves.past_tasks and not decided:  # Nothing else tells the old task from the new one.
        margin = 0.0
    else:
        margin = _CLEARLY * (1 if curves.score == ACCURACY else curves.magnitude / 100)
    if benefit[first, second] > margin:
        doubt = f"by when they are learned, '{names[second]}' comes before '{names[first]}'"
        # Without a task of the past, a loss keeps the file's order and only gets the note.
        if not decided and (curves.score != LOSS or curves.past_tasks):
            raise InputError(
                f"the order of its columns is not that of the tasks: {doubt}. List the tasks in "
                "order with --columns."
            )
        choices.notes.append(f"{doubt}; check their order, which --columns sets")
    elif not decided:
        choices.notes.append(
            f"neither their names nor their starts order the tasks {listing(names)}, so they are "
            "taken as the file has them; --columns changes that"
        )


def _swap_benefit(curves: Curves, count: int, early: int) -> np.ndarray:
    """Return, for each two tasks, how much more they gain in each other's phase than their own."""
    bounds = np.array(curves.bounds[: count + 1]) - early
    ends = np.where(np.arange(count) < curves.past_tasks, 1, bounds[1:])  # The past has step 0.
    gains = np.empty((count, count))
    for task in range(count):
        known = ~np.isnan(curves.values[:, task])
        steps, values = curves.steps[known], curves.score.sign * curves.values[known, task]
        last = np.searchsorted(steps, bounds, side="right") - 1
        gains[task] = np.diff(values[last.clip(min=0)])
        gains[task, :task][steps[0] >= ends[:task]] = -np.inf  # Not evaluated by then.
    own = gains.diagonal()
    return gains + gains.T - own[:, None] - own[None, :]
