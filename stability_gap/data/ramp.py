"""A gradual switch: the newest task's examples arrive over the first updates of that task."""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.intp]


class Ramp:
    """Replace each new example that has not arrived yet by a random one of the previous task.

    By the task's update k, counted from 1, the share k / `steps` of its examples has arrived. An
    example that has arrived stays, so a buffer can replay all that has been trained on.

    Args:
        previous: The training examples of the task before.
        newest: Those of the task that is switched to.
        steps: The first update at which all have arrived.
        rng: Draws the order of arrival, and the replacements.
    """

    def __init__(self, previous: Sized, newest: Sized, steps: int, rng: np.random.Generator):
        self._previous = previous
        self._newest = newest
        self._rng = rng
        self._arrival = rng.permutation(len(newest)) * steps // len(newest)  # Counted from 0.
        self.was_used = False

    def mix(
        self, tasks: Sequence[Any], rows: Sequence[Rows], step: int
    ) -> tuple[list[Any], list[Rows], Rows] | None:
        """Apply the ramp to the rows of each task, for the update after `step` within the task.

        Returns:
            None if nothing is replaced. Otherwise the tasks, with the previous one among them,
            their rows, and for each example the place in the given rows that it stands for.
        """
        if tasks[-1] is not self._newest:
            return None
        self.was_used = True
        new = rows[-1]
        has_arrived = self._arrival[new] <= step
        if has_arrived.all():
            return None
        replacements = self._rng.integers(len(self._previous), size=len(new[~has_arrived]))
        old_tasks = list(tasks[:-1])
        old_rows = list(rows[:-1])
        old_count = sum(map(len, old_rows))
        if old_tasks and old_tasks[-1] is self._previous:
            old_rows[-1] = np.concatenate([old_rows[-1], replacements])
        else:
            old_tasks.append(self._previous)
            old_rows.append(replacements)
        order = np.r_[:old_count, old_count + np.argsort(has_arrived, kind="stable")]
        return [*old_tasks, self._newest], [*old_rows, new[has_arrived]], order
