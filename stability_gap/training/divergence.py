"""When a run counts as diverged."""

import numpy as np
from numpy.typing import NDArray

_BLOW_UP = 10
_RECOVERED = 0.9
_TAIL = 10


def diverged_at(losses: NDArray[np.floating], weights_finite: bool) -> int | None:
    """The step at which training broke down, or None.

    It did if a loss or a final weight is not finite, or if the loss passed ten times its first
    value and its last ten values average over 0.9 of the first: such a network ends with huge or
    dead units, and guesses. A spike that training recovers from is no divergence.
    """
    broken = ~np.isfinite(losses)
    blown = broken | (losses > _BLOW_UP * losses[0])
    if broken.any() or not weights_finite:
        return int(blown.argmax()) if blown.any() else len(losses)
    if blown.any() and losses[-_TAIL:].mean(dtype=float) > _RECOVERED * losses[0]:
        return int(blown.argmax())
    return None
