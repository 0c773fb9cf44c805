"""From the files that a user names to runs with curves."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stability_gap.errors import InputError
from stability_gap.logs.naming import guessed, named, task_number
from stability_gap.logs.readers import about, read_logs
from stability_gap.logs.series import MAX_TASKS, Choices, Log, Points, check_size
from stability_gap.logs.timing import timeline
from stability_gap.logs.values import in_percent, once_per_step
from stability_gap.metrics.curves import Curves

FILES = ("tasks", "runs")


@dataclass(frozen=True)
class LoggedRun:
    title: str  # Where it comes from.
    label: str  # The same without folders and endings, as a name.
    tasks: list[str]
    curves: Curves


def _stem(path: Path) -> str:
    if path.is_dir():
        return path.resolve().name
    # Lightning and we give every run's file one name.
    return path.resolve().parent.name if path.stem in ("metrics", "curves") else path.stem


def _label(log: Log) -> str:
    return f"{_stem(log.path)} {log.run}".strip()


def _tasks(log: Log, choices: Choices) -> dict[str, Points]:
    with about(log.title):
        series = named(log.series, choices.columns) if choices.columns else guessed(log.series)
        check_size(len(series), MAX_TASKS, "tasks")
        tasks = {one.name: once_per_step(one.name, one.read(), choices) for one in series}
        if len(tasks) < len(series):
            raise InputError("two of the chosen columns have one name. Rename one of them.")
        for name, points in tasks.items():
            if not len(points.steps):
                raise InputError(f"'{name}' has no values. Choose the tasks with --columns.")
    return tasks if choices.columns or _numbered(list(tasks)) else _by_start(tasks)


def _numbered(names: Sequence[str]) -> bool:
    return None not in map(task_number, names)


def _by_start(tasks: dict[str, Points]) -> dict[str, Points]:
    return dict(sorted(tasks.items(), key=lambda task: task[1].steps[0]))


def _as_one_run(
    found: Sequence[dict[str, Points]], numbers: Sequence[int | None], choices: Choices
) -> bool:
    """Whether logs of one curve each are the tasks of a run, as TensorBoard exports them."""
    if len(found) == 1 or any(len(tasks) > 1 for tasks in found):
        if choices.files == "tasks" and len(found) > 1:
            raise InputError("--files tasks needs one curve per file. Choose it with --columns.")
        return False
    if choices.files:
        return choices.files == "tasks"
    starts = {points.steps[0] for tasks in found for points in tasks.values()}
    if None not in numbers and len(set(numbers)) in (1, len(found)):
        return len(set(numbers)) > 1
    if len(starts) == len(found):
        return True
    raise InputError(
        "Each file holds one curve. Give --files tasks if they are the tasks of one run, in "
        "order, or --files runs if each is a run."
    )


def _run(title: str, label: str, tasks: dict[str, Points], choices: Choices) -> LoggedRun:
    with about(title):
        curves = timeline(list(in_percent(tasks, choices).values()), choices)
    return LoggedRun(title, label, list(tasks), curves)


def read_runs(paths: Sequence[Path], choices: Choices) -> list[LoggedRun]:
    logs = read_logs(paths, choices)
    found = [_tasks(log, choices) for log in logs]
    pairs = list(zip(logs, found, strict=True))
    numbers = [task_number(f"{_label(log)} {min(tasks)}") for log, tasks in pairs]
    if not _as_one_run(found, numbers, choices):
        return [_run(log.title, _label(log), tasks, choices) for log, tasks in pairs]
    merged = {log.title: points for log, tasks in pairs for points in tasks.values()}
    if choices.files is None and None in numbers:
        merged = _by_start(merged)
    elif choices.files is None:
        merged = {name: merged[name] for _, name in sorted(zip(numbers, merged, strict=True))}
    return [_run(", ".join(merged), _label(logs[0]), merged, choices)]
