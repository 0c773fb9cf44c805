"""Read the runs below some folders, and account for each one that cannot be used."""

import json
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from stability_gap.config.identity import canonical, flatten, identity, implied, show
from stability_gap.errors import InputError, suggest
from stability_gap.runs import store

Value = TypeVar("Value")
Where = Mapping[str, Any]
_SHORT = {f"{g}.name": g for g in ("optimizer", "method", "data", "branch.optimizer")}


@dataclass(frozen=True)
class Problem:
    """`kind` is unfinished, damaged, newer format, duplicated, diverged or note."""

    folder: str
    kind: str
    detail: str

    def __str__(self) -> str:
        return ": ".join(part for part in (self.kind, self.folder, self.detail) if part)


@dataclass(frozen=True)
class Item(Generic[Value]):
    """What is kept of one run. Its curves are let go, so that memory stays small."""

    folder: Path
    settings: dict[str, Any]  # The identity without the seed: equal for runs that may be pooled.
    seed: Any
    diverged: bool
    value: Value


def _named(settings: dict[str, Any]) -> dict[str, Any]:
    """Users know `optimizer.name` as `optimizer`, and so on."""
    return {_SHORT.get(key, key): value for key, value in settings.items()}


def with_implied(settings: dict[str, Any]) -> dict[str, Any]:
    return _named(implied(settings)) | _named(settings)


def matches(settings: dict[str, Any], where: Where) -> bool:
    """`where` maps a setting to the list of its wanted values."""
    known = with_implied(settings)
    return all(
        key in known and known[key] in map(canonical, values)
        for key, values in _named({**where}).items()
    )


def collect(
    roots: Iterable[Path], measure: Callable[[store.Run], Value], where: Where | None = None
) -> tuple[list[Item[Value]], list[Problem]]:
    """The runs that match `where`, each reduced to what `measure` makes of it."""
    wanted = _named({**(where or {})})
    items, problems = [], []
    seen: dict[str, tuple[Path, int]] = {}
    offered: dict[str, set[str]] = {}
    roots = list(roots)
    for folder in store.find_runs(roots):
        try:
            run = store.read_run(folder)
        except store.UnreadableRun as error:
            problems.append(Problem(str(folder), error.kind, error.detail))
            continue
        flat = with_implied(flatten(run.config))
        for key, value in flat.items():
            offered.setdefault(key, set()).update([show(value)] if key in wanted else [])
        if not matches(flat, wanted):
            continue
        settings = _named(identity(run.config)) | {"bounds": run.curves.bounds}
        name, digest = json.dumps(settings), zlib.crc32(run.curves.accuracy.tobytes())
        if name in seen:
            first, same = seen[name][0], seen[name][1] == digest
            detail = (
                f"left out; {first} has these settings and {'these' if same else 'OTHER'} curves"
            )
            problems.append(Problem(str(folder), "duplicated", detail))
            continue
        seen[name] = folder, digest
        if run.diverged:
            problems.append(
                Problem(str(folder), "diverged", f"at step {run.record['diverged_at']}")
            )
        seed = settings.pop("seed", None)
        items.append(Item(folder, settings, seed, run.diverged, measure(run)))
    if not items:
        lines = [_why_empty(roots, wanted, offered), *map(str, problems)]
        raise InputError("\n".join(lines))
    return items, problems


def _why_empty(roots: list[Path], wanted: Where, offered: dict[str, set[str]]) -> str:
    if not offered:
        return f"There is no finished run in {', '.join(map(str, roots))}."
    for key in wanted.keys() - offered.keys():
        return f"No run has a setting '{key}'. {suggest(key, offered)}"
    found = "; ".join(f"{key} = {', '.join(sorted(offered[key]))}" for key in wanted)
    return f"No run passes the filter. The runs have {found}."


def parse_filter(text: str) -> tuple[str, list[Any]]:
    """`key=a,b` with values as on Hydra's command line."""
    key, equals, values = text.partition("=")
    if not (key and equals and values):
        raise InputError(f"Cannot read the filter '{text}'. Write key=value, as in optimizer=adam.")
    return key.strip(), _parse_values(values)


def _parse_values(text: str) -> list[Any]:
    return [_parse_value(part.strip()) for part in re.findall(r"\s*\[[^\]]*\]|[^,]+", text)]


def _parse_value(text: str) -> Any:
    if text.startswith("[") and text.endswith("]"):
        return _parse_values(text[1:-1])
    for read in (int, float):
        with suppress(ValueError):
            return read(text)
    return {"true": True, "false": False, "null": None}.get(text.lower(), text)
