"""How far a curve strays when no task changes. docs/verdicts.md gives the argument."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from stability_gap.metrics.curves import Steps, Values

# About the line fitted to it, a random walk of L steps has 1/15 of the variance of its L-step move.
_WALK = 15


@dataclass(frozen=True)
class Jitter:
    """A calm stretch of a curve, as a line with noise and wander about it."""

    slope: float  # Per step.
    noise: float  # The variance that is new at each evaluation.
    wander: float  # The variance that neighbouring evaluations share.
    span: int  # The stretch's length in steps.
    freedom: int  # The degrees of freedom of the variances.

    def limit(self, chance: float, counts: tuple[int, int], lags: Steps | int = 0) -> Any:
        """Return the fall from one mean to another that jitter exceeds with this `chance`.

        The two means are of `counts` evaluations. Averaging shrinks noise, but not wander, which
        may go on growing like a random walk over the `lags`, the steps between them.
        """
        noise = self.noise * (1 / counts[0] + 1 / counts[1])
        wander = self.wander * np.maximum(2, _WALK * lags / self.span)
        return student_quantile(chance, self.freedom) * np.sqrt(noise + wander)


def fit_jitter(steps: Steps, values: Values) -> Jitter:
    """Fit a line to at least three evaluations, and split the variance about it."""
    times, heights = (steps - steps[0]).astype(float), values - values.mean()
    times -= times.mean()
    slope = float(times @ heights / (times @ times))
    residuals = heights - slope * times
    freedom = len(steps) - 2
    variance = float(residuals @ residuals) / freedom
    noise = min(float(np.mean(np.diff(residuals) ** 2)) / 2, variance)
    return Jitter(slope, noise, variance - noise, int(steps[-1] - steps[0]), freedom)


def noise_alone(values: Values) -> Jitter:
    """Estimate noise from the median change between neighbours, which no one event moves."""
    change = float(np.median(np.abs(np.diff(values)))) / NormalDist().inv_cdf(0.75)
    return Jitter(slope=0, noise=change**2 / 2, wander=0, span=1, freedom=len(values) - 1)


def student_quantile(chance: float, freedom: int) -> float:
    """Return what Student's t exceeds with this `chance`, by Wallace's approximation.

    Every run's summary needs it, and importing SciPy's would slow each command down.
    """
    z = -NormalDist().inv_cdf(chance) * (8 * freedom + 3) / (8 * freedom + 1)
    return math.sqrt(freedom * math.expm1(z**2 / freedom))
