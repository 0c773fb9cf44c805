"""Decide for each window whether its fall is more than jitter, and what that means for the run.

docs/verdicts.md gives the rule. Curves are oriented here, so that higher is better.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from stability_gap.errors import InputError
from stability_gap.metrics.controls import control_values
from stability_gap.metrics.curves import Curves, Steps, Values
from stability_gap.metrics.definitions import check_variant, tie_of
from stability_gap.metrics.jitter import Jitter, fit_jitter, student_quantile
from stability_gap.metrics.scores import ACCURACY, Score
from stability_gap.metrics.sums import has_stopped, last_tenth
from stability_gap.metrics.windows import FIRST_TIME, SPAN, Window, find_window, smooth, snap

Kind = Literal[
    "no gap", "recovered", "partly recovered", "forgetting", "undecided", "too few", "broken"
]
Finding = Literal[
    "gap and forgetting", "gap", "forgetting", "worse", "broken", "too few", "undecided", "no gap"
]
FALLS = ("recovered", "partly recovered", "forgetting")  # The kinds that exceed jitter.
ALPHA = 0.05  # The chance of a false alarm in a run.
FEWEST = 6  # Evaluations from which jitter is estimated.
EARLY = 20  # Steps after a switch and its ramp, up to which a gap is likeliest.
TOLERANCE_POINTS = 3.0  # What "no gap" must rule out by default: points of an accuracy,
TOLERANCE_SHARE = 0.05  # and this share of any other score's baseline.

_OWN_PHASES_SHARE = 0.1  # Of ALPHA, for tasks that get worse while they themselves train.
_HEAVY_TAIL_DOF = 4  # A single value may be a chance spike, so it is held against these tails.
_MEDIAN_COUNT = 3.5  # A median of 5 normal values varies like a mean of so many.
_LEAST_REGAINED = 0.25  # The share of its depth that a fall must win back to be a gap.
_LARGEST_EXAMPLE = 2.5  # Points. A larger change is not taken for a single test example.
_ROUNDING = 1e-6  # Of a float32, relative to its size and with room to spare.


@dataclass(frozen=True)
class Verdict:
    """The facts about one window. Sizes are positive where the score got worse, or else NaN."""

    task: int  # Counted from 1, as is `during`.
    during: int
    switch: int
    kind: Kind = "too few"
    depth: float = math.nan
    threshold: float = math.nan  # What a found fall exceeds. Otherwise, the depth ruled out.
    recovery_step: int | None = None
    lasting: float = math.nan  # From the baseline to the level at which the window ends.
    lasting_threshold: float = math.nan  # How much of that jitter explains.
    spacing: int | None = None  # The most steps between evaluations soon after the switch.
    steady: bool = False  # Whether the fall exceeds jitter, but a steady drift explains it.
    tolerance: float = math.nan  # The depth that "no gap" must rule out.
    against_control: bool = False  # Whether the sizes are those of the run less its control.


def judge(
    curves: Curves,
    variant: str = "equations",
    diverged_at: int | None = None,
    tolerance: float | None = None,
    control: Curves | None = None,
) -> list[Verdict]:
    """Return a verdict for each window, in the order of `Metrics.windows`.

    After those comes one for each task that ends worse than it began while it was itself in
    training, since a test set that was listed as the new task may well be an old skill.
    With a `control`, the paired difference is judged instead, for the old tasks that both have,
    from the switch on at which the control gets no new data.
    """
    check_variant(variant)
    check_tolerance(tolerance)
    paired = None if control is None else control_values(curves, control)
    evaluated = ~np.isnan(curves.values if paired is None else paired).all(axis=0)
    judges = [
        _TaskJudge(curves, task, variant, diverged_at, tolerance, paired)
        for task in np.flatnonzero(evaluated).tolist()
    ]
    judges = [task_judge for task_judge in judges if len(task_judge.steps)]

    windows = [(old, new) for old in judges for new in curves.later_tasks(old.task)]
    if control is not None and control.plan.control_from:
        windows = [(old, new) for old, new in windows if new >= control.plan.control_from]
    chance = ALPHA * (1 - _OWN_PHASES_SHARE) / max(len(windows), 1)
    verdicts = [old.judge(new, chance) for old, new in windows]
    if control is not None:
        return verdicts

    trained = [task_judge for task_judge in judges if task_judge.task >= curves.past_tasks]
    for task_judge in trained:
        verdict = task_judge.judge(task_judge.task, ALPHA * _OWN_PHASES_SHARE / len(trained))
        if _ends_worse(verdict):
            verdicts.append(verdict)
    return verdicts


def conclude(verdicts: Iterable[Verdict]) -> Finding | None:
    """Return what a run's verdicts come to, or None if it has none. Every output goes by this."""
    verdicts = list(verdicts)
    kinds = {verdict.kind for verdict in verdicts}
    has_gap = bool(kinds & {"recovered", "partly recovered"})
    has_forgetting = bool(kinds & {"partly recovered", "forgetting"})
    holds: dict[Finding, bool] = {
        "gap and forgetting": has_gap and has_forgetting,
        "gap": has_gap,
        "forgetting": has_forgetting,
        "worse": any(verdict.steady for verdict in verdicts),
        "broken": "broken" in kinds,
        "too few": "too few" in kinds,
        "undecided": "undecided" in kinds,
        "no gap": "no gap" in kinds,
    }
    return next((finding for finding, is_true in holds.items() if is_true), None)


def check_tolerance(tolerance: object) -> None:
    if tolerance is None:
        return
    if isinstance(tolerance, bool) or not isinstance(tolerance, Real):
        raise InputError(f"tolerance must be a number in the score's unit, not {tolerance!r}.")
    if not 0 < float(tolerance) < math.inf:
        raise InputError(f"tolerance must be finite and above 0, not {tolerance}.")


def _ends_worse(verdict: Verdict) -> bool:
    if verdict.lasting <= verdict.lasting_threshold:
        return False
    return verdict.kind in FALLS or verdict.steady or verdict.lasting > verdict.tolerance


class _Scan(NamedTuple):
    """A window's single values and medians of 5, each as a fall with its two limits."""

    falls: Values
    jitter_limits: Values
    drift_limits: Values  # What jitter and drift explain together.


class _TaskJudge:
    """Judge one task's curve, phase by phase, at a cost in proportion to each phase's values."""

    def __init__(
        self,
        curves: Curves,
        task: int,
        variant: str,
        diverged_at: int | None,
        tolerance: float | None,
        paired: Values | None,
    ) -> None:
        self.task = task
        self.steps, self._scores = curves.oriented(task)
        self.values = self._scores  # What is judged.
        self._is_paired = paired is not None
        if paired is not None:
            controls = curves.score.sign * paired[np.searchsorted(curves.steps, self.steps), task]
            known = ~np.isnan(controls)
            self.steps = self.steps[known]
            self._scores = self._scores[known]
            self.values = self._scores - controls[known]
        self._bounds = curves.bounds
        self._ramp = curves.plan.ramp
        self._score = curves.score
        self._variant = variant
        self._tie = tie_of(curves)
        self._tolerance = tolerance
        self._broken_from = min(
            _step_of_break(curves, task), math.inf if diverged_at is None else diverged_at
        )
        self._example = _weight_of_one_example(self._scores, curves.score)

    def judge(self, during: int, chance: float) -> Verdict:
        """Judge the phase of task `during`, with this `chance` of a false alarm."""
        switch, end = self._bounds[during : during + 2]
        is_broken = self._broken_from <= end
        kind: Kind = "broken" if is_broken else "too few"
        verdict = Verdict(self.task + 1, during + 1, switch, kind, against_control=self._is_paired)
        if not is_broken:
            verdict = replace(verdict, spacing=self._early_spacing(switch, end))
        found = find_window(self.steps, switch, end, self._variant)
        if found is None:
            return verdict
        window, rows = found
        baseline = self.values[rows[: window.before]]
        inside = rows[window.before :]
        falls = baseline.mean() - self.values[inside]
        bottom = int(falls.argmax())
        verdict = replace(verdict, depth=snap(falls[bottom], self._tie))
        if is_broken or has_stopped(self.steps, end):
            return verdict

        level = abs(float(self._scores[rows[: window.before]].mean()))
        verdict = replace(
            verdict,
            lasting=snap(_final_falls(window, falls).mean(), self._tie),
            tolerance=self._tolerance or default_tolerance(self._score, level),
        )
        jitter = self._calm_jitter(during, inside[bottom])
        if jitter is None:
            return verdict
        lags = self.steps[inside] - self.steps[rows[0]]
        rounding = _ROUNDING * level
        return _decide(verdict, window, baseline, falls, lags, jitter, chance, rounding, self._ramp)

    def _early_spacing(self, switch: int, end: int) -> int:
        """Return the longest pause between evaluations that begins while a gap is likeliest."""
        first, stop = np.searchsorted(self.steps, [switch + 1, end])
        marks = np.concatenate([[switch], self.steps[first:stop], [end]])
        return int(np.diff(marks)[marks[:-1] < switch + self._ramp + EARLY].max())

    def _calm_jitter(self, during: int, bottom_row: int) -> Jitter | None:
        """Fit the last half of the phase before the switch or, failing that, half of the window.

        A run and its control may be identical up to the switch, so their difference shows its
        jitter only late in the window. A ramp may put a gap there, so for a ramped run without a
        control the calmer half counts.
        """
        switch, end = self._bounds[during : during + 2]
        _, before = self._halves(self._bounds[max(during - 1, 0)], switch)
        if _are_spread(self.steps[before]) and not self._is_paired:
            return self._fit(before)
        # A plunge must not pass for its own jitter, and nor must a brief gap within a ramp.
        reach = min(self._ramp // 10, EARLY // 2)
        bottom = self.steps[bottom_row]
        first, last = (
            rows[np.abs(self.steps[rows] - bottom) > reach] for rows in self._halves(switch, end)
        )
        if len(last) < FEWEST:
            return None
        jitter = self._fit(last)
        if self._is_paired:
            return self._paired_jitter(jitter, switch, end)
        if self._ramp and len(first) >= FEWEST:
            return min(jitter, self._fit(first), key=lambda half: half.variance((1, 1)))
        return jitter

    def _fit(self, rows: Steps) -> Jitter:
        return fit_jitter(self.steps[rows], self.values[rows], self._example)

    def _paired_jitter(self, fitted: Jitter, switch: int, end: int) -> Jitter:
        """Limit the wander of a difference by its control's, and allow for no drift.

        A recovery that still bends the difference passes for wander. Two runs that are unrelated
        differ by twice the variance of one, or by as much more as the noise shows.
        """
        fitted = replace(fitted, drift=0.0, drift_variance=0.0)
        rows = slice(*np.searchsorted(self.steps, [switch, end + 1]))
        control = fit_jitter(
            self.steps[rows], self._scores[rows] - self.values[rows], self._example
        )
        if not control.wander or not control.noise:
            return fitted
        wander = control.wander * max(2, fitted.noise / control.noise)
        limited = replace(fitted, wander=wander, span=control.span)
        return min(fitted, limited, key=lambda jitter: jitter.variance((1, 1), end - switch))

    def _halves(self, start: int, end: int) -> tuple[Steps, Steps]:
        """Return the rows of the first and of the last half of the steps from `start` to `end`."""
        edges = np.searchsorted(self.steps, [start, math.ceil((start + end) / 2), end + 1])
        return np.arange(edges[0], edges[1]), np.arange(edges[1], edges[2])


def _are_spread(steps: Steps) -> bool:
    """Say whether evaluations lie in enough tenths of their stretch to show its wander.

    A line runs through a cluster and one distant value, however far the curve strays between them.
    """
    return len(steps) >= FEWEST and int(np.count_nonzero(np.histogram(steps, 10)[0])) >= FEWEST


def _decide(
    verdict: Verdict,
    window: Window,
    baseline: Values,
    falls: Values,
    lags: Steps,
    jitter: Jitter,
    chance: float,
    rounding: float,
    ramp: int,
) -> Verdict:
    """Give a window that has a baseline and a known jitter its kind and its thresholds."""

    def limit(risk: float, count: int, lag: int = 0) -> float:
        spread = math.sqrt(jitter.variance((window.before, count), lag))
        return float(student_quantile(risk, jitter.dof)) * spread + rounding

    final_count = len(_final_falls(window, falls))
    verdict = replace(verdict, lasting_threshold=limit(chance, final_count))
    # A spike among the baseline's values must neither make a fall nor hide one.
    median_excess = float(np.median(baseline) - baseline.mean())
    scan = _scan(window, falls + min(median_excess, 0) - rounding, lags, jitter, chance, ramp)
    beyond = scan.falls > scan.drift_limits

    if not beyond.any():
        upper_bound = verdict.depth + max(median_excess, 0) + limit(ALPHA, 1)
        ruled_out = max(upper_bound, jitter.example)  # A test set shows nothing finer.
        has_fallen = (scan.falls > scan.jitter_limits).any()
        ends_worse = verdict.lasting > limit(chance, final_count, int(lags[-1]))
        steady = jitter.drift > 0 and bool(has_fallen or ends_worse)
        verdict = replace(verdict, threshold=ruled_out, steady=steady)
        if not steady and (verdict.spacing or 0) > SPAN:
            return verdict
        is_small = not steady and ruled_out <= verdict.tolerance
        return replace(verdict, kind="no gap" if is_small else "undecided")

    verdict = replace(verdict, threshold=float(scan.drift_limits[beyond].min()) + rounding)
    if verdict.lasting <= min(verdict.lasting_threshold, verdict.depth / 2):
        time = _recovery_time(window, falls, max(verdict.lasting, 0) + rounding)
        return replace(verdict, kind="recovered", recovery_step=verdict.switch + time)
    has_risen = (scan.falls - verdict.lasting > scan.jitter_limits).any()
    has_regained = verdict.depth - verdict.lasting >= _LEAST_REGAINED * verdict.depth
    return replace(verdict, kind="partly recovered" if has_risen and has_regained else "forgetting")


def _scan(
    window: Window, falls: Values, lags: Steps, jitter: Jitter, chance: float, ramp: int
) -> _Scan:
    """Share out the `chance` among the single values and the medians, and find their limits."""
    times = window.times + 1 - FIRST_TIME[window.variant]
    single_chances = chance / 3 * _time_shares(times, ramp + EARLY / SPAN)
    quantiles = student_quantile(single_chances, min(jitter.dof, _HEAVY_TAIL_DOF))
    variances = jitter.variance((window.before, 1), lags)
    if len(falls) >= SPAN:
        medians = np.sort(sliding_window_view(falls, SPAN))[:, SPAN // 2]
        middles = slice(SPAN // 2, -(SPAN // 2))
        median_chances = chance * 2 / 3 * _time_shares(times[middles], ramp + EARLY)
        median_variances = jitter.variance((window.before, _MEDIAN_COUNT), lags[middles])
        falls = np.concatenate([falls, medians])
        quantiles = np.concatenate([quantiles, student_quantile(median_chances, jitter.dof)])
        variances = np.concatenate([variances, median_variances])
        lags = np.concatenate([lags, lags[middles]])
    drift_variances = variances + jitter.drift_variance * lags.astype(float) ** 2
    jitter_limits = quantiles * np.sqrt(variances)
    drift_limits = quantiles * np.sqrt(drift_variances) + jitter.drift * lags
    return _Scan(
        falls, jitter_limits.clip(min=jitter.example), drift_limits.clip(min=jitter.example)
    )


def _time_shares(times: Steps, half_time: float) -> Values:
    """Split 1 among evaluations so that those within `half_time` steps of the switch get half."""
    left = half_time / (half_time + np.concatenate([[0], times]))
    return -np.diff(left) / (1 - left[-1])


def default_tolerance(score: Score, level: float) -> float:
    """Return the depth that "no gap" must rule out, for a score of the size `level`."""
    return TOLERANCE_POINTS if score == ACCURACY else TOLERANCE_SHARE * level


def _weight_of_one_example(values: Values, score: Score) -> float:
    """Take the smallest change of a percentage for one test example. Other scores have none."""
    changes = np.abs(np.diff(values))
    changes = changes[(changes > _ROUNDING * 100) & (changes <= _LARGEST_EXAMPLE)]
    return float(changes.min()) if score.unit == "%" and len(changes) else 0.0


def _step_of_break(curves: Curves, task: int) -> float:
    """Return the step by which a task's values have stopped for more rows than they ever skip."""
    rows = np.flatnonzero(~np.isnan(curves.values[:, task]))
    missed_row = rows[-1] + np.diff(rows).max(initial=1)
    # An empty last row only marks where a logged run ends.
    filled_rows = len(curves.steps) - bool(np.isnan(curves.values[-1]).all())
    return float(curves.steps[missed_row]) if missed_row < filled_rows else math.inf


def _final_falls(window: Window, falls: Values) -> Values:
    """Return the falls in the window's last tenth, but none from before its bottom."""
    first = FIRST_TIME[window.variant]
    start, _ = last_tenth(first, first + window.length - 1)
    row = min(int(np.searchsorted(window.times, start)), len(falls) - 1)
    return falls[max(row, int(falls.argmax())) :]


def _recovery_time(window: Window, falls: Values, level: float) -> int:
    """Return when the smoothed fall is first down to `level` after its bottom, as for TBP."""
    smoothed = smooth(window.times - FIRST_TIME[window.variant], falls, window.length)
    back = window.times[(smoothed <= level) & (window.times > window.times[falls.argmax()])]
    return int(back[0] if len(back) else window.times[-1])
