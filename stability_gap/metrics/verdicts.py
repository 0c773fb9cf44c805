"""Decide for each window whether its fall is more than jitter, and what became of it.

docs/verdicts.md gives the rule. Curves are oriented here, so that higher is better.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from stability_gap.metrics.curves import Curves, Steps, Values
from stability_gap.metrics.definitions import compute_metrics
from stability_gap.metrics.jitter import Jitter, fit_jitter, noise_alone
from stability_gap.metrics.sums import has_stopped, last_tenth
from stability_gap.metrics.windows import FIRST_TIME, SPAN, Window, find_window, smooth

Kind = Literal["no gap", "recovered", "partly recovered", "forgetting", "too few", "broken"]
FALLS = ("recovered", "partly recovered", "forgetting")  # The kinds that exceed jitter.
ALPHA = 0.05  # The chance of a false alarm in a window.
FEWEST = 6  # Evaluations from which jitter is estimated.
EARLY = 20  # Steps after a switch in which a plunge is likeliest.
_ROUNDING = 1e-6  # Of a float32, relative to its size and with room to spare.


@dataclass(frozen=True)
class Verdict:
    """The facts about one window. Sizes are positive where the score got worse, or else NaN."""

    task: int  # Counted from 1, as is `during`.
    during: int
    switch: int
    kind: Kind = "too few"
    depth: float = math.nan
    threshold: float = math.nan  # The depth that jitter and earlier drift explain.
    recovery_step: int | None = None
    lasting: float = math.nan  # From the baseline to the level at which the window ends.
    lasting_threshold: float = math.nan  # How much of that jitter explains.
    spacing: int | None = None  # The most steps between evaluations soon after the switch.


def judge(curves: Curves, variant: str = "equations", diverged_at: int | None = None) -> list[Verdict]:
    """Return a verdict for each window, in the order of `Metrics.windows`."""
    verdicts = []
    for (old, new), gap in compute_metrics(curves, variant).windows.items():
        switch, end = curves.bounds[new - 1 : new + 1]
        verdict = Verdict(old, new, switch, depth=gap.depth)
        if (diverged_at is not None and diverged_at <= end) or _breaks_off(curves, old - 1, end):
            verdicts.append(replace(verdict, kind="broken"))
        else:
            verdicts.append(_judge_window(verdict, curves, variant))
    return verdicts


def _early_spacing(steps: Steps, switch: int, end: int) -> int:
    """Return the longest pause between evaluations that begins within `EARLY` steps of a switch."""
    marks = np.concatenate([[switch], steps[(steps > switch) & (steps < end)], [end]])
    return int(np.diff(marks)[marks[:-1] < switch + EARLY].max())


def _breaks_off(curves: Curves, task: int, end: int) -> bool:
    """Say whether a task's values end before step `end`, by more rows than they ever skip."""
    rows = np.flatnonzero(~np.isnan(curves.values[:, task]))
    last = int(np.searchsorted(curves.steps, end, side="right")) - 1
    if last == len(curves.steps) - 1 and np.isnan(curves.values[last]).all():
        last -= 1  # An empty last row only marks where a logged run ends.
    return bool(last - rows[-1] >= np.diff(rows).max(initial=1))


def _judge_window(verdict: Verdict, curves: Curves, variant: str) -> Verdict:
    steps, values = curves.oriented(verdict.task - 1)
    previous, switch, end = curves.bounds[verdict.during - 2 : verdict.during + 1]
    spacing = _early_spacing(steps, switch, end)
    verdict = replace(verdict, spacing=spacing)
    if (found := find_window(steps, switch, end, variant)) is None or has_stopped(steps, end):
        return verdict
    window, rows = found
    before, inside = rows[: window.before], rows[window.before :]
    falls = values[before].mean() - values[inside]
    bottom = int(falls.argmax())
    jitter = _calm_jitter(steps, values, (previous, switch, end), inside[bottom])
    if jitter is None:
        return verdict

    rounding = _ROUNDING * abs(float(values[before].mean()))
    chance = ALPHA / len(falls)  # Bonferroni's correction, for the worst of many values.
    lags = steps[inside] - steps[before[0]]
    drift = max(-jitter.slope, 0) * lags
    limits = jitter.limit(chance, (len(before), 1), lags) + drift + rounding
    beyond = falls > limits
    deepest = np.where(beyond, falls, -np.inf).argmax() if beyond.any() else bottom

    final = _final_falls(window, falls, bottom)
    verdict = replace(
        verdict,
        threshold=float(limits[deepest]),
        lasting=float(final.mean()),
        lasting_threshold=float(jitter.limit(ALPHA, (len(before), len(final))) + rounding),
    )
    if not beyond.any():
        has_history = _before_switch(steps, previous, switch).sum() >= FEWEST
        noise_limit = noise_alone(values[rows]).limit(chance, (len(before), 1)) + rounding
        if not has_history and falls[bottom] > noise_limit:
            # What passed for wander after the switch may be the fall itself.
            return replace(verdict, threshold=math.nan, lasting_threshold=math.nan)
        return replace(verdict, kind="no gap" if spacing <= SPAN else "too few")
    if verdict.lasting <= verdict.lasting_threshold:
        time = _recovery_time(window, falls, bottom, max(verdict.lasting, 0) + rounding)
        return replace(verdict, kind="recovered", recovery_step=switch + time)
    regained = verdict.depth - verdict.lasting
    partly = regained > jitter.limit(chance, (len(final), 1)) + rounding
    return replace(verdict, kind="partly recovered" if partly else "forgetting")


def _before_switch(steps: Steps, previous: int, switch: int) -> NDArray[np.bool_]:
    return (steps >= (previous + switch) / 2) & (steps <= switch)


def _calm_jitter(
    steps: Steps, values: Values, bounds: tuple[int, int, int], bottom: int
) -> Jitter | None:
    """Fit the last half of the phase before the switch or, failing that, of the window."""
    previous, switch, end = bounds
    calm = _before_switch(steps, previous, switch)
    if calm.sum() >= FEWEST:
        return fit_jitter(steps[calm], values[calm])
    calm = (steps >= (switch + end) / 2) & (steps <= end)
    calm[bottom] = False  # A plunge must not pass for its own jitter.
    if calm.sum() >= FEWEST:
        # A trend after the switch may be its effect, and so excuses nothing.
        return replace(fit_jitter(steps[calm], values[calm]), slope=0.0)
    return None


def _final_falls(window: Window, falls: Values, bottom: int) -> Values:
    """Return the falls in the window's last tenth, but none from before its `bottom`."""
    first = FIRST_TIME[window.variant]
    start, _ = last_tenth(first, first + window.length - 1)
    row = min(int(np.searchsorted(window.times, start)), len(falls) - 1)
    return falls[max(row, bottom) :]


def _recovery_time(window: Window, falls: Values, bottom: int, level: float) -> int:
    """Return when the smoothed fall is first down to `level` after its `bottom`, as for TBP."""
    smoothed = smooth(window.times - FIRST_TIME[window.variant], falls, window.length)
    back = window.times[(smoothed <= level) & (window.times > window.times[bottom])]
    return int(back[0] if len(back) else window.times[-1])
