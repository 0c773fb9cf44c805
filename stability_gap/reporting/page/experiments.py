"""Split the runs into experiments: sets of configurations that may be ranked against each other."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stability_gap.analysis.collect import Item
from stability_gap.analysis.default_metrics import defined
from stability_gap.analysis.filters import Tasks
from stability_gap.analysis.pooling import Group, estimate, pool
from stability_gap.analysis.ranking import aspect_of, comparable_groups
from stability_gap.analysis.summary import Summary, summarise_items
from stability_gap.config.identity import show
from stability_gap.errors import printable
from stability_gap.metrics.definitions import Metrics
from stability_gap.metrics.scores import Score
from stability_gap.reporting.names import name_groups
from stability_gap.reporting.page.run_data import Details

OVERLAY = "All experiments, overlaid"


@dataclass(frozen=True, eq=False)
class Configuration:
    name: str
    group: Group[Metrics]  # Without the diverged runs.
    runs: list[Item[Details]]  # With them.

    @property
    def counted_runs(self) -> list[Item[Details]]:
        return [run for run in self.runs if not run.diverged]


@dataclass(frozen=True)
class Experiment:
    """What the page shows at one time. All its runs have one score."""

    title: str
    summary: Summary
    configurations: list[Configuration]  # From the least depth to the greatest.
    settings: str = ""  # Those that tell it from the other experiments.
    is_overlay: bool = False  # It draws unlike experiments together, and ranks nothing.

    @property
    def score(self) -> Score:
        return self.summary.scores[0]

    @property
    def groups(self) -> list[Group[Metrics]]:
        return [configuration.group for configuration in self.configurations]

    def defined(self, metrics: Sequence[str]) -> list[str]:
        """Return those of `metrics` that any run has a value of."""
        return defined(self.groups, metrics)


def summarise(runs: Sequence[Item[Details]], tasks: Tasks) -> Summary:
    return summarise_items([run.with_value(run.value.metrics) for run in runs], [], tasks=tasks)


def split_experiments(runs: Sequence[Item[Details]], whole: Summary) -> list[Experiment]:
    """Return each score's experiments and, where it has several, their overlay."""
    experiments = []
    for score, part in whole.parts.items():
        own = _split_one_score([run for run in runs if run.score == score], part)
        if len(whole.scores) > 1:
            own = [replace(e, title=f"{score.label}: {e.title}".removesuffix(": ")) for e in own]
        experiments += own
    return experiments


def _split_one_score(runs: Sequence[Item[Details]], summary: Summary) -> list[Experiment]:
    sets = comparable_groups(pool(runs, include_diverged=True))
    if len(sets) == 1:
        return [_experiment("", runs, summary.tasks)]
    run_sets = [[run for group in groups for run in group.runs] for groups in sets]
    folders = [[run.folder for run in own] for own in run_sets]
    own_titles = _titles_by_folder(folders) or _titles_by_settings(sets, summary)
    experiments = []
    for title, groups, own in zip(own_titles, sets, run_sets, strict=True):
        shared = _shared_settings(groups, summary)
        settings = " ".join(f"{key}={value}" for key, value in shared.items())
        experiments.append(_experiment(title, own, summary.tasks, settings))
    experiments.sort(key=_experiment_order)
    return [*experiments, _overlay(experiments, _experiment(OVERLAY, runs, summary.tasks))]


def _experiment_order(experiment: Experiment) -> tuple[bool, bool, str]:
    """Make a sort key that opens the page on runs beside their controls, and not on controls."""
    details = [run.value for own in experiment.configurations for run in own.runs]
    are_controls = all(own.is_control for own in details)
    return are_controls, not any(own.control for own in details), experiment.title


def _experiment(
    title: str, runs: Sequence[Item[Details]], tasks: Tasks, settings: str = ""
) -> Experiment:
    summary = summarise(runs, tasks)
    pools = pool(runs, include_diverged=True)
    names = name_groups(summary.groups)
    configurations = [
        Configuration(printable(names[group]), group, pooled.runs)
        for group, pooled in zip(summary.groups, pools, strict=True)
    ]
    configurations.sort(key=lambda configuration: _sort_key(configuration.group))
    return Experiment(printable(title), summary, configurations, printable(settings))


def _sort_key(group: Group[Metrics]) -> tuple[bool, float, float]:
    """Make a sort key: sound runs first, by depth or else by the final value."""
    depth = estimate(group, "depth").mean
    final = -group.score.sign * estimate(group, "ACC").mean
    depth, final = (math.inf if math.isnan(value) else value for value in (depth, final))
    return bool(group.faults), depth, final


def _overlay(experiments: Sequence[Experiment], whole: Experiment) -> Experiment:
    """Put the configurations of `experiments` one after another, as those of the `whole`."""
    by_folder = {own.runs[0].folder: own for own in whole.configurations}
    configurations = [
        replace(by_folder[own.runs[0].folder], name=f"{own.name} ({experiment.title})")
        for experiment in experiments
        for own in experiment.configurations
    ]
    return replace(whole, configurations=configurations, is_overlay=True)


def _shared_settings(groups: Sequence[Group[Any]], whole: Summary) -> dict[str, str]:
    """Return the settings and conditions that vary in the `whole`, but not among `groups`."""
    shared = {}
    for key in (*whole.keys, *whole.conditions):
        first, *others = (group.conditions.get(key, group.setting(key)) for group in groups)
        if first is not None and all(other == first for other in others):
            shared[key] = show(first)
    return shared


def _titles_by_settings(sets: Sequence[Sequence[Group[Any]]], whole: Summary) -> list[str]:
    """Name each set of like configurations by how it is measured, as in "data=fashion_mnist"."""
    titles = []
    for groups in sets:
        shared = _shared_settings(groups, whole)
        measured = [key for key in shared if aspect_of(key) or key in whole.conditions]
        titles.append(" ".join(f"{key}={shared[key]}" for key in measured))
    lengths = (groups[0].settings["bounds"][-1] for groups in sets)
    with_lengths = [
        f"{title} {steps} steps".strip() for title, steps in zip(titles, lengths, strict=True)
    ]
    for candidates in (titles, with_lengths):
        if all(candidates) and len(set(candidates)) == len(sets):
            return candidates
    return [f"experiment {number} {title}".strip() for number, title in enumerate(titles, 1)]


def _titles_by_folder(run_folders: Sequence[Sequence[Path]]) -> list[str] | None:
    """Name each set of runs by the folder that it has to itself, if all sets have one."""
    parents = [[folder.absolute().parent for folder in folders] for folders in run_folders]
    try:
        common_folders = [Path(os.path.commonpath(own)) for own in parents]
    except ValueError:  # They are on several drives.
        return None
    titles = [folder.name for folder in common_folders]
    nested = any(folder in other.parents for folder in common_folders for other in common_folders)
    return None if nested or len(set(titles)) < len(titles) else titles
