"""From the files that a user names to runs with curves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from stability_gap.errors import InputError
from stability_gap.logs import callback_keys, own_files
from stability_gap.logs.conventions import count_updates
from stability_gap.logs.divergence import diverged_at
from stability_gap.logs.lightning import with_first_loader_whole
from stability_gap.logs.naming import choose
from stability_gap.logs.ordering import check_order, in_order
from stability_gap.logs.plausibility import (
    check_accuracies,
    check_losses,
    check_orientation,
    check_range,
)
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
from stability_gap.logs.values import in_percent
from stability_gap.logs.words import task_number
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.scores import ACCURACY

FILES = ("tasks", "runs", "phases")


@dataclass(frozen=True)
class Reading:
    """How a log was read. Every result and every stored run states it."""

    layout: str
    columns: tuple[str, ...]
    step_column: str | None
    unit: str  # That an accuracy was logged in. For any other score, its name.
    offset: int
    step_scale: int  # The curves' steps per step of the log: 1, except for a task matrix.


@dataclass(frozen=True)
class LoggedRun:
    title: str  # Where it comes from.
    label: str  # The same without folders and endings, as a name.
    curves: Curves
    reading: Reading
    diverged_at: int | None  # The first step at which a value was not finite.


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
    diverged_at: int | None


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
    if len(scores := {one.choices.measured for one in found}) > 1:
        labels = " and ".join(sorted(score.label for score in scores))
        raise InputError(f"These logs hold unlike scores, {labels}. Measure each by itself.")
    if _are_tasks_of_one_run(found, choices):
        found = [_join_tasks(found, choices)]
    runs = []
    for chosen in found:
        with about(chosen.title):
            runs.append(_run(chosen))
    return runs


def _choose_tasks(log: Log, choices: Choices) -> _Chosen:
    stated = own_files.Stated()
    if log.layout == Layout.OURS:
        stated = own_files.read_stated(log.path, choices)
        choices = own_files.with_score(stated, choices)
    if choices.unit and choices.measured != ACCURACY:
        raise InputError("--unit is for accuracies. Another score's unit is --score-unit.")
    groups = choose(log, choices)
    series = [one for group in groups for one in group]
    check_size(len(series), MAX_TASKS, "tasks")
    tasks = {one.name: one.read() for one in series}
    if len(tasks) < len(series):
        raise InputError("two of the chosen columns have one name. Rename one of them.")
    if callback_keys.wrote(tasks) and choices.measured == ACCURACY:
        choices = replace(choices, score=ACCURACY, unit=choices.unit or "percent")
    if not own_files.is_partial(log.path):
        choices = own_files.with_switches(stated, choices)
    elif log.layout == Layout.OURS and not choices.columns:
        tasks, choices = own_files.trained_tasks(tasks, stated, choices)
    logged, choices = _with_values(log, tasks, choices)
    tasks, layout, offset = count_updates(log, chain_phases(logged, choices), choices)
    diverged = _earliest([stated.diverged_at, diverged_at(log.title, logged, tasks, choices)])
    tasks = {name: once_per_step(name, points, choices) for name, points in tasks.items()}
    parts = [
        in_order({s.name: tasks[s.name] for s in g if s.name in tasks}, choices) for g in groups
    ]
    tasks = {name: points for part, _ in parts for name, points in part.items()}
    if log.counts_tasks and choices.switches is None and all_steps(tasks)[-1] == len(tasks):
        choices = replace(choices, switches=tuple(range(1, len(tasks))))
    ordered = all(decided for _, decided in parts)
    log = replace(log, layout=layout)
    return _Chosen(log, log.title, tasks, list(tasks), ordered, offset, choices, diverged)


def _with_values(log: Log, tasks: Tasks, choices: Choices) -> tuple[Tasks, Choices]:
    """Refuse an empty curve, except for last tasks that need no evaluation."""
    kept = list(tasks)
    if log.layout == Layout.OURS or choices.past_tasks:
        needed = max(choices.past_tasks, 1)
        while len(kept) > needed and not len(tasks[kept[-1]].steps):
            choices.notes.append(f"'{kept.pop()}' has no values, so that task is not measured")
    for name in kept:
        if not len(tasks[name].steps):
            cause = "no finite values" if tasks[name].not_finite else "no values"
            raise InputError(f"'{name}' has {cause}. Choose the tasks with --columns.")
    if len(kept) < len(tasks) == len(choices.switches or ()) + 1:
        choices = replace(choices, partial=True)
    return {name: tasks[name] for name in kept}, choices


def _earliest(steps: Sequence[int | None]) -> int | None:
    return min((step for step in steps if step is not None), default=None)


def _run(chosen: _Chosen) -> LoggedRun:
    log, choices = chosen.log, chosen.choices
    if choices.measured == ACCURACY:
        tasks, unit = in_percent(chosen.tasks, choices.unit)
    else:
        tasks, unit = chosen.tasks, choices.measured.name
        check_range(tasks, choices.measured)
    curves, scale = timeline(tasks, choices), 1
    if log.layout != Layout.OURS:  # Our steps are always updates.
        curves, scale = spread_tasks(curves, choices)
    if log.layout != Layout.AVALANCHE and (scale > 1 or log.step_column is None):
        check_orientation(curves, choices)
    check_accuracies(chosen.names, curves, choices)
    if log.layout != Layout.OURS:
        check_losses(chosen.names, curves, choices)
    check_order(list(tasks), curves, chosen.ordered, choices)
    reading = Reading(str(log.layout), tuple(tasks), log.step_column, unit, chosen.offset, scale)
    diverged = None if chosen.diverged_at is None else scale * chosen.diverged_at
    return LoggedRun(chosen.title, _label(log), curves, reading, diverged)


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
        return concatenate([points.later(phase * MAX_CELLS) for phase, points in phases])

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
    return replace(
        found[0],
        title=", ".join(tasks),
        tasks=tasks,
        names=names,
        choices=replace(choices, score=found[0].choices.score),
        diverged_at=_earliest([one.diverged_at for one in found]),
    )
