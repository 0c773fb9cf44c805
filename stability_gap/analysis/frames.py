"""Stored runs as data frames.

Each function raises `InputError` for bad input, and a `RunWarning` for each run that is left out or
needs care. A setting that is named like one of a frame's own columns gets the prefix `settings.`.
If any run names its tasks, the rows name them too.
If any run is no accuracy, each row ends in its `score`, `higher_is_better` and `unit`.
"""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from stability_gap.analysis.collect import Item, Problem, Value, collect
from stability_gap.analysis.conditions import CONDITIONS, OUTDATED, score_columns
from stability_gap.analysis.filters import Where, checked_tasks
from stability_gap.analysis.pooling import differing, pool
from stability_gap.analysis.ranking import is_bound
from stability_gap.analysis.summary import IS_BOUND, renaming_notes, setting_columns, summarise_runs
from stability_gap.analysis.task_names import task_columns
from stability_gap.errors import RunWarning
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.definitions import Metrics, checked_metrics
from stability_gap.metrics.scores import ACCURACY
from stability_gap.runs.csv_files import PROBES_HEADER, Readings, reading_rows
from stability_gap.runs.measuring import measure_run

Folder = str | os.PathLike[str]
Folders = Folder | Iterable[Folder]
TaskChoice = int | Iterable[int] | None


def as_paths(folders: Folders) -> list[Path]:
    listed = [folders] if isinstance(folders, str | os.PathLike) else folders
    return [Path(folder).expanduser() for folder in listed]


def as_filter(where: Where | None) -> Where:
    """Turn `where` into a list of wanted values per setting.

    A list means any of its items, or else the list itself as one value, such as `model.hidden`.
    """
    return {
        key: [*value, list(value)] if isinstance(value, list | range | set) else [value]
        for key, value in (where or {}).items()
    }


def warn_about(problems: Sequence[Problem]) -> None:
    for problem in problems:
        warnings.warn(str(problem), RunWarning, stacklevel=3)


def load_summary(
    folders: Folders,
    *,
    variant: str = "equations",
    where: Where | None = None,
    best: str | None = None,
    include_diverged: bool = False,
    task: TaskChoice = None,
) -> pd.DataFrame:
    """Pool the stored runs that differ only in their seed, and average their metrics.

    Args:
        folders: One folder or several, which are searched at any depth.
        variant: "equations" or "thesis", which docs/metrics.md defines.
        where: Maps settings to a wanted value or a list of them, such as
            `{"optimizer": ["sgd", "nag"], "optimizer.lr": 0.1}`. A tuple is one value:
            `{"model.hidden": (400, 400)}`.
        best: A metric. Only the setting of each optimizer that does best on it is kept.
            A gap wins only among those that clear the accuracy bar of docs/aggregating.md.
        include_diverged: Whether diverged runs count in the means.
        task: Measure only this task or these, counted from 1.

    Returns:
        A row per configuration, with the columns of `aggregate --format csv`.

    Example:
        >>> summary = load_summary("multirun_outputs/control", where={"optimizer": "sgd"})
        >>> summary[["optimizer", "n"]].values.tolist()
        [['sgd', 5]]
    """
    summary = summarise_runs(
        as_paths(folders), variant, as_filter(where), best, include_diverged, checked_tasks(task)
    )
    warn_about(summary.problems)
    return pd.DataFrame(summary.records())


def compare_runs(
    folders: Folders,
    *,
    metrics: Sequence[str] | None = None,
    baseline: Where | None = None,
    variant: str = "equations",
    where: Where | None = None,
    task: TaskChoice = None,
) -> pd.DataFrame:
    """Test the differences between configurations, paired by seed.

    Args:
        folders: One folder or several, which are searched at any depth.
        metrics: The metrics to test, by default `depth` and the others that `compare` tests. Holm's
            correction covers all rows of a score together.
        baseline: Settings that name one configuration, with which all others are compared. By
            default every pair is. Among several scores, they must name one of each.
        variant: "equations" or "thesis".
        where: Keeps only the runs with these settings, as in `load_summary`.
        task: Measure only this task or these, counted from 1.

    Returns:
        A row per metric and pair, with the columns of `compare --format csv`.

    Example:
        >>> folder, two = "multirun_outputs/whole_test_set", {"optimizer": ["nag", "sgd"]}
        >>> table = compare_runs(folder, metrics=["depth"], where=two)
        >>> table[["first", "second", "significant"]].values.tolist()
        [['optimizer=nag', 'optimizer=sgd', True]]
    """
    # SciPy is slow to import.
    from stability_gap.analysis.comparisons import compare, difference_records

    names = checked_metrics([metrics] if isinstance(metrics, str) else metrics or ())
    tasks = checked_tasks(task)
    summary = summarise_runs(as_paths(folders), variant, as_filter(where), tasks=tasks)
    differences, notes = compare(summary, names, as_filter(baseline))
    warn_about(summary.problems + notes)
    return pd.DataFrame(difference_records(summary, differences))


def load_runs(
    folders: Folders,
    *,
    variant: str = "equations",
    where: Where | None = None,
    task: TaskChoice = None,
) -> pd.DataFrame:
    """Measure each stored run.

    Args:
        folders: One folder or several, which are searched at any depth.
        variant: "equations" or "thesis".
        where: Keeps only the runs with these settings, as in `load_summary`.
        task: Measure only this task or these, counted from 1.

    Returns:
        A row per run: the settings that differ, `seed`, the metrics and their floors, `folder`,
        and the flags `diverged`, `collapsed`, `copy` and `outdated`. If any run names its tasks,
        `old_tasks` and `new_task` list them.

    Example:
        >>> load_runs("multirun_outputs/control", where={"optimizer": "sgd"})["seed"].tolist()
        [0, 1, 2, 3, 4]
    """
    tasks = checked_tasks(task)
    items, problems = collect(
        as_paths(folders), lambda run: measure_run(run, variant, tasks), as_filter(where), tasks
    )
    named = any(any(item.value.names) for item in items)
    frame, notes = _frame(items, lambda run: _metric_columns(run, named))
    warn_about(problems + notes)
    return frame


def load_curves(folders: Folders, *, where: Where | None = None) -> pd.DataFrame:
    """Read the curves of stored runs.

    Args:
        folders: One folder or several, which are searched at any depth.
        where: Keeps only the runs with these settings, as in `load_summary`.

    Returns:
        A row per evaluation: the settings that differ, `seed`, `task`, `step`, `accuracy` in
        percent, and the flags of `load_runs`. If any run is no accuracy, `value` takes the place of
        `accuracy`, and `score`, `higher_is_better` and `unit` say what it is. If any run names its
        tasks, `task_name` follows `task`.

    Example:
        >>> curves = load_curves("multirun_outputs/control", where={"optimizer": "sgd"})
        >>> len(curves.query("seed == 0 and task == 1"))
        2001
    """
    items, problems = collect(as_paths(folders), lambda run: run.curves, as_filter(where))
    column = "accuracy" if all(item.score == ACCURACY for item in items) else "value"
    named = any(any(item.value.names) for item in items)
    frame, notes = _frame(items, lambda run: _curve_columns(run.value, column, named))
    warn_about(problems + notes)
    return frame


def load_probes(folders: Folders, *, where: Where | None = None) -> pd.DataFrame:
    """Read what the probes of stored runs measured.

    Args:
        folders: One folder or several, which are searched at any depth.
        where: Keeps only the runs with these settings, as in `load_summary`.

    Returns:
        A row per reading: the settings that differ, `seed`, `probe`, `series`, `x`, `value`, and
        the flags of `load_runs`.

    Example:
        >>> readings = load_probes("multirun_outputs/moments", where={"optimizer": "rmsprop"})
        >>> set(readings["probe"])
        {'update'}
    """
    items, problems = collect(as_paths(folders), lambda run: run.probes, as_filter(where))
    frame, notes = _frame(items, _probe_columns)
    warn_about(problems + notes)
    return frame


def _metric_columns(run: Item[Metrics], named: bool) -> pd.DataFrame:
    metrics = run.value
    facts = {IS_BOUND: is_bound([run], "TBP"), "diverged": run.diverged, "folder": str(run.folder)}
    row = metrics.overall | metrics.counts | facts | metrics.floor
    if named:
        row |= task_columns([metrics.names], run.conditions["tasks_measured"])
    return pd.DataFrame([row])


def _curve_columns(curves: Curves, column: str, named: bool) -> pd.DataFrame:
    tasks, rows = np.nonzero(~np.isnan(curves.values.T))
    frame = pd.DataFrame(
        {"task": tasks + 1, "step": curves.steps[rows], column: curves.values[rows, tasks]}
    )
    if named:
        frame.insert(
            1, "task_name", np.array([curves.label(t) for t in range(curves.tasks)])[tasks]
        )
    return frame


def _probe_columns(run: Item[Readings]) -> pd.DataFrame:
    return pd.DataFrame(reading_rows(run.value), columns=PROBES_HEADER)


def _frame(
    items: Sequence[Item[Value]], columns_of: Callable[[Item[Value]], pd.DataFrame]
) -> tuple[pd.DataFrame, list[Problem]]:
    """Stack each run's own columns, between its settings and its flags."""
    groups = pool(items, include_diverged=True)
    apart = [key for key in CONDITIONS if any(key in group.apart for group in groups)]
    scores = {group.score for group in groups}
    runs = [(group, run) for group in groups for run in group.runs]
    parts = [columns_of(run) for _, run in runs]
    own = pd.concat([part for part in parts if len(part)] or parts, ignore_index=True)
    ours = ["seed", *own, *items[0].flags, OUTDATED, *apart, *score_columns(items[0].score, scores)]
    settings = setting_columns(differing(groups), ours)
    about_runs = pd.DataFrame(
        {column: group.setting(key) for key, column in settings.items()}
        | {"seed": run.seed, **run.flags}
        | {key: group.conditions[key] for key in (OUTDATED, *apart)}
        | score_columns(group.score, scores)
        for group, run in runs
    )
    repeated = about_runs.loc[about_runs.index.repeat(list(map(len, parts)))].reset_index(drop=True)
    frame = repeated.assign(**own)[list(dict.fromkeys([*settings.values(), *ours]))]
    return frame, renaming_notes(settings)
