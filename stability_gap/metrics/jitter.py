"""How far a curve strays when no task changes. docs/verdicts.md gives the argument."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from stability_gap.metrics.curves import Steps, Values

# About the line fitted to it, a random walk of L steps has 1/15 of the variance of its L-step move.
_RANDOM_WALK = 15
_FEWEST_PAIRS = 4  # Of neighbours, from which noise is estimated.
_SPIKE_CHANCE = 0.001  # That a stretch of normal jitter loses a value as a spike.
_DRIFT_CHANCE = 0.025  # That a level stretch seems to drift downwards.


@dataclass(frozen=True)
class Jitter:
    """A calm stretch of a curve, as a line with noise and wander about it."""

    noise: float  # The variance that is new at each evaluation.
    wander: float  # The variance that neighbouring evaluations share.
    span: int  # The stretch's length in steps.
    dof: int  # The degrees of freedom of the two variances.
    drift: float  # The fall per step if the line clearly falls, and otherwise 0.
    drift_variance: float
    example: float  # The weight of one test example, or 0.

    def variance(self, counts: tuple[float, float], lags: Steps | int = 0) -> Any:
        """Return the variance of the difference between two means of `counts` evaluations.

        Averaging shrinks noise, but not wander, which may go on growing like a random walk over
        the `lags`, the steps between the two means.
        """
        noise = self.noise * (1 / counts[0] + 1 / counts[1])
        return noise + self.wander * np.maximum(2, _RANDOM_WALK * lags / self.span)


def fit_jitter(steps: Steps, values: Values, example: float = 0.0) -> Jitter:
    """Fit a line to at least six evaluations, and split the variance about the line.

    One spike is left out, so that it cannot pass for the jitter of all values. A count
    of right answers is skewed near 100%, and may not vary at all, so half the weight of one test
    `example` is added to the noise's standard deviation.
    """
    slope, residuals = _fit_line(steps, values)
    others = np.arange(len(steps)) != np.abs(residuals).argmax()
    other_slope, other_residuals = _fit_line(steps[others], values[others])
    other_squares = other_residuals @ other_residuals
    spike_square = residuals @ residuals - other_squares
    spike_dof = len(steps) - 3
    spike_limit = student_quantile(_SPIKE_CHANCE / 2 / len(steps), spike_dof)
    if spike_square > spike_limit**2 * other_squares / spike_dof:
        steps = steps[others]
        slope = other_slope
        residuals = other_residuals

    dof = len(steps) - 2
    variance = float(residuals @ residuals) / dof
    halved_squares = np.diff(residuals) ** 2 / 2
    # Between distant evaluations, wander passes for noise. The closest pairs tell the two apart,
    # but may be few, so noise may be up to twice what they show.
    pauses = np.diff(steps)
    closest = halved_squares[pauses <= np.sort(pauses)[_FEWEST_PAIRS - 1]]
    noise = min(float(halved_squares.mean()), 2 * float(closest.mean()), variance)
    slope_variance = variance / float(steps.var()) / len(steps)
    is_falling = -slope > student_quantile(_DRIFT_CHANCE, dof) * math.sqrt(slope_variance)
    return Jitter(
        noise=(math.sqrt(noise) + example / 2) ** 2,
        wander=variance - noise,
        span=int(steps[-1] - steps[0]),
        dof=dof,
        drift=-slope if is_falling else 0.0,
        drift_variance=slope_variance if is_falling else 0.0,
        example=example,
    )


def student_quantile(chance: Any, dof: int) -> Any:
    """Return what Student's t exceeds with this `chance`."""
    from scipy.special import stdtrit  # Commands that give no verdict start faster without SciPy.

    return -stdtrit(dof, chance)


def _fit_line(steps: Steps, values: Values) -> tuple[float, Values]:
    """Return the slope of the least-squares line, and the residuals."""
    times = steps - steps.mean()
    heights = values - values.mean()
    slope = float(times @ heights / (times @ times))
    return slope, heights - slope * times
