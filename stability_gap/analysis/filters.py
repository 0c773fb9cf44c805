"""Choose runs by their settings, and the tasks to measure."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np

from stability_gap.config.identity import implied
from stability_gap.config.values import canonical
from stability_gap.errors import InputError
from stability_gap.metrics.definitions import LEVELS

Where = Mapping[str, Any]
Tasks = tuple[int, ...] | None  # Counted from 1. None stands for all.
SETTING_PREFIX = "settings."  # Of the column of a setting that is named like one of ours.
_BOOLEAN = (bool, np.bool_)  # A value from a data frame is NumPy's.
_SHORT = {
    f"{g}.name": g for g in ("optimizer", "method", "data", "branch.optimizer", "branch.method")
}


def short_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Rename `optimizer.name` to `optimizer`, and so on, unless that name is taken.

    A run's mitigations get one name too, such as `curriculum+lpr`, and so does its adapter.
    """
    short = {key: name for key, name in _SHORT.items() if name not in settings}
    renamed = {short.get(key, key): value for key, value in settings.items()}
    for group in () if "source" in settings else ("mitigation", "branch.mitigation"):
        inside = (key.removeprefix(f"{group}.") for key in settings if key.startswith(f"{group}."))
        if names := {key.partition(".")[0] for key in inside}:
            renamed[group] = "+".join(sorted(names))
    if "adapter._target_" in settings and "source" not in settings:
        renamed["adapter"] = str(settings["adapter._target_"]).rpartition(".")[2].lower()
    return renamed


def with_implied(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Add the settings that a run behaves as without stating them."""
    plain = {} if "source" in settings else {"mitigation": "none"}
    return plain | short_names(implied(settings)) | short_names(settings)


def setting_name(key: str, known: Mapping[str, Any]) -> str:
    """Return the name in `known` that a user's `key` stands for."""
    return key if key in known else _SHORT.get(key, key.removeprefix(SETTING_PREFIX))


def matches(settings: Mapping[str, Any], where: Where) -> bool:
    """Return whether each setting in `where` has one of the values that are listed there."""
    known = with_implied(settings)
    wanted = ((setting_name(key, known), values) for key, values in where.items())
    return all(
        key in known and any(_is_same(known[key], canonical(value)) for value in values)
        for key, values in wanted
    )


def _is_same(first: Any, second: Any) -> bool:
    """Compare two canonical values. Unlike in Python, true is not 1 and false is not 0."""
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    return first == second and isinstance(first, _BOOLEAN) == isinstance(second, _BOOLEAN)


def metric_key(name: str) -> str:
    """Accept a metric under its heading in a loss's table too, such as `final` for ACC."""
    return {shown: key for key, shown in LEVELS.items()}.get(name, name)


def checked_tasks(task: int | Iterable[int] | None) -> Tasks:
    """Return one task number or several as a sorted tuple."""
    if task is None:
        return None
    listed = list(task) if isinstance(task, Iterable) else [task]
    if not listed or any(not isinstance(t, Integral) or int(t) < 1 for t in listed):
        raise InputError(f"Tasks are whole numbers from 1 on, not {task!r}.")
    return tuple(sorted(set(map(int, listed))))


def parse_filter(text: str) -> tuple[str, list[Any]]:
    """Read `key=a,b`, with values as on Hydra's command line."""
    key, equals, values = text.partition("=")
    if not (key and equals and values):
        raise InputError(f"Cannot read the filter '{text}'. Write key=value, as in optimizer=adam.")
    return key.strip(), parse_values(values)


def parse_values(text: str) -> list[Any]:
    """Read `a,b`, with values as on Hydra's command line."""
    return [_parse_value(part.strip()) for part in re.findall(r"\s*\[[^\]]*\]|[^,]+", text)]


def _parse_value(text: str) -> Any:
    if text.startswith("[") and text.endswith("]"):
        return parse_values(text[1:-1])
    for read in (int, float):
        with suppress(ValueError):
            return read(text)
    return {"true": True, "false": False, "null": None}.get(text.lower(), text)
