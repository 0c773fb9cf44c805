"""The metrics of a stored run, with the noise floor of the way that it was evaluated."""

from collections.abc import Mapping
from typing import Any

from stability_gap.metrics.definitions import Metrics
from stability_gap.metrics.noise import FIXED, Sampling, measure_curves
from stability_gap.runs.store import Run

_MNIST = 10_000  # The test size of the runs that do not record one.


def sampling_of(record: Mapping[str, Any], tasks: int) -> list[Sampling] | None:
    """How each task was evaluated, or None where the content of run.json does not say."""
    settings, sizes = record["config"].get("eval"), record.get("test_sizes")
    if not isinstance(settings, dict) or not isinstance(settings.get("resample"), bool):
        return None
    if not settings["resample"] or settings.get("samples") == "all":
        return [FIXED] * tasks
    try:
        samples = int(settings["samples"])
        found = [None if size is None else int(size) for size in sizes or [_MNIST] * tasks]
    except (KeyError, TypeError, ValueError):
        return None
    if (
        samples < 1
        or len(found) != tasks
        or any(n is not None and not 0 < n < 10**9 for n in found)
    ):
        return None
    return [Sampling(min(samples, size or samples), size) for size in found]


def measure_run(run: Run, variant: str = "thesis") -> Metrics:
    """A stored run's metrics with their noise floor."""
    return measure_curves(run.curves, sampling_of(run.record, run.curves.tasks), variant)
