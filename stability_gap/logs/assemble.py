"""From the files that a user names to runs with curves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

import pandas as pd

from stability_gap.errors import InputError
from stability_gap.logs import checks, own_files, producers, timeline, values
from stability_gap.logs.readers import read_logs
from stability_gap.logs.series import (
    MAX_CELLS,
    MAX_TASKS,
    Choices,
    Layout,
    Log,
    Tasks,
    Unsettled,
    about,
    all_steps,
    check_size,
    listing,
)
from stability_gap.logs.tasks import choose, in_order, parse, task_names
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
    path: Path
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
    tasks: Tasks  # By the name of their series or, where each task is a file, of that.
    series: list[str]
    names: list[str | None]  # What the user calls the tasks.
    order_is_settled: bool  # By anything but the order of the file's columns.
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
            found.append(_choose_tasks(producers.with_first_loader_whole(log), choices))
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


def read_control(path: Path, run: LoggedRun, choices: Choices) -> LoggedRun:
    """Read the log of a run's control: the old tasks' columns, with the run's switches."""
    switches = tuple(switch // run.reading.step_scale for switch in run.curves.switches)
    flags = replace(choices, switches=switches, score=run.curves.score, end=None, partial=True)
    logs = read_logs([path], flags)
    if len(logs) > 1:
        raise InputError(f"{path} holds {len(logs)} runs, and a control is one.")
    old = run.reading.columns[: len(switches)]
    log = producers.with_first_loader_whole(logs[0])
    later = takewhile(lambda name: name in log.rows, old[1:])
    with about(log.title):
        return _run(_choose_tasks(log, replace(flags, columns=(old[0], *later))))


def _choose_tasks(log: Log, choices: Choices) -> _Chosen:
    stated = own_files.Stated()
    if log.layout == Layout.OURS:
        stated = own_files.read_stated(log.path, choices)
        choices = own_files.with_score(stated, choices)
    if choices.unit and choices.measured != ACCURACY:
        raise InputError("--unit is for accuracies. Another score's unit is --score-unit.")

    groups = _task_series(log, choices)
    series = [name for group in groups for name in group]
    tasks = {name: values.evaluations(log.points(name), choices) for name in series}
    if producers.callback_wrote(series) and choices.measured == ACCURACY:
        choices = replace(choices, score=ACCURACY, unit=choices.unit or "percent")
    if not own_files.is_partial(log.path):
        choices = own_files.with_switches(stated, choices)
    elif log.layout == Layout.OURS and not choices.columns:
        tasks, choices = own_files.trained_tasks(tasks, stated, choices)
    tasks, choices = _without_empty_last_tasks(log, tasks, choices)

    producers.check_not_per_batch(log, tasks, choices)
    tasks = timeline.chain_phases(log, tasks, choices)
    tasks, layout, offset = producers.count_updates(log, tasks, choices)
    tasks = {name: timeline.once_per_step(name, points, choices) for name, points in tasks.items()}
    tasks, diverged_at = values.finite_part(log.title, tasks, choices)
    if log.counts_tasks and choices.switches is None and all_steps(tasks)[-1] == len(tasks):
        choices = replace(choices, switches=tuple(range(1, len(tasks))))

    orders = [in_order({n: tasks[n] for n in group if n in tasks}, choices) for group in groups]
    series = [name for order, _ in orders for name in order]
    log = replace(log, layout=layout)
    return _Chosen(
        log,
        log.title,
        tasks={name: tasks[name] for name in series},
        series=series,
        names=_names(log, series, stated, choices),
        order_is_settled=all(settled for _, settled in orders),
        offset=offset,
        choices=choices,
        diverged_at=_earliest([stated.diverged_at, diverged_at]),
    )


def _task_series(log: Log, choices: Choices) -> list[list[str]]:
    """Return the tasks' series as `tasks.choose` does, and note those that are left out."""
    if not choices.columns and (keys := producers.callback_tasks(log, choices)):
        groups = [list(keys)]
    else:
        try:
            groups = choose(log, producers.candidates(log), choices)
        except InputError as error:
            if choices.columns or not (flags := producers.callback_score_flags(log.names)):
                raise
            readings = error.readings if isinstance(error, Unsettled) else []
            raise Unsettled(str(error), flags + readings) from None
    chosen = {name for group in groups for name in group}
    check_size(len(chosen), MAX_TASKS, "tasks")
    if left_out := [name for name in log.names if name not in chosen]:
        choices.notes.append(f"left out {listing(left_out)}; --columns chooses the tasks")
    for name, fault in log.faults.items():
        if name in chosen:
            raise InputError(fault)
    return groups


def _without_empty_last_tasks(log: Log, tasks: Tasks, choices: Choices) -> tuple[Tasks, Choices]:
    """Refuse an empty curve, except for last tasks that need no evaluation."""
    kept = list(tasks)
    if log.layout == Layout.OURS or choices.past_tasks:
        while len(kept) > max(choices.past_tasks, 1) and tasks[kept[-1]].empty:
            choices.notes.append(f"'{kept.pop()}' has no values, so that task is not measured")
    for name in kept:
        if tasks[name].empty:
            raise InputError(f"'{name}' has no values. Choose the tasks with --columns.")
    if len(kept) < len(tasks) == len(choices.switches or ()) + 1:
        choices = replace(choices, partial=True)
    return {name: tasks[name] for name in kept}, choices


def _names(
    log: Log, series: list[str], stated: own_files.Stated, choices: Choices
) -> list[str | None]:
    """Return what the user calls each task. Our own files also name last tasks without values."""
    if log.layout == Layout.OURS:
        return [stated.name_of(name) for name in (series if choices.columns else log.names)]
    if log.layout == Layout.AVALANCHE:  # It only numbers its experiences.
        return [None] * len(series)
    if producers.callback_wrote(series):
        keys = producers.callback_tasks(log, choices)
        if others := [name for name in series if name not in keys]:
            message = f"{listing(others)} hold no {choices.measured.name}. Give their score:"
            raise Unsettled(message, producers.callback_score_flags(others))
        return [keys[name] for name in series]
    return task_names(series, choices.measured)


def _earliest(steps: Sequence[int | None]) -> int | None:
    return min((step for step in steps if step is not None), default=None)


def _run(chosen: _Chosen) -> LoggedRun:
    log = chosen.log
    choices = chosen.choices
    tasks = chosen.tasks
    unit = choices.measured.name
    if choices.measured == ACCURACY:
        tasks, unit = values.in_percent(tasks, choices.unit)
    else:
        values.check_range(tasks, choices.measured)
    curves = timeline.to_curves(tasks, choices)
    names = (*chosen.names, *[None] * curves.tasks)[: curves.tasks]
    curves = replace(curves, names=names)
    scale = 1
    if log.layout != Layout.OURS:  # Our steps are always updates.
        curves, scale = timeline.spread_tasks(curves, choices)
    if log.layout != Layout.AVALANCHE and (scale > 1 or log.step_column is None):
        checks.check_orientation(curves, choices)
    if log.layout != Layout.OURS or choices.score is None:
        checks.check_score(chosen.series, curves, unit, choices)
    checks.check_order(list(tasks), curves, chosen.order_is_settled, choices)
    reading = Reading(str(log.layout), tuple(tasks), log.step_column, unit, chosen.offset, scale)
    diverged_at = None if chosen.diverged_at is None else scale * chosen.diverged_at
    return LoggedRun(log.path, chosen.title, _label(log), curves, reading, diverged_at)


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
    # No log has as many records as MAX_CELLS, so those of different phases stay apart.
    frames = [
        log.frame.assign(record=log.frame["record"] + phase * MAX_CELLS)
        for phase, log in enumerate(logs)
    ]
    return replace(
        logs[0],
        names=list(dict.fromkeys(name for log in logs for name in log.names)),
        frame=pd.concat(frames, ignore_index=True),
        faults={name: fault for log in logs for name, fault in log.faults.items()},
        cells=None,
    )


def _file_numbers(found: Sequence[_Chosen]) -> list[int | None]:
    """Return the task's number that each log of one curve has in its name, or in its series'."""
    return [parse(f"{_label(one.log)} {one.series[0]}", ACCURACY).number for one in found]


def _first_steps(found: Sequence[_Chosen]) -> list[int]:
    return [int(all_steps(one.tasks)[0]) for one in found]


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
    if len(set(_first_steps(found))) == len(found):
        return True
    raise Unsettled(
        "Each file holds one curve. Say whether they are the tasks of one run, in order, or runs:",
        [["--files", "tasks"], ["--files", "runs"]],
    )


def _join_tasks(found: Sequence[_Chosen], choices: Choices) -> _Chosen:
    """Join logs of one curve each, by their numbers or starts unless --files gives their order."""
    if len({one.offset for one in found}) > 1:
        raise InputError("These files count their steps in different ways. Give one --offset.")
    if choices.files is None:
        numbers = _file_numbers(found)
        keys = _first_steps(found) if None in numbers else [number or 0 for number in numbers]
        found = [found[index] for index in sorted(range(len(found)), key=lambda i: keys[i])]
    tasks = {one.title: one.tasks[one.series[0]] for one in found}
    names = [one.names[0] for one in found]
    return replace(
        found[0],
        title=", ".join(tasks),
        tasks=tasks,
        series=[one.series[0] for one in found],
        names=[name if names.count(name) == 1 else None for name in names],
        choices=replace(choices, score=found[0].choices.score),
        diverged_at=_earliest([one.diverged_at for one in found]),
    )
