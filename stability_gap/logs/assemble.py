"""From the files that a user names to runs with curves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, takewhile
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


def read_runs(paths: Sequence[Path], choices: Choices) -> list[LoggedRun]:
    """Read files and folders as runs, or raise `InputError` with the flag that would settle it.

    What was decided without a flag is appended to `choices.notes`.
    """
    logs = read_logs(paths, choices)
    if choices.files == "phases":
        logs = [_join(logs)]
    elif len(logs) > 1 and choices.files != "runs":
        logs, choices = _join_if_tasks(logs, choices)
    runs = [_run(log, choices) for log in logs]
    if len(scores := {run.curves.score for run in runs}) > 1:
        labels = " and ".join(sorted(score.label for score in scores))
        raise InputError(f"These logs hold unlike scores, {labels}. Measure each by itself.")
    return runs


def read_control(path: Path, run: LoggedRun, choices: Choices) -> LoggedRun:
    """Read the log of a run's control: the old tasks' columns, with the run's switches."""
    switches = tuple(switch // run.reading.step_scale for switch in run.curves.switches)
    choices = replace(choices, switches=switches, score=run.curves.score, end=None, partial=True)
    log, *others = read_logs([path], choices)
    if others:
        raise InputError(f"{path} holds several runs, and a control is one.")
    first, *later = run.reading.columns[: max(len(switches), 1)]
    if not log.has(first) and first.endswith("/dataloader_idx_0"):  # Lightning's only loader.
        first = first.removesuffix("/dataloader_idx_0")
    return _run(log, replace(choices, columns=(first, *takewhile(log.has, later))))


def _join(logs: Sequence[Log]) -> Log:
    """Join logs one after the other. Series of one name become one."""
    parts: dict[str, list[pd.DataFrame]] = {}
    for index, log in enumerate(logs):
        for name, points in log.series.items():
            # No log has as many records as MAX_CELLS, so those of different logs stay apart.
            parts.setdefault(name, []).append(
                points.assign(record=points["record"] + index * MAX_CELLS)
            )
    series = {name: pd.concat(frames, ignore_index=True) for name, frames in parts.items()}
    faults = {name: fault for log in logs for name, fault in log.faults.items()}
    return replace(logs[0], series=series, faults=faults, cells=None)


def _join_if_tasks(logs: list[Log], choices: Choices) -> tuple[list[Log], Choices]:
    """Join logs of one curve each, as TensorBoard exports them, if they are one run's tasks.

    Without --files, they are if their names' numbers or their first steps all differ.
    """
    curves = []
    for log in logs:
        with about(log.title):
            name, *others = chain(*_task_series(log, choices))
        if others and choices.files:
            raise InputError("--files tasks needs one curve per file. Choose it with --columns.")
        if others:
            return logs, choices
        curves.append(name)
    numbers = {
        parse(f"{log.label} {name}", ACCURACY).number
        for log, name in zip(logs, curves, strict=True)
    }
    if choices.files is None and len(numbers) == 1 and None not in numbers:  # Runs of one task.
        return logs, choices
    names = list(curves)
    if len(set(curves)) < len(logs):
        names = [f"{log.title} {name}" for log, name in zip(logs, curves, strict=True)]
    # Each file keeps the rest of its series, such as Lightning's epochs.
    joined = _join(
        [
            replace(
                log, series={new if key == old else key: own for key, own in log.series.items()}
            )
            for log, old, new in zip(logs, curves, names, strict=True)
        ]
    )
    named = dict(zip(names, task_names(curves, choices.measured), strict=True))
    if choices.files is None:
        names, is_settled = in_order({name: joined.series[name] for name in names}, choices)
        if not is_settled:
            raise Unsettled(
                "Each file holds one curve. Say whether they are the tasks of one run, in order, "
                "or runs:",
                [["--files", "tasks"], ["--files", "runs"]],
            )
    joined = replace(joined, task_names={name: named[name] for name in names})
    return [joined], replace(choices, columns=())


def _run(log: Log, choices: Choices) -> LoggedRun:
    with about(log.title):
        log = producers.with_first_loader_whole(log)
        if log.layout == Layout.OURS:
            log, choices = own_files.with_record(log, choices)
        if choices.unit and choices.measured != ACCURACY:
            raise InputError("--unit is for accuracies. Another score's unit is --score-unit.")
        groups = _task_series(log, choices)
        tasks = {name: values.evaluations(log.series[name], choices) for name in chain(*groups)}
        if producers.callback_wrote(list(tasks)) and choices.measured == ACCURACY:
            choices = replace(choices, score=ACCURACY, unit=choices.unit or "percent")
        tasks, choices = _without_empty_last_tasks(log, tasks, choices)

        producers.check_not_per_batch(log, tasks, choices)
        tasks = timeline.chain_phases(log, tasks, choices)
        tasks, layout, offset = producers.count_updates(log, tasks, choices)
        tasks = {name: timeline.once_per_step(name, own, choices) for name, own in tasks.items()}
        tasks, diverged_at = values.finite_part(log.title, tasks, choices)
        if log.counts_tasks and choices.switches is None and all_steps(tasks)[-1] == len(tasks):
            choices = replace(choices, switches=tuple(range(1, len(tasks))))

        orders = [in_order({n: tasks[n] for n in group if n in tasks}, choices) for group in groups]
        tasks = {name: tasks[name] for order, _ in orders for name in order}
        log = replace(log, layout=layout)
        curves, unit, scale = _curves(log, tasks, choices)
        checks.check_order(list(tasks), curves, all(settled for _, settled in orders), choices)
    reading = Reading(str(layout), tuple(tasks), log.step_column, unit, offset, scale)
    breaks = [scale * step for step in (diverged_at, log.diverged_at) if step is not None]
    return LoggedRun(log.path, log.title, log.label, curves, reading, min(breaks, default=None))


def _task_series(log: Log, choices: Choices) -> list[list[str]]:
    """Return the tasks' series as `tasks.choose` does, and note those that are left out."""
    if not choices.columns and (keys := producers.callback_tasks(log, choices)):
        groups = [list(keys)]
    else:
        try:
            groups = choose(log, producers.candidates(log), choices)
        except InputError as error:
            if choices.columns or not (flags := producers.callback_score_flags(log.series)):
                raise
            readings = error.readings if isinstance(error, Unsettled) else []
            raise Unsettled(str(error), flags + readings) from None
    chosen = set(chain(*groups))
    check_size(len(chosen), MAX_TASKS, "tasks")
    if left_out := [name for name in log.series if name not in chosen]:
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


def _curves(log: Log, tasks: Tasks, choices: Choices) -> tuple[Curves, str, int]:
    """Return the named and checked curves, with `Reading.unit` and `Reading.step_scale`."""
    unit = choices.measured.name
    if choices.measured == ACCURACY:
        tasks, unit = values.in_percent(tasks, choices.unit)
    else:
        values.check_range(tasks, choices.measured)
    curves = timeline.to_curves(tasks, choices)
    names = (*_names(log, list(tasks), choices), *[None] * curves.tasks)
    curves = replace(curves, names=names[: curves.tasks])
    scale = 1
    if log.layout != Layout.OURS:  # Our steps are always updates.
        curves, scale = timeline.spread_tasks(curves, choices)
    if log.layout != Layout.AVALANCHE and (scale > 1 or log.step_column is None):
        checks.check_orientation(curves, choices)
    if log.layout != Layout.OURS or choices.score is None:
        checks.check_score(list(tasks), curves, unit, choices)
    return curves, unit, scale


def _names(log: Log, series: list[str], choices: Choices) -> list[str | None]:
    """Return what the user calls each task. Our own files also name last tasks without values."""
    if log.task_names:
        return [log.task_names[name] for name in (series if choices.columns else log.task_names)]
    if log.layout == Layout.AVALANCHE:  # It only numbers its experiences.
        return []
    if producers.callback_wrote(series):
        keys = producers.callback_tasks(log, choices)
        if others := [name for name in series if name not in keys]:
            message = f"{listing(others)} hold no {choices.measured.name}. Give their score:"
            raise Unsettled(message, producers.callback_score_flags(others))
        return [keys[name] for name in series]
    return task_names(series, choices.measured)
