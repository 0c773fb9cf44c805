"""What outputs on several runs call a task. Tasks are counted from 1 here."""

from collections.abc import Iterable, Sequence
from typing import Any

from stability_gap.analysis.pooling import Group
from stability_gap.metrics.curves import TaskNames, task_label
from stability_gap.metrics.definitions import SWING_METRICS

OF_ALL_TASKS = ("ACC", "anytime-ACC", "WC-ACC", *SWING_METRICS)  # They mix old and new tasks.
TASK_COLUMNS = ("old_tasks", "new_task")


def names_in(groups: Iterable[Group[Any]]) -> list[TaskNames]:
    """Return the distinct lists of task names, of which each configuration has one."""
    namings = ([run.value.names for run in group.runs] for group in groups)
    return list(dict.fromkeys(max(own, key=any) for own in namings if own))


def has_names(groups: Iterable[Group[Any]]) -> bool:
    return any(map(any, names_in(groups)))


def task_list(namings: Sequence[TaskNames], tasks: Iterable[int]) -> str:
    """List tasks within a sentence, as in "English, task 2"."""
    return ", ".join(task_label(namings, task, "task") for task in tasks)


def task_columns(namings: Sequence[TaskNames], measured: Sequence[int]) -> dict[str, str]:
    """Return `TASK_COLUMNS`: those of the `measured` tasks that are old, and the last task."""
    last = max(map(len, namings), default=0)
    old = task_list(namings, (task for task in measured if task < last))
    new = task_list(namings, (task for task in measured if task == last))
    return dict(zip(TASK_COLUMNS, (old, new), strict=True))


def tasks_of(group: Group[Any]) -> dict[str, str]:
    return task_columns(names_in([group]), group.conditions["tasks_measured"])
