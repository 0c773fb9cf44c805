"""Intervals, tests and censored times, as functions of plain arrays. The unit is always a run."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from stability_gap.errors import InputError

RESAMPLES = 2000
FEWEST = 8  # With fewer, resamples of near-equal values make an interval many times too long.


class Interval(NamedTuple):
    mean: float
    low: float
    high: float
    n: int


def bootstrap_interval(values: ArrayLike, confidence: float = 0.95) -> Interval:
    """Compute the mean of one value per run, with a symmetric bootstrap-t interval.

    Percentile intervals are too short for 5 or 10 runs, so the t statistic is resampled instead.
    The interval is never shorter than Student's, and is Student's below eight values.
    The resampling is seeded.

    Args:
        values: One number per run. NaN is left out.
        confidence: The share of such intervals that hold the true mean.

    Returns:
        A named tuple `(mean, low, high, n)`. The ends are NaN below two values.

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
    sample = np.sort(sample[~np.isnan(sample)])
    n = len(sample)
    mean = float(sample.mean()) if n else math.nan
    if n < 2:
        return Interval(mean, math.nan, math.nan, n)
    error, factor = _standard_error(sample), float(stats.t.ppf((1 + confidence) / 2, n - 1))
    factor = max(factor, float(np.quantile(_resampled_t(sample), confidence)))
    return Interval(mean, mean - factor * error, mean + factor * error, n)


def _standard_error(sample: NDArray[np.float64]) -> float:
    # SciPy's `sem` and `ttest_1samp` take half a millisecond a call, and a report makes thousands.
    return float(sample.std(ddof=1)) / math.sqrt(len(sample))


def _resampled_t(sample: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the sizes of the t statistic over resamples, or just 0 where they say nothing."""
    if len(sample) < FEWEST or np.ptp(sample) == 0:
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

    It is below 0.05 only if `bootstrap_interval` excludes 0. NaN below two pairs. Values within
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
