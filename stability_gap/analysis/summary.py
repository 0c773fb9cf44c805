"""The pooled metrics of stored runs, with notes on what could mislead a reader of them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from stability_gap.analysis.collect import Item, Problem, collect, note
from stability_gap.analysis.conditions import (
    CONDITIONS,
    MEASUREMENT,
    OUTDATED,
    SCORE_COLUMNS,
    score_columns,
    with_direction,
)
from stability_gap.analysis.filters import SETTING_PREFIX, Tasks, Where
from stability_gap.analysis.pooling import (
    Group,
    by_score,
    count,
    differing,
    estimate,
    magnitude,
    noise_floor,
    pool,
)
from stability_gap.analysis.ranking import (
    BAR_LEVELS,
    aspect_of,
    below_the_bar,
    best_groups,
    best_per_optimizer,
    comparable_groups,
    differing_aspects,
    is_bound,
)
from stability_gap.analysis.task_names import TASK_COLUMNS, has_names, names_in, tasks_of
from stability_gap.config.identity import show
from stability_gap.metrics.curves import task_label, window_name
from stability_gap.metrics.definitions import (
    LEVELS,
    METRICS,
    SPARSE_BIAS,
    Metrics,
    decimals,
    heading,
)
from stability_gap.metrics.noise import FLOORED, FLOORS
from stability_gap.metrics.scores import ACCURACY, Score
from stability_gap.runs.measuring import measure_run

IS_BOUND = "TBP_is_bound"
# The columns of results. A setting with one of these names is shown under another.
_RESERVED_COLUMNS = {
    *("n", "windows", "never_recovered", "diverged", "collapsed", "copies", OUTDATED),
    *(IS_BOUND, *TASK_COLUMNS),
    *(*METRICS, *(f"{metric}_se" for metric in METRICS), *FLOORS, *CONDITIONS),
    *("never recovered", "flags", *(f"{metric} floor" for metric in FLOORED)),
}
_RESERVED_FOR_OTHER_SCORES = {*SCORE_COLUMNS, *LEVELS.values()}
_MOST_NAMED = 5  # Configurations, in the notes on one matter.


@dataclass(frozen=True)
class Summary:
    """The configurations that a command shows, and what to warn its user of."""

    groups: list[Group[Metrics]]
    keys: list[str]  # The settings that differ.
    problems: list[Problem]
    tasks: Tasks = None

    @cached_property
    def scores(self) -> list[Score]:
        return list(by_score(self.groups))

    @cached_property
    def has_names(self) -> bool:
        """Whether any run names a task."""
        return has_names(self.groups)

    @cached_property
    def low(self) -> dict[Group[Metrics], list[str]]:
        """The configurations that miss the accuracy bar, each with the levels that it misses."""
        return below_the_bar([group for group in self.groups if group.score == ACCURACY])

    @property
    def chosen_tasks(self) -> list[str]:
        """What sentences call each of `tasks`, such as "English" or "task 2"."""
        return [task_label(names_in(self.groups), task, "task") for task in self.tasks or ()]

    @property
    def only_accuracy(self) -> bool:
        return self.scores == [ACCURACY]

    @property
    def parts(self) -> dict[Score, "Summary"]:
        """A summary per score, without the settings that only other scores' runs have."""
        if len(self.scores) == 1:
            return {self.scores[0]: self}
        parts = {}
        for score, groups in by_score(self.groups).items():
            keys = [key for key in self.keys if any(key in group.known for group in groups)]
            parts[score] = replace(self, groups=groups, keys=keys)
        return parts

    def notes_on(self, score: Score, texts: Iterable[str]) -> list[Problem]:
        """Turn texts into notes, which name the `score` if the summary has several."""
        prefix = f"{score.label}: " if len(self.scores) > 1 else ""
        return [note(prefix + text) for text in texts]

    @property
    def columns(self) -> dict[str, str]:
        """The column of each of `keys`."""
        ours = _RESERVED_COLUMNS | (set() if self.only_accuracy else _RESERVED_FOR_OTHER_SCORES)
        return setting_columns(self.keys, ours)

    @property
    def conditions(self) -> list[str]:
        """The conditions that differ, unless a setting shows that already."""
        explained = set(map(aspect_of, self.keys))
        if all(g.measures_all_tasks for g in self.groups):
            explained.add(CONDITIONS["tasks_measured"])
        shown = []
        for key, aspect in CONDITIONS.items():
            varies = len({group.conditions[key] for group in self.groups} - {None}) > 1
            unexplained = varies and key in MEASUREMENT and aspect not in explained
            if unexplained or any(key in group.apart for group in self.groups):
                shown.append(key)
        return shown

    def about(self, group: Group[Metrics]) -> dict[str, Any]:
        """Return a record's last columns: the names of its tasks and its score, where needed."""
        return (tasks_of(group) if self.has_names else {}) | score_columns(group.score, self.scores)

    def records(self, metrics: Sequence[str] = METRICS) -> list[dict[str, Any]]:
        """Return a flat row per configuration."""
        columns = self.columns
        conditions = self.conditions
        rows = []
        for group in self.groups:
            numbers: dict[str, Any] = {"n": len(group.runs)}
            for metric in metrics:
                value = estimate(group, metric)
                numbers |= {metric: value.mean, f"{metric}_se": value.se}
            numbers |= {what: count(group, what) for what in ("windows", "never_recovered")}
            if "TBP" in metrics:
                numbers[IS_BOUND] = is_bound(group.runs, "TBP")
            numbers["diverged"] = group.diverged
            numbers |= {f"{m}_floor": noise_floor(group, m) for m in FLOORED if m in metrics}
            rows.append(
                {column: group.setting(key) for key, column in columns.items()}
                | numbers
                | {"collapsed": group.collapsed, "copies": group.copies, OUTDATED: group.outdated}
                | {key: group.conditions[key] for key in conditions}
                | self.about(group)
            )
        return rows


def summarise_runs(
    roots: Iterable[Path],
    variant: str = "equations",
    where: Where | None = None,
    best: str | None = None,
    include_diverged: bool = False,
    tasks: Tasks = None,
) -> Summary:
    """Read, measure and pool the runs below `roots`."""
    items, problems = collect(roots, lambda run: measure_run(run, variant, tasks), where, tasks)
    return summarise_items(items, problems, best, include_diverged, tasks)


def summarise_items(
    items: Sequence[Item[Metrics]],
    problems: list[Problem],
    best: str | None = None,
    include_diverged: bool = False,
    tasks: Tasks = None,
) -> Summary:
    """Pool measured runs. `best` names a metric, and keeps each optimizer's best setting by it."""
    groups = pool(items, include_diverged)
    keys = differing(groups)
    notes: list[Problem] = []
    if best:
        kept = best_per_optimizer(groups, best)
        notes += map(note, _choice_notes(groups, kept, best, keys))
        groups = kept
    summary = Summary(groups, keys, problems, tasks)
    if len(summary.scores) > 1:
        names = "; ".join(map(with_direction, summary.scores))
        notes.append(note(f"different scores are never pooled, ranked or compared: {names}"))
    for score, part in summary.parts.items():
        labels = {group: group.label(keys) for group in part.groups}
        texts = [*_coverage_notes(labels), *_ranking_notes(labels, best), *_metric_notes(labels)]
        notes += summary.notes_on(score, [*texts, *_bar_notes(part, labels)])
    if any(item.diverged for item in items):
        place = "in" if include_diverged else "left out of"
        notes.append(note(f"diverged runs are {place} the means"))
    if stopped := [group.label(keys) for group in groups if group.setting("branch.steps")]:
        text = "what seems to last may yet recover, and FORG and ACC are of that moment"
        notes.append(note(f"these stop early, so {text}: {_listed(stopped)}"))
    if tasks:
        notes.append(note(f"the metrics are those of {', '.join(summary.chosen_tasks)} alone"))
    return replace(summary, problems=[*problems, *notes, *renaming_notes(summary.columns)])


def _choice_notes(
    offered: list[Group[Metrics]], kept: list[Group[Metrics]], metric: str, keys: list[str]
) -> list[str]:
    """Say how `kept` were chosen, if there was a choice."""
    if len(kept) == len(offered):
        return []
    notes = []
    if any(group.setting("eval.split") != "validation" for group in kept):
        notes.append(
            f"the best settings were chosen by {metric} on the test data, which flatters their "
            "numbers. Choose on validation data (eval.split=validation), and report other seeds"
        )
    if metric not in BAR_LEVELS:
        notes.append(
            f"{metric} chose only among settings that clear the bar: the levels of the most "
            "accurate plain configuration, less a margin"
        )
        low = below_the_bar(offered)
        if nearest := [group.label(keys) for group in kept if group in low]:
            notes.append(f"no setting clears the bar, so the nearest is shown: {_listed(nearest)}")
    return notes


def _bar_notes(summary: Summary, labels: dict[Group[Metrics], str]) -> list[str]:
    """Name the configurations that have the least depth but miss the accuracy bar."""
    passed_over = [labels[g] for g in best_groups(summary.groups, "depth") if g in summary.low]
    text = "the least depth is not the best, as its accuracy misses the bar"
    return [f"{text}: {_listed(passed_over)}"] if passed_over else []


def _coverage_notes(labels: dict[Group[Metrics], str]) -> list[str]:
    notes = []
    sparse = 1
    for group, label in labels.items():
        for metric in METRICS:
            if 0 < (n := estimate(group, metric).n) < len(group.runs):
                name = heading(metric, group.score)
                notes.append(f"{label}: {name} is defined in only {n} of {len(group.runs)} runs")
        resolutions = (run.value.resolution for run in group.runs if run.value.counts["windows"])
        sparse = max([sparse, *resolutions])
    if sparse > 1:
        notes.append(f"evaluations are up to {sparse} steps apart, so {SPARSE_BIAS}")
    return notes


def _ranking_notes(labels: dict[Group[Metrics], str], best: str | None) -> list[str]:
    notes = []
    first, *others = comparable_groups(list(labels))
    if others:
        aspects = {aspect for other in others for aspect in differing_aspects(first[0], other[0])}
        notes.append(
            f"these configurations differ in {', '.join(sorted(aspects))}, "
            "so each is ranked only against those that were measured in the same way"
        )
    if single := [label for group, label in labels.items() if len(group.runs) == 1]:
        notes.append(f"a single run has no standard error, and is never bold: {_listed(single)}")
    if best and (flagged := [label for group, label in labels.items() if group.flags]):
        notes.append(
            f"no setting qualifies as the best, so a flagged one is shown: {_listed(flagged)}"
        )
    return notes


def _metric_notes(labels: dict[Group[Metrics], str]) -> list[str]:
    missed = []
    for group, label in labels.items():
        plunges = [
            (gap, f"seed {show(run.seed)}, {window_name(run.value.names, *window)}")
            for run in group.runs
            for window, gap in run.value.missed_plunges.items()
        ]
        if plunges:
            gap, place = max(plunges, key=lambda plunge: plunge[0].depth - plunge[0].GD)
            digits = decimals("GD", group.score, magnitude([group]))
            text = (
                f"{label}: GD misses a plunge in {len(plunges)} of {count(group, 'windows')} "
                f"windows; at worst ({place}) GD is {gap.GD:z.{digits}f} "
                f"and depth {gap.depth:.{digits}f}"
            )
            missed.append((gap.depth - gap.GD, text))
    notes = [text for _, text in sorted(missed, reverse=True)[:_MOST_NAMED]]
    if len(missed) > _MOST_NAMED:
        notes.append(
            f"GD misses smaller plunges in {len(missed) - _MOST_NAMED} more configurations"
        )
    capped = [labels[g] for g in labels if 0 < count(g, "windows") == count(g, "never_recovered")]
    if capped:
        notes.append(
            f"no window recovers, so TBP is at its ceiling; read area and FORG: {_listed(capped)}"
        )
    return notes


def _listed(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return "; ".join(names[:_MOST_NAMED]) + (f"; and {rest} more" if rest > 0 else "")


def setting_columns(keys: Sequence[str], ours: Collection[str]) -> dict[str, str]:
    """Map each setting to its column: its name, or `settings.NAME` if `ours` has that name."""
    columns = {key: key for key in keys}
    for key in keys:
        if key in ours:
            name = SETTING_PREFIX + key
            while name in columns.values():
                name = SETTING_PREFIX + name
            columns[key] = name
    return columns


def renaming_notes(columns: Mapping[str, str]) -> list[Problem]:
    """Say which settings `setting_columns` has renamed."""
    return [
        note(f"the setting '{key}' is in the column '{column}', since '{key}' names a result")
        for key, column in columns.items()
        if column != key
    ]
