"""How often the 95% intervals hold the true mean, beside SciPy's plain percentile bootstrap."""

import numpy as np
from scipy import stats

from stability_gap import bootstrap_interval
from stability_gap.reporting.tables import align

TRIALS = 2000


def main() -> None:
    rows = [["values", "runs", "ours", "percentile"]]
    for name, law in (("normal", stats.norm()), ("skewed (gamma, shape 2)", stats.gamma(2))):
        for runs in (5, 10):
            samples, truth = law.rvs((TRIALS, runs), random_state=1), law.mean()
            ours = np.array([bootstrap_interval(sample)[1:3] for sample in samples]).T
            plain = stats.bootstrap(
                (samples,), np.mean, axis=1, n_resamples=999, method="percentile", rng=0
            ).confidence_interval
            shares = (np.mean((low <= truth) & (truth <= high)) for low, high in (ours, plain))
            rows.append([name, str(runs), *(f"{share:.1%}" for share in shares)])
    print(align(rows, left=[0]))


if __name__ == "__main__":
    main()
