"""Our own `curves.csv`, and the `partial.csv` of a recording that did not finish."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from stability_gap.errors import InputError
from stability_gap.logs.series import Choices, Log, all_steps
from stability_gap.metrics.scores import ACCURACY, score_of
from stability_gap.runs import store

_PARTIAL = re.compile(r"partial(\.\d+)?\.csv")  # Shorter attempts at a run have a number.
_HEADER = re.compile(r"step(,task_\d+)+\n")
_ATTEMPT_FORMAT = 1


def is_own(path: Path, text: str) -> bool:
    """Whether the file has our header, and lies under our name for it in a run's folder."""
    in_run = any((path.parent / name).exists() for name in (store.RECORD, store.UNFINISHED))
    is_named = path.name == store.CURVES or _PARTIAL.fullmatch(path.name)
    return in_run and bool(is_named and _HEADER.match(text))


def with_record(log: Log, choices: Choices) -> tuple[Log, Choices]:
    """Add what the JSON files beside one of our files say: its score, switches, names and end."""
    record = _record(log.path, choices)
    names = dict(zip(log.series, record.get("task_names", ()), strict=False))
    task_names = dict.fromkeys(log.series) | names
    log = replace(log, task_names=task_names, diverged_at=record.get("diverged_at"))
    if score := record.get("score"):
        if choices.score not in (None, score):
            raise InputError(f"its run recorded the {score.label}. Leave out --score.")
        unit = choices.unit or ("percent" if score == ACCURACY else None)
        choices = replace(choices, score=score, unit=unit)
    switches = record.get("switches")
    if choices.columns or choices.offset:
        return log, choices
    if log.path.name != store.CURVES:
        return _trained_part(log, switches or (), choices)
    if choices.switches in (None, switches):
        return log, replace(choices, switches=switches, end=choices.end or record.get("steps"))
    choices.notes.append(f"--switches replaces its run's own, {list(switches or ())}")
    return log, choices


def _record(path: Path, choices: Choices) -> dict[str, Any]:
    """Return the record of the attempt in `path`. All attempts at a run share only their score.

    unfinished.json describes the latest attempt, so it counts for an attempt without a file of its
    own only if that attempt is alone.
    """
    finished = _read(path.with_name(store.RECORD), store.FORMAT_VERSION, choices)
    latest = _read(path.with_name(store.UNFINISHED), store.FORMAT_VERSION, choices)
    shared = {"score": (latest or finished).get("score")}
    if path.name == store.CURVES:
        return finished or shared
    if attempt := _read(path.with_name(f"tasks.{path.stem}.json"), _ATTEMPT_FORMAT, choices):
        return attempt | shared
    if latest and sum(bool(_PARTIAL.fullmatch(file.name)) for file in path.parent.iterdir()) == 1:
        return latest
    choices.notes.append(f"no record of the attempt in {path} says whether it diverged")
    return shared


def _read(path: Path, newest_format: int, choices: Choices) -> dict[str, Any]:
    """Return a JSON file's keys, and its `score`. A missing or damaged file has none."""
    if not path.exists():
        return {}
    try:
        record = json.loads(path.read_text(encoding="utf-8-sig"))
        if record.get("format_version", 1) <= newest_format:
            switches = tuple(map(int, record["switches"])) if "switches" in record else None
            return record | {"switches": switches, "score": score_of(record.get("config", {}))}
    except (OSError, ValueError, TypeError, AttributeError, OverflowError):
        choices.notes.append(f"{path} cannot be read, so it gives neither score nor switches")
        return {}
    raise InputError(f"its {path.name} has a newer format. Upgrade stability-gap to read it.")


def _trained_part(log: Log, stated: tuple[int, ...], choices: Choices) -> tuple[Log, Choices]:
    """Keep the tasks of a partial.csv that had an update, and find the switches between them.

    The recorder first evaluates a task at its switch. Only the `stated` switches have that of a
    last task without test data, whose column is empty.
    """
    evaluated = {name: points.dropna() for name, points in log.series.items()}
    last = int(all_steps(evaluated).max(initial=0))
    choices.notes.append(f"the run did not finish, so it is measured up to step {last}")
    choices = replace(choices, end=choices.end or last)
    starts = tuple(int(points["step"].min()) for points in evaluated.values() if len(points))
    if choices.switches is not None or starts[:1] != (0,) or not last:
        return log, choices
    switches = starts[1:]
    if len(starts) < len(log.series):
        switches = stated[: len(log.series) - 1]
        if len(switches) != len(starts) or switches[:-1] != starts[1:]:
            raise InputError(
                "its last task has no values, and no record of this attempt says when it began. "
                "Give --switches."
            )
    switches = tuple(switch for switch in switches if switch < last)
    if len(switches) + 1 < len(log.series):
        choices.notes.append("a task that had no update yet is left out")
    trained = dict(list(log.series.items())[: len(switches) + 1])
    return replace(log, series=trained), replace(choices, switches=switches)
