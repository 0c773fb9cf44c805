"""Intervals, tests and censored times, as functions of plain arrays. The unit is always a run."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special, stats

from stability_gap.errors import InputError

RESAMPLES = 2000
# With fewer values, resamples of near-equal ones make an interval many times too long.
_MIN_FOR_BOOTSTRAP = 8
_ROUNDING = 1e-9  # Of the size of the values.


class Interval(NamedTuple):
    """An end is NaN where it is unknown, and infinite where censoring leaves that side open."""

    mean: float
    low: float
    high: float
    n: int


def bootstrap_interval(values: ArrayLike, confidence: float = 0.95) -> Interval:
    """Compute the mean of one value per run, with an interval that allows for skewed values.

    It is never shorter than Student's. From eight values on, it is a symmetric bootstrap-t interval
    with seeded resampling. With fewer, Willink's correction extends it on the side of the skew.

    Args:
        values: One number per run. NaN is left out.
        confidence: The share of such intervals that hold the true mean.

    Returns:
        A named tuple `(mean, low, high, n)`. The ends are NaN unless two of the values differ.

    Example:
        >>> found = bootstrap_interval([4.8, 5.0, 5.2])
        >>> round(found.low, 2), round(found.high, 2), found.n
        (4.5, 5.5, 3)
    """
    sample = np.asarray(values, float)
    if sample.ndim != 1 or np.isinf(sample).any():
        raise InputError("The values must be one finite number per run.")
    if not 0 < confidence < 1:
        raise InputError(f"confidence must lie between 0 and 1, not {confidence}.")
    sample = sample[~np.isnan(sample)]
    found = symmetric_interval(sample, _ROUNDING * np.abs(sample).max(initial=0), confidence)
    if math.isnan(found.low) or not 3 <= found.n < _MIN_FOR_BOOTSTRAP:
        return found
    low, high = _willink_ends(sample, confidence)
    return found._replace(low=min(found.low, low), high=max(found.high, high))


def symmetric_interval(values: ArrayLike, tie: float = 1e-9, confidence: float = 0.95) -> Interval:
    """Return the interval that matches `p_value`, which paired differences get.

    Values within `tie` of each other say nothing about their spread, and give no ends.
    """
    sample = np.sort(np.asarray(values, float))
    n = len(sample)
    mean = float(sample.mean()) if n else math.nan
    if n < 2 or np.ptp(sample) <= tie:
        return Interval(mean, math.nan, math.nan, n)
    resampled = float(np.quantile(_resampled_t(sample), confidence))
    margin = max(_t_quantile(n, confidence), resampled) * _standard_error(sample)
    return Interval(mean, mean - margin, mean + margin, n)


def _t_quantile(n: int, confidence: float) -> float:
    return float(special.stdtrit(n - 1, (1 + confidence) / 2))


def _willink_ends(sample: NDArray[np.float64], confidence: float) -> tuple[float, float]:
    """Return Student's ends, moved by the cubic transformation that takes the skew out of t."""
    n = len(sample)
    mean = float(sample.mean())
    standardised = (sample - mean) / sample.std(ddof=1)
    skewness = n * float((standardised**3).sum()) / ((n - 1) * (n - 2))
    a = skewness / (6 * math.sqrt(n))

    def end(t: float) -> float:
        root = math.cbrt(1 + 6 * a * (t - a))
        # This is (root - 1) / 2a, in a form that holds for a = 0 too.
        return mean - 3 * (t - a) / (root**2 + root + 1) * _standard_error(sample)

    return end(_t_quantile(n, confidence)), end(-_t_quantile(n, confidence))


def _standard_error(sample: NDArray[np.float64]) -> float:
    # SciPy's `sem` and `ttest_1samp` take half a millisecond a call, and a report makes thousands.
    return float(sample.std(ddof=1)) / math.sqrt(len(sample))


def _resampled_t(sample: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the sizes of the t statistic over resamples, or just 0 where they say nothing."""
    if len(sample) < _MIN_FOR_BOOTSTRAP:
        return np.zeros(1)

    def size(resample: NDArray[np.float64], axis: int) -> NDArray[np.float64]:
        error = resample.std(axis, ddof=1) / math.sqrt(len(sample))
        return np.abs(resample.mean(axis)) / np.maximum(error, 1e-12)

    centred = (np.sort(sample) - sample.mean()) / np.ptp(sample)
    batch = max(1, 10**6 // len(sample))
    sizes = stats.bootstrap(
        (centred,), size, n_resamples=RESAMPLES, batch=batch, method="percentile", rng=0
    ).bootstrap_distribution
    return sizes[sizes < 1e6]  # A resample of tied values has no t statistic.


def p_value(differences: ArrayLike, tie: float = 1e-9) -> float:
    """Test for a mean difference of 0, by the larger of the t test's p and the bootstrap-t's.

    It is below 0.05 only if `symmetric_interval` excludes 0. NaN below two pairs. Values within
    `tie` of each other count as equal.
    """
    sample = np.asarray(differences, float)
    if len(sample) < 2:
        return math.nan
    if np.ptp(sample) <= tie:  # Without spread there is no t, but the sign test holds.
        return 1.0 if abs(sample[0]) <= tie else 2 * 0.5 ** len(sample)
    t = abs(sample.mean()) / _standard_error(sample)
    return max(float(2 * stats.t.sf(t, len(sample) - 1)), float(np.mean(_resampled_t(sample) >= t)))


def holm(p_values: ArrayLike) -> NDArray[np.float64]:
    """Holm's adjusted p-values. NaN stays NaN, and does not count as a test."""
    p = np.asarray(p_values, float)
    order = np.argsort(p)[: np.isfinite(p).sum()]
    adjusted = np.full(len(p), np.nan)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted


def median_recovery(times: Sequence[float], recovered: Sequence[bool]) -> float:
    """Return the Kaplan-Meier median, or infinity if half are not known to recover.

    A window that never recovered is censored: its recovery lies somewhere past its time.
    """
    if not len(times):
        return math.nan
    if not any(recovered):
        return math.inf
    data = stats.CensoredData.right_censored(times, ~np.asarray(recovered, bool))
    survival = stats.ecdf(data).sf
    reached = survival.quantiles[survival.probabilities <= 0.5 + 1e-12]
    return float(reached[0]) if len(reached) else math.inf
