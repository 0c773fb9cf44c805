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
    SCORE_KEYS,
    SCORE_NAME,
    UNKNOWN_CODE,
    Conditions,
    conditions_of,
    evaluated_steps,
    merged,
    score_settings,
    split_by_conditions,
)
from stability_gap.analysis.filters import (
    Tasks,
    Where,
    matches,
    setting_name,
    short_names,
    with_implied,
)
from stability_gap.config.identity import identity, show
from stability_gap.config.values import flatten
from stability_gap.errors import InputError, suggest
from stability_gap.metrics.collapse import has_collapsed
from stability_gap.metrics.scores import ACCURACY, Score
from stability_gap.runs import store
from stability_gap.runs.corrections import SUPERSEDED, outdated_reason
from stability_gap.runs.diagnoses import DiagnosisRecord, find_diagnoses, read_diagnosis
from stability_gap.runs.measuring import chance_of, sizes_of
from stability_gap.runs.migrations import advice_for_tables

Value = TypeVar("Value")


@dataclass(frozen=True)
class Problem:
    """A run that is left out or needs care, or a remark of the `kind` "note".

    docs/aggregating.md lists the kinds.
    """

    folder: str
    kind: str
    detail: str

    def __str__(self) -> str:
        return ": ".join(part for part in (self.kind, self.folder, self.detail) if part)


def note(text: str) -> Problem:
    return Problem("", "note", text)


@dataclass(frozen=True)
class Item(Generic[Value]):
    """One run's settings and measured `value`. Its curves are not kept, to save memory.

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
class _Candidate:
    """An item, with what is needed to compare it with the other runs."""

    item: Item[Any]
    problems: list[Problem]
    curves: bytes  # A digest.
    steps: bytes  # A digest of when each task was evaluated.
    sizes: tuple[int | None, ...] | None
    code_edited_at: Any
    bounds: tuple[int, ...]  # The actual task boundaries. `item.settings` has the planned ones.

    def with_conditions(self, **changes: Any) -> "_Candidate":
        """Return a copy with these conditions changed."""
        return replace(self, item=replace(self.item, conditions=self.item.conditions | changes))


def collect(
    roots: Iterable[Path],
    measure: Callable[[store.Run], Value],
    where: Where | None = None,
    tasks: Tasks = None,
) -> tuple[list[Item[Value]], list[Problem]]:
    """Return the runs that match `where` and have `tasks`, each with the value of `measure`.

    In `where`, `score` is the score's name, unless a run has a setting of that name. The arms of a
    diagnosis count only if their folder is among the `roots`, or if no other run matches.
    """
    roots = list(roots)
    where = where or {}
    found = []
    arms = []
    problems = []
    seen_values: dict[str, set[str]] = {}
    for folder in store.find_runs(roots):
        if folder.parent.name == SUPERSEDED and not _is_named(folder, roots):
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
            seen_values.setdefault(key, set()).update([show(value)] if key in asked else [])
        if not matches(known, where):
            continue
        if lacking := set(tasks or ()) - set(conditions["tasks_measured"]):
            detail = f"left out; it has no curve of task {min(lacking)}"
            problems.append(Problem(str(folder), "note", detail))
            continue
        if run.config.get("source") == "diagnosis" and not _is_named(folder, roots):
            arms.append((run, conditions))
        else:
            found.append(_candidate(run, conditions, measure(run)))
    if "score" in where and "score" not in seen_values:
        renamed = {SCORE_NAME if key == "score" else key: value for key, value in where.items()}
        return collect(roots, measure, renamed, tasks)
    if found:
        detail = "the arms of this diagnosis are left out; name its folder to see them"
        diagnoses = dict.fromkeys(run.folder.parent for run, _ in arms)
        problems += [Problem(str(folder), "note", detail) for folder in diagnoses]
    else:
        found = [_candidate(run, conditions, measure(run)) for run, conditions in arms]
    if not found:
        raise InputError(
            "\n".join([_no_runs_message(roots, where, seen_values), *map(str, problems)])
        )

    items, pool_problems = _sort_into_pools(found)
    return items, problems + pool_problems


def _sort_into_pools(found: Sequence[_Candidate]) -> tuple[list[Item[Any]], list[Problem]]:
    """Give the runs that may be pooled equal settings and conditions, and drop duplicates."""
    problems = []
    same_settings: dict[Any, list[_Candidate]] = {}
    for run in found:
        same_settings.setdefault(_pool_key(run), []).append(run)
    pools = []
    for runs in map(_mark_older_code, same_settings.values()):
        if _data_follow_the_seed(runs):
            detail = "each seed that is pooled with it has other test data"
            problems.append(Problem(str(runs[0].item.folder), "note", detail))
            runs = [run.with_conditions(data_sha256=None) for run in runs]
        pools += split_by_conditions(runs, _pool_key, lambda run: run.item.conditions, CONDITIONS)
    items = []
    for pool in pools:
        kept, own_problems = _drop_duplicates(pool)
        items += kept
        problems += own_problems
    return items, problems + _unpooled_problems(pools)


def collect_diagnoses(roots: Iterable[Path]) -> tuple[dict[Path, DiagnosisRecord], list[Problem]]:
    """Return the diagnoses below `roots` by their folders, and those that cannot be read."""
    records = {}
    problems = []
    for folder in find_diagnoses(roots):
        try:
            records[folder] = read_diagnosis(folder)
        except InputError as error:
            problems.append(Problem("", "unreadable", str(error)))
    return records, problems


def _is_named(folder: Path, roots: Sequence[Path]) -> bool:
    """Say whether the user has named a run's folder, or the one that holds it."""
    return folder in roots or folder.parent in roots


def _candidate(run: store.Run, conditions: Conditions, value: Any) -> _Candidate:
    curves = run.curves
    folder = str(run.folder)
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
    sizes = sizes_of(run)
    evaluated = evaluated_steps(run)
    return _Candidate(
        Item(run.folder, settings, conditions, curves.score, seed, run.diverged, collapsed, value),
        problems,
        _digest(curves.steps, curves.values),
        _digest(*(evaluated[task - 1] for task in conditions["tasks_measured"])),
        None if None in sizes else tuple(sizes),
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


def _pool_key(run: _Candidate) -> tuple[str, bool]:
    return json.dumps(run.item.settings), run.item.conditions[OUTDATED]


def _mark_older_code(runs: Sequence[_Candidate]) -> list[_Candidate]:
    """Mark runs that have no digest of their code and are older than the code's last edit.

    They are then not pooled with the runs of the edited code.
    """
    edits = [run.code_edited_at for run in runs if isinstance(run.code_edited_at, float)]

    def is_older(item: Item[Any]) -> bool:
        if item.conditions["code_sha256"] or not edits:
            return False
        return (item.folder / store.RECORD).stat().st_mtime < max(edits)

    return [
        run.with_conditions(code_sha256=UNKNOWN_CODE) if is_older(run.item) else run for run in runs
    ]


def _data_follow_the_seed(runs: Sequence[_Candidate]) -> bool:
    """Say whether these are recordings of a program that draws its test data by the seed."""
    stated = [run.item for run in runs if run.item.conditions["data_sha256"]]
    if len(stated) < 2 or stated[0].settings.get("source") != "recorder":
        return False
    digests = {item.conditions["data_sha256"] for item in stated}
    return len(digests) == len({item.seed for item in stated}) == len(stated)


def _drop_duplicates(pool: Sequence[_Candidate]) -> tuple[list[Item[Any]], list[Problem]]:
    """Keep one run per seed of a pool, and mark those that have another seed's curves."""
    conditions = merged(run.item.conditions for run in pool)
    earliest_bounds = tuple(map(min, zip(*(run.bounds for run in pool), strict=True)))
    settings = pool[0].item.settings | {"bounds": earliest_bounds}
    by_seed: dict[Any, _Candidate] = {}
    by_curves: dict[bytes, _Candidate] = {}
    items = []
    problems = []
    for run in pool:
        folder = str(run.item.folder)
        first = by_seed.setdefault(run.item.seed, run)
        if first is not run:
            which = "these" if first.curves == run.curves else "OTHER"
            detail = f"left out; {first.item.folder} has these settings and {which} curves"
            problems.append(Problem(folder, "duplicated", detail))
            continue
        original = by_curves.setdefault(run.curves, run)
        if original is not run:
            detail = (
                f"{original.item.folder} has the same curves under another seed, so their "
                "configuration gets no standard error, interval or test"
            )
            problems.append(Problem(folder, "copy", detail))
        problems += run.problems
        is_copy = original is not run
        items.append(replace(run.item, settings=settings, conditions=conditions, copy=is_copy))
    return items, problems + _difference_notes(list(by_seed.values()))


def _difference_notes(pool: Sequence[_Candidate]) -> list[Problem]:
    details = []
    if len({run.steps for run in pool}) > 1:
        details.append("were evaluated equally often, but not all at the same steps")
    if len({run.sizes for run in pool} - {None}) > 1:
        details.append("have equally many test images, but divided differently among the tasks")
    folder = str(pool[0].item.folder)
    return [Problem(folder, "note", f"the runs pooled with it {detail}") for detail in details]


def _unpooled_problems(pools: Sequence[Sequence[_Candidate]]) -> list[Problem]:
    """Name the runs that have the same settings as others, but other conditions."""
    firsts: dict[Any, Sequence[_Candidate]] = {}
    problems = []
    for pool in pools:
        first = firsts.setdefault(_pool_key(pool[0]), pool)
        if first is pool:
            continue
        ours, theirs = (merged(run.item.conditions for run in p) for p in (pool, first))
        differences = ", ".join(
            f"{aspect} ({key} {show(ours[key])} against {show(theirs[key])})"
            for key, aspect in CONDITIONS.items()
            if ours[key] != theirs[key]
        )
        seeds = ",".join(show(run.item.seed) for run in pool)
        detail = (
            f"kept apart (seed={seeds}) from {first[0].item.folder}, which has these settings "
            f"but differs in {differences}"
        )
        problems.append(Problem(str(pool[0].item.folder), "unlike", detail))
    return problems


def _no_runs_message(roots: list[Path], where: Where, seen_values: dict[str, set[str]]) -> str:
    if not seen_values:
        return f"There is no finished run in {', '.join(map(str, roots))}."
    keys = [setting_name(key, seen_values) for key in where]
    for key in keys:
        if key not in seen_values:
            advice = (
                "To measure one task, use --task." if key == "task" else suggest(key, seen_values)
            )
            return f"No run has a setting '{key}'. {advice}"
    found = "; ".join(f"{key} = {', '.join(sorted(seen_values[key]))}" for key in keys)
    return "No run passes the filter." + (f" The runs have {found}." if found else "")
