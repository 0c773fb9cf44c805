"""Recognise a run that ends near chance. Its gap is small only because it has nothing to lose."""

import math

import numpy as np

from stability_gap.metrics.curves import Curves
from stability_gap.metrics.scores import ACCURACY

_HIGHEST_CHANCE = 60  # Of two classes. A run that starts above it was trained before.


def has_collapsed(curves: Curves, chance: float | None = None) -> bool:
    """Return whether the run ends near `chance`, the accuracy of guessing in percent.

    Where that is unknown, the first task's accuracy before training stands in for it. A run that
    forgets its old tasks but learns the last one has not collapsed. Other scores have no known
    level of chance.
    """
    tasks = [task for task in map(curves.task, range(curves.tasks)) if len(task[0])]
    if not tasks or curves.score != ACCURACY:
        return False
    final = [float(values[-1]) for _, values in tasks]
    if chance is not None:
        # Always answering one class gets a class-incremental task half right, but not the mean.
        guesses = math.fsum(final) / len(final) <= chance + min(chance / 2, 5)
        return guesses or max(final) <= _near(chance)
    if np.isnan(curves.values[:, -1]).all():  # The last task may have been learnt unseen.
        return False
    limit = float(np.nanmax(curves.values)) / 4
    first_steps, first_values = tasks[0]
    is_untrained = first_steps[0] <= 1 and not curves.past_tasks
    if is_untrained and first_values[0] <= _HIGHEST_CHANCE:
        limit = max(limit, _near(float(first_values[0])))
    return max(final) <= limit and final[-1] <= _near(float(tasks[-1][1][0]))


def _near(chance: float) -> float:
    """Return the highest accuracy that is near `chance`: 2.5% for 1%, 25% for 10%, 58% for 50%."""
    return chance + min(1.5 * chance, (100 - chance) / 6)
