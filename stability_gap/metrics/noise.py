"""The noise floor: the gap that a model would show if only its test images changed.

It is the mean over simulated curves of a frozen model, measured by the code that measures real
ones. The simulation is seeded, so the same curves always give the same floor.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from stability_gap.metrics.curves import Curves, Values
from stability_gap.metrics.definitions import Metrics, compute_metrics
from stability_gap.metrics.scores import ACCURACY
from stability_gap.metrics.windows import Window, find_window, locate

FLOORED = ("GD", "min-ACC", "TBP", "depth")
FLOORS = tuple(f"{metric}_floor" for metric in FLOORED)
_REPEATS = 4000
_FEWEST = 30
_DRAWS = 2_100_000  # Long windows get fewer repeats.
_POOL = 100_000  # Picking from this many evaluations is quicker than drawing each anew.
# The noise's size follows each baseline exactly. Its shape is simulated at the nearest of the
# accuracies whose log-odds are multiples of this, so that many runs share one simulation.
_GRID = 0.5


@dataclass(frozen=True)
class Sampling:
    """Each evaluation draws `samples` of a task's `size` images. None is a set without end."""

    samples: int
    size: int | None

    def spread(self, accuracy: Any) -> Any:
        """Return the standard deviation of one evaluation, in points."""
        left = 1 if self.size is None else (self.size - self.samples) / max(self.size - 1, 1)
        return np.sqrt(accuracy * (100 - accuracy) / self.samples * left)

    def draw(self, accuracy: Any, shape: tuple[int, ...], rng: np.random.Generator) -> Values:
        if self.size is None:
            return 100 * rng.binomial(self.samples, accuracy / 100, shape) / self.samples
        right = np.rint(accuracy / 100 * self.size).astype(np.int64)
        correct = rng.hypergeometric(right, self.size - right, self.samples, shape)
        return 100 * correct / self.samples


FIXED = Sampling(1, 1)  # The same images every time.


class _Frozen(NamedTuple):
    """What a frozen model shows in one window: three means, and each repeat's lowest value."""

    GD: float
    TBP: float
    depth: float
    lows: Values  # Less the model's accuracy.


def measure_curves(
    curves: Curves,
    sampling: Sequence[Sampling] | None,
    variant: str,
    tasks: Collection[int] | None = None,
) -> Metrics:
    """Compute the metrics as `compute_metrics` does, with the floors of each task's `sampling`."""
    metrics = compute_metrics(curves, variant, tasks)
    floor = dict.fromkeys(FLOORS, math.nan)
    if sampling is not None and not math.isnan(metrics.overall["GD"]):
        assert curves.score == ACCURACY or set(sampling) == {FIXED}  # It draws right answers.
        olds = sorted({old for old, _ in metrics.windows})
        parts = [_task_floor(curves, metrics, old, sampling[old - 1], variant) for old in olds]
        floor = dict(zip(FLOORS, np.mean(parts, axis=0).tolist(), strict=True))
    return replace(metrics, floor=floor)


def _task_floor(
    curves: Curves, metrics: Metrics, old: int, sampling: Sampling, variant: str
) -> tuple[float, float, float, float]:
    """Return the floors in the order of `FLOORED`.

    min-ACC freezes the model at the task's first switch, and the others at each switch.
    """
    steps, _ = curves.task(old - 1)
    later = [task + 1 for task in curves.later_tasks(old - 1)]
    start = metrics.windows[old, later[0]].base
    means = []
    lows = []
    for new in later:
        found = find_window(steps, curves.bounds[new - 1], curves.bounds[new], variant)
        assert found is not None  # GD is defined.
        frozen = _frozen(found[0], metrics.windows[old, new].base, sampling)
        means.append((frozen.GD, frozen.TBP, frozen.depth))
        lows.append(_frozen(found[0], start, sampling).lows)
    # Shifting the repeats against each other makes the windows independent.
    lowest = np.min([np.resize(np.roll(low, i), _REPEATS) for i, low in enumerate(lows)], axis=0)
    gd, tbp, depth = (float(np.mean(column)) for column in zip(*means, strict=True))
    worst = start if sampling == FIXED else max(0.0, start + lowest.mean())
    return gd, worst, tbp, depth


def _frozen(window: Window, accuracy: float, sampling: Sampling) -> _Frozen:
    accuracy = min(max(accuracy, 0.0), 100.0)
    spread = float(sampling.spread(accuracy))
    if spread == 0:
        return _Frozen(0.0, float(window.times[0]), 0.0, np.zeros(1))
    odds = round(math.log(accuracy / (100 - accuracy)) / _GRID) * _GRID
    level = 100 / (1 + math.exp(-odds))
    if sampling.size is not None:
        level = 100 * min(max(round(level / 100 * sampling.size), 1), sampling.size - 1)
        level /= sampling.size
    times = window.times.tobytes()
    found = _simulate(window.before, times, *window[2:], level, sampling)
    scale = spread / sampling.spread(level)
    return _Frozen(scale * found.GD, found.TBP, scale * found.depth, scale * found.lows)


@lru_cache(maxsize=256)
def _simulate(
    before: int, times: bytes, length: int, variant: str, level: float, sampling: Sampling
) -> _Frozen:
    window = Window(before, np.frombuffer(times, np.int64), length, variant)
    count = before + len(window.times)
    repeats = min(max(_DRAWS // count, _FEWEST), _REPEATS)
    rng = np.random.default_rng(0)
    pool = sampling.draw(level, (max(_POOL, _FEWEST * count),), rng)
    parts = []
    for rows in np.array_split(np.arange(repeats), min(repeats, 1 + repeats * count // 50_000)):
        values = rng.choice(pool, (len(rows), count))
        dips = locate(window, values)
        lowest = values[:, before:].min(1)
        parts.append((dips.GD, dips.recovery, dips.base - lowest, lowest - level))
    gds, recoveries, depths, lows = map(np.concatenate, zip(*parts, strict=True))
    return _Frozen(float(gds.mean()), float(recoveries.mean()), float(depths.mean()), lows)
