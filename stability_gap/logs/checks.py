"""Refuse curves that contradict how they were read. Their values never choose a reading."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from stability_gap.errors import InputError
from stability_gap.logs.series import Choices, Unsettled, listing
from stability_gap.logs.tasks import columns_flag, parse
from stability_gap.metrics.curves import Curves, Values
from stability_gap.metrics.scores import ACCURACY

_LOWEST_BEST_ACCURACY = 15  # Percent. Losses lie below it.
_CLEARLY = 10  # Points of accuracy. For other scores, percent of a typical value.


def check_score(series: Sequence[str], curves: Curves, unit: str, choices: Choices) -> None:
    """Refuse curves that neither their names nor a flag call the score, if they may be another."""
    score = curves.score
    names = [parse(name, score) for name in series]
    vouched_for = (choices.score or choices.unit) if score == ACCURACY else choices.columns
    if vouched_for or all(name.states_score for name in names):
        return
    values = curves.values[:, : len(names)]
    trained = range(curves.past_tasks, len(names))
    gains = [gain for task in trained if (gain := _gain_in_training(curves, task)) is not None]
    improve = min(gains[1:] or gains or [0]) > 0.05  # The first may be learned between evaluations.
    start_one_by_one = len(set(np.isnan(values).argmin(axis=0))) == len(names) > 1
    have_any_names = any(name.number is None and name.rest for name in names)
    if score == ACCURACY and np.nanmax(values, axis=0).min() < _LOWEST_BEST_ACCURACY:
        doubt = f"one of them never reaches {_LOWEST_BEST_ACCURACY}%"
    elif unit == "fraction" and curves.past_tasks:
        doubt = "a pretrained model's losses can lie below 1 too"
    elif min(gains, default=0) < -0.1:
        doubt = "one of them gets worse while its task trains"
    elif have_any_names and not (choices.columns or start_one_by_one or improve):
        doubt = "they are not seen to improve while their tasks train"
    else:
        choices.notes.append(f"{listing(series)} count as the {score.name}; --score changes that")
        return
    message = f"nothing says that {listing(series)} hold the {score.name}, and {doubt}."
    if score == ACCURACY:
        columns = [] if choices.columns or not have_any_names else columns_flag(series)
        readings = [[*columns, "--score", name] for name in ("accuracy", "loss")]
        raise Unsettled(f"{message} Say what they are:", readings)
    raise Unsettled(f"{message} Correct --score, or confirm it:", [columns_flag(series)])


def _gain_in_training(curves: Curves, task: int) -> float | None:
    """Return how much better a task is late in its training than before, as a share of that."""
    start, end = curves.bounds[task : task + 2]
    known = ~np.isnan(curves.values[:, task]) & (curves.steps <= end)
    first = max(np.count_nonzero(curves.steps[known] <= start) - 1, 0)
    values = curves.values[known, task][first:]
    if len(values) < 2:
        return None
    late = np.median(values[len(values) // 2 :])
    return curves.score.sign * (late - values[0]) / (abs(values[0]) or curves.magnitude)


def check_orientation(curves: Curves, choices: Choices) -> None:
    """Refuse a task matrix whose tasks are better before their training than after it."""
    matrix = curves.score.sign * curves.values[curves.steps > 0]
    if choices.rows or curves.tasks == 1 or matrix.shape != (curves.tasks, curves.tasks):
        return
    before = matrix[np.triu_indices(curves.tasks, 1)].mean()
    after = matrix[np.tril_indices(curves.tasks, -1)].mean()
    if before > after + 1.5 * _clear_difference(curves):
        raise InputError(
            "its tasks are better before their training than after it, as if it were transposed. "
            "Give --rows tasks if each row is a task, or --rows steps if each is an evaluation."
        )


def check_order(series: Sequence[str], curves: Curves, settled: bool, choices: Choices) -> None:
    """Object if the tasks gain clearly more in each other's phases than in their own.

    That is refused unless a flag, the tasks' numbers or their starts have `settled` the order.
    """
    # A log may show a task's gain from its switch on, or from the evaluation before.
    tables = [_gains_by_phase(curves, len(series), early) for early in (1, 0)]
    _, order = linear_sum_assignment(tables[-1].T, maximize=True)
    benefit = min(gains[order].trace() - gains.trace() for gains in tables)
    # After a switch at 0, nothing else tells the old task from the new one.
    if benefit > (0 if curves.past_tasks and not settled else _clear_difference(curves)):
        learned = [series[task] for task in order]
        doubt = f"by when they are learned, the tasks' order is {listing(learned)}"
        if not settled:
            raise Unsettled(
                f"{doubt}, unlike in the file. List them in order:", [columns_flag(learned)]
            )
        choices.notes.append(f"{doubt}; --columns sets it")
    elif not settled:
        choices.notes.append(
            f"neither their names nor their starts order the tasks {listing(series)}, so they are "
            "taken as the file has them; --columns changes that"
        )


def _clear_difference(curves: Curves) -> float:
    return _CLEARLY if curves.score == ACCURACY else _CLEARLY / 100 * curves.magnitude


def _gains_by_phase(curves: Curves, count: int, early: int) -> Values:
    """Return what each of the first `count` tasks (a row) gains while each of them trains."""
    bounds = np.array(curves.bounds[: count + 1]) - early
    ends = np.where(np.arange(count) < curves.past_tasks, 1, bounds[1:])  # The past has step 0.
    gains = np.empty((count, count))
    for task in range(count):
        known = ~np.isnan(curves.values[:, task])
        steps = curves.steps[known]
        values = curves.score.sign * curves.values[known, task]
        at_bounds = (np.searchsorted(steps, bounds, side="right") - 1).clip(min=0)
        gains[task] = np.diff(values[at_bounds])
        gains[task, :task][steps[0] >= ends[:task]] = -np.inf  # Not evaluated by then.
    return gains
