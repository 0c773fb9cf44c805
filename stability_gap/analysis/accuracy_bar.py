"""The bar that a configuration must clear before its gap may win.

A network that learns little has little to lose, and so has a small gap. The most accurate candidate
therefore sets a bar: its own levels, less a margin. The leaderboard and `--best` both use it.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from stability_gap.metrics.definitions import Metrics
from stability_gap.metrics.scores import ACCURACY, Score

Levels = Mapping[str, float]  # A value for each of `LEVELS`, among any others.
Bar = Mapping[str, float]  # The worst value that each level may have.

LEVELS = ("ACC", "baseline", "anytime-ACC")
# In points, or in percent of the level for a score that is no percentage.
MARGINS: Mapping[str, float] = {"ACC": 1, "baseline": 1, "anytime-ACC": 2}
_ROUNDING = 1e-11  # Of a level.


def levels_of(metrics: Metrics) -> dict[str, float]:
    """Return a run's levels. `baseline` is where `depth` is measured from, averaged alike."""
    bases: dict[int, list[float]] = {}
    for (task, _), gap in metrics.windows.items():
        bases.setdefault(task, []).append(gap.base)
    baseline = fmean(map(fmean, bases.values())) if bases else math.nan
    values = metrics.overall | {"baseline": baseline}
    return {level: values[level] for level in LEVELS}


def bar_of(
    candidates: Sequence[Levels], margins: Mapping[str, float] = MARGINS, score: Score = ACCURACY
) -> Bar:
    """Return the levels of the candidate with the best sum of them, less the margins.

    A level that some candidate lacks, as under sparse evaluation, is no part of the bar.
    """
    known = [level for level in LEVELS if not any(math.isnan(own[level]) for own in candidates)]
    best = max(candidates, key=lambda own: score.sign * sum(own[level] for level in known))
    bar = {}
    for level in known:
        point = 1 if score.unit == "%" else abs(best[level]) / 100
        bar[level] = best[level] - score.sign * margins[level] * point
    return bar


def shortfalls(levels: Levels, bar: Bar, score: Score = ACCURACY) -> dict[str, float]:
    """Return by how much each level misses the bar, if it does by more than rounding."""
    missing = {level: score.sign * (bar[level] - levels[level]) for level in bar}
    return {level: by for level, by in missing.items() if by > _ROUNDING * abs(bar[level])}
