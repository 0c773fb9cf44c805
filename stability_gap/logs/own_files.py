"""This package's own `curves.csv`, and the `partial.csv` of a recorded run that did not finish."""

import re
from dataclasses import replace
from pathlib import Path

from stability_gap.logs.series import Choices, Tasks, all_steps
from stability_gap.runs import store

_PARTIAL = re.compile(r"partial(\.\d+)?\.csv")  # Shorter attempts at a run have a number.
_HEADER = re.compile(r"step(,task_\d+)+\r?\n")


def is_partial(path: Path) -> bool:
    return bool(_PARTIAL.fullmatch(path.name))


def is_own(path: Path, text: str) -> bool:
    """Whether the file has our header, and lies under our name for it in a run's folder."""
    in_run = any((path.parent / name).exists() for name in (store.RECORD, store.UNFINISHED))
    return in_run and (path.name == store.CURVES or is_partial(path)) and bool(_HEADER.match(text))


def without_cut_line(path: Path, text: str, choices: Choices) -> str:
    """Drop a partial.csv's last line if it has no line end: its 9 may have been 91.5."""
    if not is_partial(path) or not _HEADER.match(text) or text.endswith("\n"):
        return text
    line = text.count("\n") + 1
    choices.notes.append(f"the last line of {path}, line {line}, is cut off and is left out")
    return text[: text.rindex("\n") + 1]


def trained_tasks(tasks: Tasks, choices: Choices) -> tuple[Tasks, Choices]:
    """Return the tasks of a partial.csv that had an update, and the switches between them.

    The recorder first evaluates a task at its switch.
    """
    last = all_steps(tasks).max(initial=0)
    trained = {name: points for name, points in tasks.items() if (points.steps < last).any()}
    choices.notes.append(f"the run did not finish, so it is measured up to step {last}")
    starts = [int(points.steps.min()) for points in trained.values()]
    if choices.switches is not None or starts[:1] != [0] or starts != sorted(set(starts)):
        return tasks, choices
    if len(trained) < len(tasks):
        choices.notes.append("a task that had no update yet is left out")
    return trained, replace(choices, switches=tuple(starts[1:]))
