"""From the files that a user names to runs with curves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from stability_gap.errors import InputError
from stability_gap.logs.conventions import count_updates
from stability_gap.logs.lightning import with_first_loader_whole
from stability_gap.logs.naming import choose
from stability_gap.logs.ordering import check_order, in_order
from stability_gap.logs.own_files import is_partial, trained_tasks
from stability_gap.logs.plausibility import check_accuracies, check_orientation
from stability_gap.logs.readers import read_logs
from stability_gap.logs.restarts import chain_phases, once_per_step
from stability_gap.logs.series import (
    MAX_CELLS,
    MAX_TASKS,
    Choices,
    Layout,
    Log,
    Points,
    Series,
    Tasks,
    about,
    all_steps,
    check_size,
    concatenate,
)
from stability_gap.logs.timing import spread_tasks, timeline
from stability_gap.logs.values import in_percent, mirror_losses
from stability_gap.logs.words import task_number
from stability_gap.metrics.curves import Curves

FILES = ("tasks", "runs", "phases")


@dataclass(frozen=True)
class Reading:
    """How a log was read. Every result and every stored run states it."""

    layout: str
    columns: tuple[str, ...]
    step_column: str | None
    unit: str
    offset: int
    step_scale: int  # The curves' steps per step of the log: 1, except for a task matrix.


@dataclass(frozen=True)
class LoggedRun:
    title: str  # Where it comes from.
    label: str  # The same without folders and endings, as a name.
    curves: Curves  # Under --score loss, they hold 100 minus the loss.
    reading: Reading


@dataclass(frozen=True)
class _Chosen:
    """The tasks of one log, in order and with true steps."""

    log: Log
    title: str
    tasks: Tasks
    names: list[str]  # Of their series. Where each task is a file, `tasks` has the file's.
    ordered: bool  # Whether anything but the order of the file's columns gave their order.
    offset: int
    choices: Choices  # With what the layout settles.


def read_runs(paths: Sequence[Path], choices: Choices) -> list[LoggedRun]:
    """Read files and folders as runs, or raise `InputError` with the flag that would settle it.

    What was decided without a flag is appended to `choices.notes`.
    """
    logs = read_logs(paths, choices)
    if choices.files == "phases":
        logs = [_join_phases(logs)]
    found = []
    for log in logs:
        with about(log.title):
            found.append(_choose_tasks(with_first_loader_whole(log), choices))
    if _are_tasks_of_one_run(found, choices):
        found = [_join_tasks(found, choices)]
    runs = []
    for chosen in found:
        with about(chosen.title):
            runs.append(_run(chosen))
    return runs


def _choose_tasks(log: Log, choices: Choices) -> _Chosen:
    groups = choose(log.series, choices)
    series = [one for group in groups for one in group]
    check_size(len(series), MAX_TASKS, "tasks")
    tasks = {one.name: one.read() for one in series}
    if len(tasks) < len(series):
        raise InputError("two of the chosen columns have one name. Rename one of them.")
    if log.layout == Layout.OURS and is_partial(log.path) and not choices.columns:
        tasks, choices = trained_tasks(tasks, choices)
    for name, points in tasks.items():
        if not len(points.steps):
            raise InputError(f"'{name}' has no values. Choose the tasks with --columns.")
    tasks, layout, offset = count_updates(log, chain_phases(tasks, choices), choices)
    tasks = {name: once_per_step(name, points, choices) for name, points in tasks.items()}
    parts = [in_order({s.name: tasks[s.name] for s in g if s.name in tasks}) for g in groups]
    tasks = {name: points for part, _ in parts for name, points in part.items()}
    if layout == Layout.OURS:
        choices = replace(choices, unit=choices.unit or "percent")
    if log.counts_tasks and choices.switches is None and all_steps(tasks)[-1] == len(tasks):
        choices = replace(choices, switches=tuple(range(1, len(tasks))))
    ordered = all(decided for _, decided in parts)
    log = replace(log, layout=layout)
    return _Chosen(log, log.title, tasks, list(tasks), ordered, offset, choices)


def _run(chosen: _Chosen) -> LoggedRun:
    log, choices = chosen.log, chosen.choices
    if choices.score == "loss":
        tasks, unit = mirror_losses(chosen.tasks), "loss"
    else:
        tasks, unit = in_percent(chosen.tasks, choices.unit)
    curves, scale = timeline(tasks, choices), 1
    if log.layout != Layout.OURS:  # Our steps are always updates.
        curves, scale = spread_tasks(curves, choices)
    if log.layout != Layout.AVALANCHE and (scale > 1 or log.step_column is None):
        check_orientation(curves, choices)
    check_accuracies(chosen.names, curves, choices)
    check_order(list(tasks), curves, chosen.ordered, choices)
    reading = Reading(str(log.layout), tuple(tasks), log.step_column, unit, chosen.offset, scale)
    return LoggedRun(chosen.title, _label(log), curves, reading)


def _label(log: Log) -> str:
    if log.path.is_dir():
        stem = log.path.resolve().name
    elif log.path.stem in ("metrics", "curves"):  # Lightning and we give every run's file one name.
        stem = log.path.resolve().parent.name
    else:
        stem = log.path.stem
    return f"{stem} {log.run}".strip()


def _join_phases(logs: Sequence[Log]) -> Log:
    """Join the logs that each task's trainer wrote, in the order given."""
    parts: dict[str, list[tuple[int, Series]]] = {}
    for phase, log in enumerate(logs):
        for series in log.series:
            parts.setdefault(series.name, []).append((phase, series))

    def read(name: str) -> Points:
        phases = [(phase, series.read()) for phase, series in parts[name]]
        # No log has as many records as MAX_CELLS, so those of different phases stay apart.
        return concatenate([replace(p, records=p.records + i * MAX_CELLS) for i, p in phases])

    return replace(logs[0], series=[Series(name, partial(read, name)) for name in parts])


def _file_numbers(found: Sequence[_Chosen]) -> list[int | None]:
    return [task_number(f"{_label(one.log)} {min(one.tasks)}") for one in found]


def _are_tasks_of_one_run(found: Sequence[_Chosen], choices: Choices) -> bool:
    """Whether logs of one curve each are the tasks of a run, as TensorBoard exports them."""
    if len(found) == 1 or any(len(one.tasks) > 1 for one in found):
        if choices.files == "tasks" and len(found) > 1:
            raise InputError("--files tasks needs one curve per file. Choose it with --columns.")
        return False
    if choices.files:
        return choices.files == "tasks"
    numbers = _file_numbers(found)
    if None not in numbers and len(set(numbers)) in (1, len(found)):
        return len(set(numbers)) > 1
    if len({points.steps[0] for one in found for points in one.tasks.values()}) == len(found):
        return True
    raise InputError(
        "Each file holds one curve. Give --files tasks if they are the tasks of one run, in "
        "order, or --files runs if each is a run."
    )


def _join_tasks(found: Sequence[_Chosen], choices: Choices) -> _Chosen:
    """Join logs of one curve each, by their numbers or starts unless --files gives their order."""
    if len({one.offset for one in found}) > 1:
        raise InputError("These files count their steps in different ways. Give one --offset.")
    numbers = _file_numbers(found)
    if choices.files is None:
        starts = [int(points.steps[0]) for one in found for points in one.tasks.values()]
        keys = starts if None in numbers else [number or 0 for number in numbers]
        order = sorted(range(len(found)), key=lambda i: keys[i])
    else:
        order = list(range(len(found)))
    tasks = {found[i].title: points for i in order for points in found[i].tasks.values()}
    names = [found[i].names[0] for i in order]
    return replace(found[0], title=", ".join(tasks), tasks=tasks, names=names, choices=choices)
