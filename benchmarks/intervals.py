"""How often the 95% intervals hold the true mean, beside Student's and the percentile bootstrap."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from stability_gap import bootstrap_interval
from stability_gap.analysis.summary import summarise_runs
from stability_gap.reporting.tables import align

TRIALS = 2400
RUNS = (3, 5, 10)
STORED = Path(__file__).parents[1] / "multirun_outputs" / "benchmark"
WINDOW, RECOVERY = 500, stats.lognorm(0.8, scale=800)  # 72% of the recoveries come too late.

Samples = NDArray[np.float64]  # [trials, runs], less the true mean.


def redrawn(populations: list[list[float]], runs: int) -> Samples:
    """Draw seeds with replacement from each configuration's own."""
    rng = np.random.default_rng(1)
    size = (TRIALS // len(populations), runs)
    return np.vstack([rng.choice(values, size) - np.mean(values) for values in populations])


def experiments(runs: int, depths: list[list[float]]) -> Iterator[tuple[str, Samples]]:
    for name, law in (("normal", stats.norm()), ("skewed (gamma, shape 2)", stats.gamma(2))):
        yield name, law.rvs((TRIALS, runs), random_state=1) - law.mean()
    yield "stored depths, redrawn", redrawn(depths, runs)
    normal = stats.norm().rvs((TRIALS, len(depths[0])), random_state=2)
    yield "normal, redrawn alike", redrawn(normal.tolist(), runs)


def shares(samples: Samples, is_bound: NDArray[np.bool_] | bool = False) -> list[str]:
    """Return the coverage of each method, among the trials in which it gives an interval."""
    runs, means = samples.shape[1], samples.mean(1)
    low, high = np.array([bootstrap_interval(sample)[1:3] for sample in samples]).T
    margin = stats.t.ppf(0.975, runs - 1) * stats.sem(samples, axis=1)
    student = means - margin, means + margin
    resamples = np.random.default_rng(0).integers(runs, size=(999, runs))
    percentile = np.quantile(samples[:, resamples].mean(2), [0.025, 0.975], axis=1)
    given = ~np.isnan(low)
    methods = ((low, np.where(is_bound, np.inf, high)), student, percentile)
    covered = [np.mean(((start <= 0) & (stop >= 0))[given]) for start, stop in methods]
    width = np.median(((high - low) / (2 * margin).clip(min=1e-12))[given])
    return [*(f"{share:.1%}" for share in (*covered, 1 - given.mean())), f"{width:.2f}"]


def main() -> None:
    groups = summarise_runs([STORED]).groups
    depths = [[run.value.overall["depth"] for run in group.runs] for group in groups]
    rows = [["values", "runs", "ours", "Student", "percentile", "no spread", "our width"]]
    for runs in RUNS:
        for name, samples in experiments(runs, depths):
            rows.append([name, str(runs), *shares(samples)])
        times = RECOVERY.rvs((TRIALS, runs), random_state=1)
        censored = shares(times.clip(max=WINDOW) - RECOVERY.mean(), (times > WINDOW).any(1))
        rows.append(["TBP, 72% censored", str(runs), *censored[:-1], ""])
    print(align(rows, left=[0]))


if __name__ == "__main__":
    main()
