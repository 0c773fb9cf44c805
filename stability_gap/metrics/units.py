"""Refuse arrays that are, by their own evidence, no accuracies in percent."""

import numpy as np

from stability_gap.errors import InputError
from stability_gap.metrics.curves import Curves, Values

_TYPICAL_LOSS = 8  # Cross-entropies mostly lie below this, and a guess among ten classes above.
_CHANGE = 0.1  # The relative change from which a curve counts as rising or falling.
_OVERRIDE = 'If these are accuracies in percent after all, pass unit="percent".'


def check_percent(curves: Curves) -> None:
    """Raise `InputError` for a loss, for fractions, and for fractions beside percent."""
    if _is_loss(curves):
        raise InputError(
            "These curves look like a loss: they fall while their task trains, or rise for a while "
            f'after a switch. For a loss, pass score="loss". {_OVERRIDE}'
        )
    top = np.nanmax(curves.values, initial=0)
    if 0 < top <= 1:
        raise InputError(f"No accuracy is above 1. Multiply fractions by 100. {_OVERRIDE}")
    for task in range(curves.tasks):
        _, values = curves.task(task)
        # A task that is never learnt mostly has 0, and among many classes all tasks can be near 1.
        if len(values) and values.max() <= 1 and np.median(values) > 0 and top > 5:
            raise InputError(
                f"Task {task + 1} never exceeds 1, while another task reaches {top:g}. "
                f"Multiply fractions by 100. {_OVERRIDE}"
            )


def _is_loss(curves: Curves) -> bool:
    """Say whether curves fall while their task trains and rise afterwards, as a loss does."""
    tasks = []
    for task in range(curves.tasks):
        steps, values = curves.task(task)
        own = steps <= curves.bounds[task + 1]
        if own.any():
            tasks.append((values[own], values[~own]))
    if not tasks or any(_settled(own) > (1 + _CHANGE) * own[0] for own, _ in tasks):
        return False
    if len(tasks) > 1 and all(_falls_steadily(own) for own, _ in tasks):
        return True
    if np.nanmedian(curves.values) >= _TYPICAL_LOSS:
        return False
    return any(_falls(own) or _has_bump(own, later) for own, later in tasks)


def _settled(values: Values) -> float:
    return float(np.median(values[-max(1, len(values) // 4) :]))


def _falls(values: Values) -> bool:
    return bool(_settled(values) < (1 - _CHANGE) * values[0])


def _falls_steadily(values: Values) -> bool:
    if len(values) < 8 or not _falls(values):
        return False
    quarters = [part.mean() for part in np.array_split(values, 4)]
    return bool((np.diff([values[0], *quarters]) < 0).all())


def _has_bump(own: Values, later: Values) -> bool:
    """Return whether an old task's curve leaves its level upwards, and comes back."""
    if not len(later):
        return False
    low, high = sorted((_settled(own), _settled(later)))
    up, down = later.max() - high, low - later.min()
    return bool(up > max(2 * down, _CHANGE / 2 * high))
