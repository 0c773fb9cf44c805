"""The paired tests within one experiment."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stability_gap.analysis import comparisons
from stability_gap.analysis.collect import Problem, note
from stability_gap.analysis.comparisons import Difference, is_baseline
from stability_gap.analysis.filters import Where
from stability_gap.analysis.summary import Summary
from stability_gap.errors import InputError
from stability_gap.metrics.definitions import METRICS
from stability_gap.reporting.page.experiments import Experiment


@dataclass(frozen=True)
class Tests:
    differences: list[Difference]
    notes: list[Problem]
    why_none: str = ""

    @property
    def count(self) -> int:
        """How many tests Holm's method corrects for."""
        return sum(not math.isnan(difference.p) for difference in self.differences)


def check_baseline(whole: Summary, baseline: Where) -> None:
    """Refuse a baseline that some score lacks, in the words of the compare command."""
    for part in whole.parts.values():
        if baseline and not any(is_baseline(group, baseline) for group in part.groups):
            comparisons.compare(whole, baseline=baseline)


def run_tests(experiment: Experiment, metrics: Sequence[str] | None, baseline: Where) -> Tests:
    """Test every pair of configurations, or each configuration against the baseline."""
    if reason := _why_untested(experiment, baseline):
        return Tests([], [], reason)
    try:
        differences, notes = comparisons.compare(experiment.summary, metrics, baseline)
    except InputError as error:
        if baseline:
            raise
        return Tests([], [note(f"no comparisons were made. {error}")], str(error))
    measured = experiment.defined(METRICS)
    differences = [d for d in differences if d.metric in measured]
    return Tests(differences, notes, "These runs have no values to compare.")


def _why_untested(experiment: Experiment, baseline: Where) -> str:
    baselines = sum(is_baseline(group, baseline) for group in experiment.groups)
    if experiment.is_overlay and baselines != 1:
        return "Unlike experiments are tested only against a --baseline that just one of them has."
    if baseline and not baselines:
        return "The baseline is in another experiment."
    if len(experiment.configurations) == 1:
        return "There is only one configuration."
    return ""
