"""Read the runs below some folders, and account for each one that is left out or needs care."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from stability_gap.analysis.conditions import (
    CONDITIONS,
    OUTDATED,
    UNKNOWN_CODE,
    Conditions,
    conditions_of,
    evaluated_steps,
    like_sets,
    merged,
)
from stability_gap.analysis.filters import (
    Tasks,
    Where,
    matches,
    setting_name,
    short_names,
    with_implied,
)
from stability_gap.analysis.scores import SCORE_KEYS, SCORE_NAME, score_settings
from stability_gap.config.identity import flatten, identity, show
from stability_gap.errors import InputError, suggest
from stability_gap.metrics.collapse import has_collapsed
from stability_gap.metrics.scores import ACCURACY, Score
from stability_gap.runs import store
from stability_gap.runs.corrections import (
    SUPERSEDED,
    outdated_reason,
)
from stability_gap.runs.measuring import chance_of, sizes_of
from stability_gap.runs.migrations import advice_for_tables

Value = TypeVar("Value")


@dataclass(frozen=True)
class Problem:
    """A run that is left out or needs care, or a `kind` "note". docs/aggregating.md lists all."""

    folder: str
    kind: str
    detail: str

    def __str__(self) -> str:
        return ": ".join(part for part in (self.kind, self.folder, self.detail) if part)


def note(text: str) -> Problem:
    return Problem("", "note", text)


@dataclass(frozen=True)
class Item(Generic[Value]):
    """What is kept of one run. Its curves are let go, so that memory stays small.

    Runs may be pooled if they have equal `settings` and equal `conditions`.
    """

    folder: Path
    settings: dict[str, Any]  # The identity without the seed. It holds any score but accuracy.
    conditions: Conditions
    score: Score
    seed: Any
    diverged: bool
    collapsed: bool
    value: Value
    copy: bool = False  # A run that it is pooled with has the same curves.

    @property
    def flags(self) -> dict[str, bool]:
        return {"diverged": self.diverged, "collapsed": self.collapsed, "copy": self.copy}

    def with_value(self, value: Any) -> "Item[Any]":
        return replace(self, value=value)


@dataclass(frozen=True)
class _Read:
    """An item before it is compared with the other runs."""

    item: Item[Any]
    problems: list[Problem]
    curves: bytes  # A digest.
    steps: bytes  # A digest of when each task was evaluated.
    sizes: tuple[int, ...] | None
    code_edited_at: Any
    bounds: tuple[int, ...]  # Of its curves, while its settings have the planned ones.

    def under(self, **changes: Any) -> "_Read":
        """Return it with other conditions."""
        return replace(self, item=replace(self.item, conditions=self.item.conditions | changes))


def collect(
    roots: Iterable[Path],
    measure: Callable[[store.Run], Value],
    where: Where | None = None,
    tasks: Tasks = None,
) -> tuple[list[Item[Value]], list[Problem]]:
    """Return the runs that match `where` and have `tasks`, each with the value of `measure`.

    In `where`, `score` is the score's name, unless a run has a setting of that name.
    """
    roots, where = list(roots), where or {}
    found, problems = [], []
    offered: dict[str, set[str]] = {}
    for folder in store.find_runs(roots):
        if _is_set_aside(folder, roots):
            continue
        try:
            run = store.read_run(folder)
        except store.UnreadableRun as error:
            problems.append(Problem(str(folder), error.kind, error.detail))
            continue
        conditions = conditions_of(run, tasks)
        known = conditions | with_implied(flatten(run.config)) | score_settings(run.curves.score)
        asked = {setting_name(key, known) for key in where}
        for key, value in known.items():
            offered.setdefault(key, set()).update([show(value)] if key in asked else [])
        if not matches(known, where):
            continue
        if lacking := set(tasks or ()) - set(conditions["tasks_measured"]):
            detail = f"left out; it has no curve of task {min(lacking)}"
            problems.append(Problem(str(folder), "note", detail))
            continue
        found.append(_read(run, conditions, measure(run)))
    if "score" in where and "score" not in offered:
        renamed = {SCORE_NAME if key == "score" else key: value for key, value in where.items()}
        return collect(roots, measure, renamed, tasks)
    if not found:
        raise InputError("\n".join([_why_empty(roots, where, offered), *map(str, problems)]))

    namesakes: dict[Any, list[_Read]] = {}
    for read in found:
        namesakes.setdefault(_pool_key(read), []).append(read)
    pools = []
    for runs in map(_mark_older_code, namesakes.values()):
        if _data_follow_the_seed(runs):
            detail = "each seed that is pooled with it has other test data"
            problems.append(Problem(str(runs[0].item.folder), "note", detail))
            runs = [read.under(data_sha256=None) for read in runs]
        pools += like_sets(runs, _pool_key, lambda read: read.item.conditions, CONDITIONS)
    items = []
    for pool in pools:
        kept, own_problems = _screen(pool)
        items += kept
        problems += own_problems
    return items, problems + _kept_apart(pools)


def _is_set_aside(folder: Path, roots: Iterable[Path]) -> bool:
    """Say whether the run has been superseded, and was not asked for by its own place."""
    return folder.parent.name == SUPERSEDED and {folder, folder.parent}.isdisjoint(roots)


def _read(run: store.Run, conditions: Conditions, value: Any) -> _Read:
    curves, folder = run.curves, str(run.folder)
    settings = short_names(identity(run.config)) | {"bounds": _planned_bounds(run)}
    if settings.get("eval.samples") == "all":  # Nothing is drawn, whatever the run says.
        settings["eval.resample"] = False
    if curves.score == ACCURACY:  # Whether or not its config says so.
        settings = {key: value for key, value in settings.items() if key not in SCORE_KEYS}
    seed = settings.pop("seed", None)
    collapsed = not run.diverged and has_collapsed(curves, chance_of(run))
    problems = []
    if run.diverged:
        problems.append(Problem(folder, "diverged", f"at step {run.record['diverged_at']}"))
    if collapsed:
        detail = "it ends near chance, so a small gap says nothing"
        problems.append(Problem(folder, "collapsed", detail))
    if reason := outdated_reason(run):
        problems.append(Problem(folder, "outdated", f"{reason}. Train it again"))
    elif advice := advice_for_tables(run.record, run.folder):
        problems.append(Problem(folder, "note", advice))
    sizes, evaluated = sizes_of(run), evaluated_steps(run)
    return _Read(
        Item(run.folder, settings, conditions, curves.score, seed, run.diverged, collapsed, value),
        problems,
        _digest(curves.steps, curves.values),
        _digest(*(evaluated[task - 1] for task in conditions["tasks_measured"])),
        tuple(sizes) if sizes else None,
        run.record.get("code_edited_at"),
        curves.bounds,
    )


def _planned_bounds(run: store.Run) -> tuple[int, ...]:
    """Return the bounds with the updates that a gradient scaler skipped, which vary by seed."""
    bounds = run.curves.bounds
    skipped = run.record.get("skipped_updates")
    if not isinstance(skipped, list) or list(map(type, skipped)) != [int] * run.curves.tasks:
        return bounds
    return tuple(map(sum, zip(bounds, accumulate(skipped, initial=0), strict=True)))


def _digest(*arrays: Any) -> bytes:
    return hashlib.sha256(b"".join(np.ascontiguousarray(a).tobytes() for a in arrays)).digest()


def _pool_key(read: _Read) -> tuple[str, bool]:
    return json.dumps(read.item.settings), read.item.conditions[OUTDATED]


def _mark_older_code(runs: Sequence[_Read]) -> list[_Read]:
    """Keep a run without a digest of its code from joining those whose code was edited after it."""
    edits = [read.code_edited_at for read in runs if isinstance(read.code_edited_at, float)]

    def is_older(item: Item[Any]) -> bool:
        if item.conditions["code_sha256"] or not edits:
            return False
        return (item.folder / store.RECORD).stat().st_mtime < max(edits)

    return [read.under(code_sha256=UNKNOWN_CODE) if is_older(read.item) else read for read in runs]


def _data_follow_the_seed(runs: Sequence[_Read]) -> bool:
    """Say whether these are recordings of a program that draws its test data by the seed."""
    stated = [read.item for read in runs if read.item.conditions["data_sha256"]]
    if len(stated) < 2 or stated[0].settings.get("source") != "recorder":
        return False
    digests = {item.conditions["data_sha256"] for item in stated}
    return len(digests) == len({item.seed for item in stated}) == len(stated)


def _screen(pool: Sequence[_Read]) -> tuple[list[Item[Any]], list[Problem]]:
    """Among like runs, leave out a second one of a seed, and mark copies."""
    conditions = merged(read.item.conditions for read in pool)
    earliest_bounds = tuple(map(min, zip(*(read.bounds for read in pool), strict=True)))
    settings = pool[0].item.settings | {"bounds": earliest_bounds}
    by_seed: dict[Any, _Read] = {}
    by_curves: dict[bytes, _Read] = {}
    items, problems = [], []
    for read in pool:
        folder = str(read.item.folder)
        first = by_seed.setdefault(read.item.seed, read)
        if first is not read:
            which = "these" if first.curves == read.curves else "OTHER"
            detail = f"left out; {first.item.folder} has these settings and {which} curves"
            problems.append(Problem(folder, "duplicated", detail))
            continue
        original = by_curves.setdefault(read.curves, read)
        if original is not read:
            detail = (
                f"{original.item.folder} has the same curves under another seed, so their "
                "configuration gets no standard error, interval or test"
            )
            problems.append(Problem(folder, "copy", detail))
        problems += read.problems
        is_copy = original is not read
        items.append(replace(read.item, settings=settings, conditions=conditions, copy=is_copy))
    return items, problems + _small_differences(list(by_seed.values()))


def _small_differences(pool: Sequence[_Read]) -> list[Problem]:
    details = []
    if len({read.steps for read in pool}) > 1:
        details.append("were evaluated as densely, but not all at the same steps")
    if len({read.sizes for read in pool} - {None}) > 1:
        details.append("have as many test images, but share them out otherwise among the tasks")
    folder = str(pool[0].item.folder)
    return [Problem(folder, "note", f"the runs pooled with it {detail}") for detail in details]


def _kept_apart(pools: Sequence[Sequence[_Read]]) -> list[Problem]:
    """Name the runs that have the same settings as others, but other conditions."""
    firsts: dict[Any, Sequence[_Read]] = {}
    problems = []
    for pool in pools:
        first = firsts.setdefault(_pool_key(pool[0]), pool)
        if first is pool:
            continue
        ours, theirs = (merged(read.item.conditions for read in p) for p in (pool, first))
        differences = ", ".join(
            f"{aspect} ({key} {show(ours[key])} against {show(theirs[key])})"
            for key, aspect in CONDITIONS.items()
            if ours[key] != theirs[key]
        )
        seeds = ",".join(show(read.item.seed) for read in pool)
        detail = (
            f"kept apart (seed={seeds}) from {first[0].item.folder}, which has these settings "
            f"but differs in {differences}"
        )
        problems.append(Problem(str(pool[0].item.folder), "unlike", detail))
    return problems


def _why_empty(roots: list[Path], where: Where, offered: dict[str, set[str]]) -> str:
    if not offered:
        return f"There is no finished run in {', '.join(map(str, roots))}."
    keys = [setting_name(key, offered) for key in where]
    for key in keys:
        if key not in offered:
            advice = "To measure one task, use --task." if key == "task" else suggest(key, offered)
            return f"No run has a setting '{key}'. {advice}"
    found = "; ".join(f"{key} = {', '.join(sorted(offered[key]))}" for key in keys)
    return "No run passes the filter." + (f" The runs have {found}." if found else "")
