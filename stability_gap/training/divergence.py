"""When a run counts as diverged."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_BLOW_UP = 10
_RECOVERED = 0.9
_TAIL = 10
_NEAR_CHANCE = 0.1  # Of the way from the commonest class's share to 100%.


def diverged_at(
    losses: NDArray[np.floating], weights_finite: bool, trust_loss: bool = True
) -> int | None:
    """Return the step at which training broke down, or None.

    It did if a loss or a final weight is not finite, or if the loss passed ten times its first
    value and its last ten values average over 0.9 of the first: such a network ends with huge or
    dead units, and guesses. A spike that training recovers from is no divergence. A healthy run's
    loss can grow as much if it has a penalty or starts from trained weights, so without
    `trust_loss` its size says nothing.
    """
    first, broken = losses[0], ~np.isfinite(losses)
    blown = broken | (losses > _BLOW_UP * abs(first))
    if broken.any() or not weights_finite:
        return int(blown.argmax()) if blown.any() else len(losses)
    if trust_loss and blown.any() and losses[-_TAIL:].mean(dtype=float) > _RECOVERED * first:
        return int(blown.argmax())
    return None


def guesses(accuracy: NDArray[np.floating], labels: Sequence[NDArray[np.integer]]) -> bool:
    """Say whether each task's accuracy is near what naming its commonest class would give."""
    chance = np.array([100 * np.bincount(task).max() / len(task) for task in labels])
    return bool((accuracy <= chance + _NEAR_CHANCE * (100 - chance)).all())
