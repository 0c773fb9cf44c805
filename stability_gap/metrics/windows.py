"""The gap within one window: one old task's curve while one later task trains.

docs/metrics.md gives the equations. Time is counted in steps from the switch, never in rows.
Higher values are better here: a loss comes in with its sign turned.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stability_gap.metrics.curves import Steps, Values
from stability_gap.metrics.sums import has_stopped, last_tenth, mean_over_steps, sum_below

TIE = 1e-9  # Accuracies often tie exactly; their means then differ only by rounding.
SPAN = 5  # Steps under the smoothing, and in the baseline.
# The thesis's script evaluates before each update, so its phases start and end one step earlier.
FIRST_TIME = {"equations": 1, "thesis": 0}


@dataclass(frozen=True)
class Gap:
    """All NaN, and `recovered` None, for a window that was not evaluated enough."""

    base: float = math.nan
    lowest: float = math.nan  # The worst raw value, which for a loss is the highest.
    time_of_minimum: float = math.nan
    TBP: float = math.nan
    GD: float = math.nan
    DS: float = math.nan
    RS: float = math.nan
    recovered: bool | None = None
    depth: float = math.nan
    rel_depth: float = math.nan
    area: float = math.nan

    def metric(self, name: str) -> float:
        """Return a metric by the name that users know, such as `rel-depth`."""
        return getattr(self, name.replace("-", "_"))

    def with_sign(self, sign: int) -> "Gap":
        """Turn the two levels of an oriented curve back into the score's own values."""
        return replace(self, base=sign * self.base, lowest=sign * self.lowest)


def snap(difference: float, tie: float) -> float:
    """Return 0 for a difference that is only rounding."""
    return 0.0 if abs(difference) <= tie else float(difference)


def smooth(offsets: Steps, raw: Values, length: int) -> Values:
    """Average the values within two steps of each, mirrored at 0 and `length` − 1."""

    def mirrored(places: Steps) -> Steps:
        places = places % (2 * length)
        return np.minimum(places, 2 * length - 1 - places)

    if len(offsets) == length:
        padded = raw.take(mirrored(np.arange(length + SPAN - 1) - SPAN // 2), axis=-1)
        total = padded[..., :length].copy()
        for shift in range(1, SPAN):
            total += padded[..., shift : shift + length]
        return total / SPAN
    around = mirrored(offsets[:, None] + np.arange(SPAN) - SPAN // 2)
    rows = np.searchsorted(offsets, around).clip(max=len(offsets) - 1)
    known = offsets[rows] == around
    return (raw[..., rows] * known).sum(-1) / known.sum(-1)


class Window(NamedTuple):
    """When a window was evaluated. Its values are `before` for the baseline, then its own."""

    before: int
    times: Steps
    length: int
    variant: str


class Dips(NamedTuple):
    """What `locate` finds, for each of the curves that it was given."""

    base: Values
    smoothed: Values
    low: Steps  # The index of the minimum.
    GD: Values
    recovery: Steps
    recovered: NDArray[np.bool_]


def is_evaluated(times: Steps, length: int) -> bool:
    """Return whether a phase was evaluated at more `times` than just its two ends."""
    return bool(((times > 0) & (times < length - 1)).any()) or len(times) == length


def baseline_rows(steps: Steps, switch: int, variant: str) -> Steps:
    """Return the rows of the last `SPAN` steps before a switch, or else the last row before it."""
    if switch == 0:  # The baseline is the value before the first update.
        return np.flatnonzero(steps[:1] == 0)
    early, start = np.searchsorted(steps, np.array([switch - SPAN, switch]) + FIRST_TIME[variant])
    return np.arange(max(min(early, start - 1), 0), start)


def find_window(steps: Steps, switch: int, end: int, variant: str) -> tuple[Window, Steps] | None:
    """Find the window and the rows of its values, or None if it was not evaluated enough."""
    length = end - switch
    start, stop = np.searchsorted(steps, np.array([switch, end]) + FIRST_TIME[variant])
    times = steps[start:stop] - switch
    baseline = baseline_rows(steps, switch, variant)
    if not len(baseline) or not is_evaluated(times, length):
        return None
    rows = np.concatenate([baseline, np.arange(start, stop)])
    return Window(len(baseline), times, length, variant), rows


def locate(window: Window, values: Values, tie: float = TIE) -> Dips:
    """Find the minimum and the recovery of each row of `values` [curves, evaluations]."""
    first = FIRST_TIME[window.variant]
    base = values[:, : window.before].mean(1)
    raw = values[:, window.before :]
    s = smooth(window.times - first, raw, window.length)
    low = (s <= s.min(1, keepdims=True) + tie).argmax(1)
    back = (s >= base[:, None] - tie) & (np.arange(s.shape[1]) >= low[:, None])
    recovered = back.any(1)
    recovery = np.where(recovered, window.times[back.argmax(1)], first + window.length - 1)
    bottom = (raw if window.variant == "thesis" else s)[np.arange(len(s)), low]
    return Dips(base, s, low, base - bottom, recovery, recovered)


def measure_window(
    steps: Steps, values: Values, switch: int, end: int, variant: str, tie: float = TIE
) -> Gap:
    """Measure the gap in one task's curve while another trains from `switch` to `end`."""
    found = find_window(steps, switch, end, variant)
    if found is None:
        return Gap()
    window, rows = found
    dips = locate(window, values[None, rows], tie)
    first = FIRST_TIME[variant]
    base = float(dips.base[0])
    smoothed = dips.smoothed[0]
    minimum = smoothed[dips.low[0]]
    time_of_minimum = int(window.times[dips.low[0]])
    recovery = int(dips.recovery[0])

    # RS looks as far past the minimum as the fall took, and stops at recovery or the window's end.
    steps_to_minimum = time_of_minimum + 1 - first
    slope_end = min(2 * steps_to_minimum, first + window.length - 1)
    if variant == "thesis" and slope_end <= recovery:
        slope_steps = steps_to_minimum
    else:
        slope_end = min(slope_end, recovery)
        slope_steps = slope_end - time_of_minimum
    regained = snap(np.interp(slope_end, window.times, smoothed) - minimum, tie)

    lowest = float(values[rows][window.before :].min())
    depth = snap(base - lowest, tie)
    return Gap(
        base=base,
        lowest=lowest,
        time_of_minimum=time_of_minimum,
        TBP=recovery,
        GD=snap(dips.GD[0], tie),
        DS=snap(minimum - base, tie) / steps_to_minimum,
        RS=regained / slope_steps if slope_steps else math.nan,
        recovered=bool(dips.recovered[0]),
        depth=depth,
        rel_depth=depth / abs(base) if base else math.nan,
        area=snap(_area(steps, values, base, switch, end, variant), tie),
    )


def _area(steps: Steps, values: Values, base: float, switch: int, end: int, variant: str) -> float:
    """Sum the shortfall below the baseline, or below the level that the window ends at if lower."""
    if has_stopped(steps, end):
        return math.nan
    first, last = switch + FIRST_TIME[variant], end - 1 + FIRST_TIME[variant]
    # From the last evaluation before the window on. The next window's plunge must not leak in.
    rows = slice(
        max(np.searchsorted(steps, first) - 1, 0), np.searchsorted(steps, end, side="right")
    )
    steps = steps[rows]
    values = values[rows]
    level = min(base, mean_over_steps(steps, values, *last_tenth(first, last)))
    return sum_below(level, steps, values, first, last)
