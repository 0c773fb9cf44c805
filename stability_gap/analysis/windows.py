"""The gap within one window: one old task's curve while one later task trains.

docs/metrics.md gives the equations. Time is counted in steps from the switch, never in rows.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Steps = NDArray[np.int64]
Values = NDArray[np.float64]

TIE = 1e-9  # Accuracies often tie exactly; their means then differ only by rounding.
SPAN = 5  # Steps under the smoothing, and in the baseline.
# The thesis's script evaluates before each update, so its phases start and end one step earlier.
FIRST_TIME = {"thesis": 0, "equations": 1}


@dataclass(frozen=True)
class Gap:
    """All NaN, and `recovered` None, for a window that was not evaluated enough."""

    base: float = math.nan
    lowest: float = math.nan  # The lowest raw value.
    time_of_minimum: float = math.nan
    TBP: float = math.nan
    GD: float = math.nan
    DS: float = math.nan
    RS: float = math.nan
    recovered: bool | None = None


def smooth(offsets: Steps, raw: Values, length: int) -> Values:
    """The mean of the values within two steps of each, mirrored at 0 and `length` − 1."""
    around = (offsets[:, None] + np.arange(SPAN) - SPAN // 2) % (2 * length)
    around = np.minimum(around, 2 * length - 1 - around)
    if len(offsets) == length:
        return raw[around].sum(1) / SPAN
    rows = np.searchsorted(offsets, around).clip(max=len(offsets) - 1)
    known = offsets[rows] == around
    return (raw[rows] * known).sum(1) / known.sum(1)


def measure_window(steps: Steps, values: Values, switch: int, end: int, variant: str) -> Gap:
    """The gap in one task's curve while the task that starts at `switch` trains until `end`."""
    first, length = FIRST_TIME[variant], end - switch
    early, start, stop = np.searchsorted(steps, np.array([switch - SPAN, switch, end]) + first)
    times, raw = steps[start:stop] - switch, values[start:stop]
    inside = ((times > 0) & (times < length - 1)).any()
    if start == 0 or not (inside or len(times) == length):
        return Gap()
    base = float(values[min(early, start - 1) : start].mean())
    s = smooth(times - first, raw, length)

    low = int((s <= s.min() + TIE).argmax())
    back = np.flatnonzero(s[low:] >= base - TIE)
    m, last = int(times[low]), first + length - 1
    r = int(times[low + back[0]]) if len(back) else last
    x = m + 1 - first  # Steps from the baseline to the minimum.
    e = min(2 * x, last)
    until = min(e, r)
    run = x if variant == "thesis" and e <= r else until - m
    return Gap(
        base=base,
        lowest=float(raw.min()),
        time_of_minimum=m,
        TBP=r,
        GD=_snap(base - (raw[low] if variant == "thesis" else s[low])),
        DS=_snap(s[low] - base) / x,
        RS=_snap(np.interp(until, times, s) - s[low]) / run if run else math.nan,
        recovered=bool(len(back)),
    )


def _snap(difference: float) -> float:
    return 0.0 if abs(difference) <= TIE else float(difference)
