"""A budget for the gap, and what counts as a breach of it.

An old task breaches its budget when its score is worse than its baseline by more than the budget,
or is not finite. The baseline is that of `depth`, taken anew at each switch. So a run is within its
budget exactly if no window's `depth` is above it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stability_gap.errors import InputError, printable, suggest
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.scores import Score
from stability_gap.metrics.sums import has_stopped
from stability_gap.metrics.windows import TIE, baseline_rows

# One number for every old task, or a number for some tasks, by name or counted from 1.
Budget = float | Mapping[int | str, float]


@dataclass(frozen=True)
class Breach:
    """An evaluation at which an old task was worse than its budget allows."""

    task: int  # Counted from 1.
    name: str | None
    step: int
    drop: float  # From the baseline, positive where worse. NaN if the score was not finite.
    budget: float
    score: Score

    def record(self) -> dict[str, Any]:
        """Return what JSON keeps of it."""
        return {key: value for key, value in vars(self).items() if key != "score"}

    def __str__(self) -> str:
        task = printable(self.name or f"Task {self.task}")
        unit = f" {self.score.difference_unit}".rstrip()
        change = f"is {self.drop:.4g}{unit} worse than before the switch"
        if not math.isfinite(self.drop):
            change = "is not finite"
        return (
            f"{task} breaks its budget of {self.budget:g}{unit}: "
            f"at step {self.step}, its {self.score.name} {change}."
        )


def check_budget(budget: Budget, names: Sequence[str | None] | None = None) -> None:
    """Raise `InputError` for a bad budget. With all tasks' `names`, check its keys too."""
    limits: list[object] = list(budget.values()) if isinstance(budget, Mapping) else []
    for limit in limits or [budget]:
        if isinstance(limit, bool) or not isinstance(limit, Real) or not 0 <= float(limit) < np.inf:
            raise InputError(f"A budget is a number from 0 on, in the score's unit, not {limit!r}.")
    if names is not None and len(names) == 1:
        raise InputError("A budget is for old tasks, and this run has only one task.")
    if names is not None and isinstance(budget, Mapping):
        old_tasks = [*range(1, len(names)), *filter(None, names[:-1])]
        for key in budget:
            if key not in old_tasks:
                advice = suggest(str(key), map(str, old_tasks))
                raise InputError(f"The budget names {key!r}, which is no old task. {advice}")


def budget_of(budget: Budget, task: int, name: str | None) -> float | None:
    """Return the budget of a task, counted from 1, or None if it has none."""
    if not isinstance(budget, Mapping):
        return budget
    return budget[name] if name is not None and name in budget else budget.get(task)


def baseline_at(switch: int, steps: ArrayLike, values: ArrayLike) -> float:
    """Return a task's level before a switch, from its evaluations. NaN if there is none by then."""
    rows = baseline_rows(np.asarray(steps), switch, "equations")
    return float(np.asarray(values)[rows].mean()) if len(rows) else math.nan


def is_breach(value: float, baseline: float, budget: float, score: Score) -> bool:
    """Say whether `value` is not finite, or worse than `baseline` by more than `budget`."""
    drop = score.sign * (baseline - value)
    return not math.isfinite(value) or drop > budget + TIE * abs(baseline)


def find_breaches(curves: Curves, budget: Budget, diverged_at: int | None = None) -> list[Breach]:
    """Return the worst evaluation of each window that breaks its budget.

    Raises `InputError` if the curves cannot show whether a budget was kept.
    """
    check_budget(budget, curves.names)
    score = curves.score
    breaches = []
    for task, name in enumerate(curves.names[:-1]):
        limit = budget_of(budget, task + 1, name)
        if limit is None:
            continue
        steps, values = curves.task(task)
        for during in curves.later_tasks(task):
            switch, end = curves.bounds[during : during + 2]
            if diverged_at is not None and diverged_at <= end:
                breaches.append(Breach(task + 1, name, diverged_at, math.nan, limit, score))
                break
            baseline = baseline_at(switch, steps, values)
            inside = np.flatnonzero((steps > switch) & (steps <= end))
            if math.isnan(baseline) or not len(inside):
                raise InputError(
                    f"{curves.label(task)} was not evaluated before and after the switch at step "
                    f"{switch}, so its budget cannot be checked. Give the budget by task."
                )
            worst = inside[(score.sign * values[inside]).argmin()]
            if is_breach(values[worst], baseline, limit, score):
                drop = float(score.sign * (baseline - values[worst]))
                breaches.append(Breach(task + 1, name, int(steps[worst]), drop, limit, score))
            elif has_stopped(steps, end):
                raise InputError(
                    f"{curves.label(task)} is not evaluated from step {steps[inside[-1]]} to "
                    f"{end}, so its budget cannot be checked."
                )
    return breaches
