"""The paired tests within one experiment."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stability_gap.analysis import comparisons
from stability_gap.analysis.collect import Problem, note
from stability_gap.analysis.comparisons import COMPARED, Difference, is_baseline
from stability_gap.analysis.filters import Where
from stability_gap.analysis.summary import Summary
from stability_gap.errors import InputError
from stability_gap.reporting.page.experiments import Experiment

# Holm's method corrects within a family. Depth has its own, so that the p-values of the others
# stay those of the compare command.
DEFAULT_FAMILIES = (("depth",), COMPARED)


@dataclass(frozen=True)
class Tests:
    families: list[list[Difference]]
    notes: list[Problem]
    why_none: str = ""


def check_baseline(whole: Summary, baseline: Where) -> None:
    """Refuse a baseline that some score lacks, in the words of the compare command."""
    for part in whole.parts.values():
        if baseline and not any(is_baseline(group, baseline) for group in part.groups):
            comparisons.compare(whole, metrics=(), baseline=baseline)


def run_tests(experiment: Experiment, metrics: Sequence[str] | None, baseline: Where) -> Tests:
    """Test every pair of configurations, or each configuration against the baseline."""
    if reason := _why_untested(experiment, baseline):
        return Tests([], [], reason)
    families, notes = [], []
    for family in [metrics] if metrics else DEFAULT_FAMILIES:
        try:
            differences, own_notes = comparisons.compare(
                experiment.summary, experiment.defined(family), baseline
            )
        except InputError as error:
            if baseline:
                raise
            return Tests([], [note(f"no comparisons were made. {error}")], str(error))
        families.append(differences)
        notes += own_notes
    return Tests(families, list(dict.fromkeys(notes)), "These runs have no values to compare.")


def _why_untested(experiment: Experiment, baseline: Where) -> str:
    baselines = sum(is_baseline(group, baseline) for group in experiment.groups)
    if experiment.is_overlay and baselines != 1:
        return "Unlike experiments are tested only against a --baseline that just one of them has."
    if baseline and not baselines:
        return "The baseline is in another experiment."
    if len(experiment.configurations) == 1:
        return "There is only one configuration."
    return ""


def number_of_tests(family: Sequence[Difference]) -> int:
    return sum(not math.isnan(difference.p) for difference in family)
