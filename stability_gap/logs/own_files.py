"""Our own `curves.csv`, and the `partial.csv` of a recording that did not finish."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stability_gap.errors import InputError
from stability_gap.logs.series import Choices, Tasks, all_steps
from stability_gap.metrics.scores import ACCURACY, Score, score_of
from stability_gap.runs import store

_PARTIAL = re.compile(r"partial(\.\d+)?\.csv")  # Shorter attempts at a run have a number.
_HEADER = re.compile(r"step(,task_\d+)+\n")
_ATTEMPT_FORMAT = 1


@dataclass(frozen=True)
class Stated:
    """What the JSON files beside one of our files say about its curves."""

    score: Score | None = None
    switches: tuple[int, ...] | None = None
    names: tuple[str | None, ...] = ()
    end: int | None = None
    diverged_at: int | None = None

    def name_of(self, column: str) -> str | None:
        """Return the name of the task in a column such as `task_2`."""
        return {f"task_{task}": name for task, name in enumerate(self.names, 1)}.get(column)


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


def read_stated(path: Path, choices: Choices) -> Stated:
    """Read what belongs to a file that `is_own`.

    All attempts at a run have one score, but each has its own tasks. unfinished.json describes the
    latest attempt, so it counts for an attempt without a file of its own only if that is alone.
    """
    record = _read(path.with_name(store.RECORD), store.FORMAT_VERSION, choices)
    unfinished = _read(path.with_name(store.UNFINISHED), store.FORMAT_VERSION, choices)
    if not is_partial(path):
        return record or Stated(unfinished.score if unfinished else None)
    run = unfinished or record or Stated()
    if attempt := _read(path.with_name(f"tasks.{path.stem}.json"), _ATTEMPT_FORMAT, choices):
        return replace(attempt, score=run.score)
    is_alone = sum(map(is_partial, path.parent.iterdir())) == 1
    if unfinished and is_alone:
        return unfinished
    choices.notes.append(f"no record of the attempt in {path} says whether it diverged")
    return Stated(run.score)


def _read(path: Path, newest_format: int, choices: Choices) -> Stated | None:
    if not path.exists():
        return None
    try:
        record = json.loads(path.read_text(encoding="utf-8-sig"))
        if record.get("format_version", 1) <= newest_format:
            return _stated(record)
    except (OSError, ValueError, TypeError, AttributeError, OverflowError):
        choices.notes.append(f"{path} cannot be read, so it gives neither score nor switches")
        return None
    raise InputError(f"its {path.name} has a newer format. Upgrade stability-gap to read it.")


def _stated(record: dict[str, Any]) -> Stated:
    def step(key: str) -> int | None:
        return None if record.get(key) is None else int(record[key])

    switches = tuple(map(int, record.get("switches", ())))
    return Stated(
        score=score_of(record.get("config", {})),
        switches=switches if "switches" in record and _increase(switches) else None,
        names=tuple(None if name is None else str(name) for name in record.get("task_names", ())),
        end=step("steps"),
        diverged_at=step("diverged_at"),
    )


def _increase(switches: tuple[int, ...]) -> bool:
    later = switches[switches.count(0) :]
    return all(step > before for before, step in zip((0, *later), later, strict=False))


def with_score(stated: Stated, choices: Choices) -> Choices:
    """Return the choices with the stated score, or raise `InputError` if --score is another."""
    if stated.score is None:
        return choices
    if choices.score not in (None, stated.score):
        direction = "higher" if stated.score.higher_is_better else "lower"
        raise InputError(
            f"its run recorded the {stated.score.label}, of which {direction} is better. "
            "Leave out --score, which says otherwise."
        )
    unit = choices.unit or ("percent" if stated.score == ACCURACY else None)
    return replace(choices, score=stated.score, unit=unit)


def with_switches(stated: Stated, choices: Choices) -> Choices:
    """Return the choices with a finished run's switches and end, unless flags change its steps."""
    if stated.switches is None or choices.columns or choices.offset:
        return choices
    if choices.switches not in (None, stated.switches):
        choices.notes.append(f"--switches replaces its run's own, {list(stated.switches)}")
        return choices
    return replace(choices, switches=stated.switches, end=choices.end or stated.end)


def trained_tasks(tasks: Tasks, stated: Stated, choices: Choices) -> tuple[Tasks, Choices]:
    """Return the tasks of a partial.csv that had an update, and the switches between them.

    The recorder first evaluates a task at its switch. Only `stated` has the switch to a last task
    without test data, whose column is empty.
    """
    last = int(all_steps(tasks).max(initial=0))
    choices.notes.append(f"the run did not finish, so it is measured up to step {last}")
    choices = replace(choices, end=choices.end or last)
    starts = tuple(int(points["step"].min()) for points in tasks.values() if len(points))
    if choices.switches is not None or starts[:1] != (0,) or not last:
        return tasks, choices
    switches = starts[1:]
    if len(starts) < len(tasks):
        switches = (stated.switches or ())[: len(tasks) - 1]
        if len(switches) != len(starts) or switches[:-1] != starts[1:]:
            raise InputError(
                "its last task has no values, and no record of this attempt says when it began. "
                "Give --switches."
            )
    if not _increase(switches):
        return tasks, choices
    switches = tuple(switch for switch in switches if switch < last)
    trained = dict(list(tasks.items())[: len(switches) + 1])
    if len(trained) < len(tasks):
        choices.notes.append("a task that had no update yet is left out")
    return trained, replace(choices, switches=switches)
