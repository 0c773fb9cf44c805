"""The noise floor: the gap that a model would show if only its test images changed.

It is the mean over simulated curves of a frozen model, measured by the code that measures real
ones. The simulation is seeded, so the same curves always give the same floor.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from stability_gap.metrics.curves import Curves
from stability_gap.metrics.definitions import Metrics, compute_metrics
from stability_gap.metrics.windows import Values, Window, find_window, locate

FLOORED = ("GD", "min-ACC", "TBP")
FLOORS = tuple(f"{metric}_floor" for metric in FLOORED)
_REPEATS, _FEWEST, _DRAWS = 4000, 30, 2_100_000  # Long windows get fewer repeats.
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
        """The standard deviation of one evaluation, in points."""
        left = 1 if self.size is None else (self.size - self.samples) / max(self.size - 1, 1)
        return np.sqrt(accuracy * (100 - accuracy) / self.samples * left)

    def draw(self, accuracy: Any, shape: tuple[int, ...], rng: np.random.Generator) -> Values:
        if self.size is None:
            return 100 * rng.binomial(self.samples, accuracy / 100, shape) / self.samples
        right = np.rint(accuracy / 100 * self.size).astype(np.int64)
        correct = rng.hypergeometric(right, self.size - right, self.samples, shape)
        return 100 * correct / self.samples


FIXED = Sampling(1, 1)  # The same images every time.


def measure_curves(curves: Curves, sampling: Sequence[Sampling] | None, variant: str) -> Metrics:
    metrics = compute_metrics(curves, variant)
    floor = dict.fromkeys(FLOORS, math.nan)
    if sampling is not None and not math.isnan(metrics.overall["GD"]):
        tasks = sorted({old for old, _ in metrics.windows})
        parts = [_task_floor(curves, metrics, old, sampling[old - 1], variant) for old in tasks]
        floor = dict(zip(FLOORS, np.mean(parts, axis=0).tolist(), strict=True))
    return replace(metrics, floor=floor)


def _task_floor(
    curves: Curves, metrics: Metrics, old: int, sampling: Sampling, variant: str
) -> tuple[float, float, float]:
    """GD and TBP freeze the model at each switch, and min-ACC at the task's first."""
    steps, _ = curves.task(old - 1)
    start = metrics.windows[old, old + 1].base
    depths, times, lows = [], [], []
    for new in range(old + 1, curves.tasks + 1):
        found = find_window(steps, curves.bounds[new - 1], curves.bounds[new], variant)
        assert found is not None  # GD is defined.
        depth, time, _ = _frozen(found[0], metrics.windows[old, new].base, sampling)
        depths.append(depth)
        times.append(time)
        lows.append(_frozen(found[0], start, sampling)[2])
    # Shifting the repeats against each other makes the windows independent.
    lowest = np.min([np.resize(np.roll(low, i), _REPEATS) for i, low in enumerate(lows)], axis=0)
    return float(np.mean(depths)), max(0.0, start + lowest.mean()), float(np.mean(times))


def _frozen(window: Window, accuracy: float, sampling: Sampling) -> tuple[float, float, Values]:
    """Mean GD and TBP, and each repeat's lowest value less `accuracy`."""
    accuracy = min(max(accuracy, 0.0), 100.0)
    spread = float(sampling.spread(accuracy))
    if spread == 0:
        return 0.0, float(window.times[0]), np.zeros(1)
    odds = round(math.log(accuracy / (100 - accuracy)) / _GRID) * _GRID
    level = 100 / (1 + math.exp(-odds))
    if sampling.size is not None:
        level = 100 * min(max(round(level / 100 * sampling.size), 1), sampling.size - 1)
        level /= sampling.size
    times = window.times.tobytes()
    depth, time, lows = _simulate(window.before, times, *window[2:], level, sampling)
    scale = spread / sampling.spread(level)
    return scale * depth, time, scale * lows


@lru_cache(maxsize=256)
def _simulate(
    before: int, times: bytes, length: int, variant: str, level: float, sampling: Sampling
) -> tuple[float, float, Values]:
    window = Window(before, np.frombuffer(times, np.int64), length, variant)
    count = before + len(window.times)
    repeats = min(max(_DRAWS // count, _FEWEST), _REPEATS)
    rng = np.random.default_rng(0)
    pool = sampling.draw(level, (max(_POOL, _FEWEST * count),), rng)
    parts = []
    for rows in np.array_split(np.arange(repeats), min(repeats, 1 + repeats * count // 50_000)):
        values = rng.choice(pool, (len(rows), count))
        dips = locate(window, values)
        parts.append((dips.depth, dips.recovery, values[:, before:].min(1) - level))
    depths, recoveries, lows = map(np.concatenate, zip(*parts, strict=True))
    return float(depths.mean()), float(recoveries.mean()), lows
