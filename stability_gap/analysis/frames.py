"""Stored runs as data frames.

Each function takes one folder or several, and `where`, which maps settings to a wanted value or a
list of them, such as `{"optimizer": ["sgd", "nag"], "optimizer.lr": 0.1}`. A tuple is one value:
`{"model.hidden": (400, 400)}`. Each run that is left out or has diverged raises a `RunWarning`.
"""

import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from stability_gap.analysis.collect import Problem, Where, collect
from stability_gap.analysis.pooling import differing, pool, summarise_runs
from stability_gap.errors import RunWarning
from stability_gap.metrics.definitions import checked_metrics
from stability_gap.runs.measuring import measure_run

Folder = str | os.PathLike[str]
Folders = Folder | Iterable[Folder]


def as_paths(folders: Folders) -> list[Path]:
    listed = [folders] if isinstance(folders, str | os.PathLike) else folders
    return [Path(folder).expanduser() for folder in listed]


def as_filter(where: Where | None) -> Where:
    """A list offers choices, but may also be the one value of a list setting."""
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
    variant: str = "thesis",
    where: Where | None = None,
    best: str | None = None,
    include_diverged: bool = False,
) -> pd.DataFrame:
    """A row per configuration, with the columns of `aggregate --format csv`.

    `best` names a metric, and keeps the setting of each optimizer that does best on it.
    """
    summary = summarise_runs(as_paths(folders), variant, as_filter(where), best, include_diverged)
    warn_about(summary.problems)
    return pd.DataFrame(summary.records())


def load_runs(
    folders: Folders, *, variant: str = "thesis", where: Where | None = None
) -> pd.DataFrame:
    """A row per run: the settings that differ, `seed`, the metrics, `diverged` and `folder`."""
    items, problems = collect(
        as_paths(folders), lambda r: measure_run(r, variant), as_filter(where)
    )
    warn_about(problems)
    groups = pool(items, include_diverged=True)
    keys = differing(groups)
    return pd.DataFrame(
        {key: group.setting(key) for key in keys}
        | {"seed": run.seed, **run.value.overall, **run.value.counts}
        | {"diverged": run.diverged, "folder": str(run.folder), **run.value.floor}
        for group in groups
        for run in group.runs
    )


def compare_runs(
    folders: Folders,
    *,
    metrics: Sequence[str] = ("ACC", "min-ACC", "GD", "TBP"),
    baseline: Where | None = None,
    variant: str = "thesis",
    where: Where | None = None,
) -> pd.DataFrame:
    """A row per metric and pair of configurations, with the columns of `compare --format csv`."""
    from stability_gap.analysis.comparisons import compare  # SciPy is slow to import.

    names = checked_metrics([metrics] if isinstance(metrics, str) else metrics)
    summary = summarise_runs(as_paths(folders), variant, as_filter(where))
    differences, notes = compare(summary, names, as_filter(baseline))
    warn_about(summary.problems + notes)
    return pd.DataFrame([difference.record() for difference in differences])


def load_curves(folders: Folders, *, where: Where | None = None) -> pd.DataFrame:
    """A row per evaluation: the settings that differ, `seed`, `task`, `step` and `accuracy`."""
    items, problems = collect(as_paths(folders), lambda run: run.curves, as_filter(where))
    warn_about(problems)
    groups = pool(items, include_diverged=True)
    keys, frames = differing(groups), []
    for group in groups:
        for run in group.runs:
            tasks, rows = np.nonzero(~np.isnan(run.value.accuracy.T))
            columns = {key: [group.setting(key)] * len(rows) for key in keys}
            values = {"step": run.value.steps[rows], "accuracy": run.value.accuracy[rows, tasks]}
            labels = {"seed": run.seed, "task": tasks + 1}
            frames.append(pd.DataFrame(columns | labels | values | {"diverged": run.diverged}))
    return pd.concat(frames, ignore_index=True)


def load_probes(folders: Folders, *, where: Where | None = None) -> pd.DataFrame:
    """A row per reading: the settings that differ, `seed`, `probe`, `series`, `x` and `value`."""
    items, problems = collect(as_paths(folders), lambda run: run.probes, as_filter(where))
    warn_about(problems)
    groups = pool(items, include_diverged=True)
    keys = differing(groups)
    rows = [
        (*map(group.setting, keys), run.seed, probe, series, *point, run.diverged)
        for group in groups
        for run in group.runs
        for probe, lines in run.value.items()
        for series, points in lines.items()
        for point in points.items()
    ]
    return pd.DataFrame(rows, columns=[*keys, "seed", "probe", "series", "x", "value", "diverged"])
