"""What a run's numbers depend on besides its settings: its score, data, code and evaluation.

Runs are pooled only if they agree in these conditions.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from stability_gap.analysis.filters import Tasks
from stability_gap.config.values import flatten
from stability_gap.metrics.curves import Curves, Steps
from stability_gap.metrics.scores import ACCURACY, Score
from stability_gap.runs.corrections import outdated_reason
from stability_gap.runs.measuring import sizes_of
from stability_gap.runs.record import package_versions
from stability_gap.runs.store import Run

Thing = TypeVar("Thing")
Conditions = dict[str, Any]

# Each condition of the measurement, and the aspect of an experiment that it describes.
MEASUREMENT = {
    "data_sha256": "data",
    "tasks_sha256": "tasks",
    "task_names": "tasks",
    "init_weights_sha256": "initial weights",
    "test_size": "test set",
    "eval_spacing": "evaluation schedule",
    "tasks_measured": "tasks measured",
}
# The others say how the model trains. Runs that differ in them are ranked, but not pooled.
CONDITIONS = MEASUREMENT | {
    "code_sha256": "code",
    "pretrained_sha256": "pretrained weights",
    "packages": "the versions of packages",
    "hidden_sha256": "settings that look like secrets",
}
OUTDATED = "outdated"
UNKNOWN_CODE = "unknown"
_REQUIRED = ("eval_spacing", "tasks_measured")  # The others are None if a run does not say.
_DIGITS = 12  # Of a digest.
_AFTER_SWITCH = np.arange(1, 11)  # The steps in which a plunge is to be expected.
SCORE_COLUMNS = ("score", "higher_is_better", "unit")
SCORE_NAME = "eval.score.name"


def conditions_of(run: Run, tasks: Tasks = None) -> Conditions:
    """Return the `CONDITIONS` of a run as far as they concern `tasks`, and `outdated`."""
    curves = run.curves
    evaluated = evaluated_steps(run)
    chosen = [t for t in range(curves.tasks) if tasks is None or t + 1 in tasks]
    measured = {t: evaluated[t] for t in chosen if len(evaluated[t])}
    sizes = sizes_of(run)
    counted = [sizes[t] for t in chosen if t in measured or sizes[t] is not None]
    record = run.record
    digests = {key: record.get(key) for key in CONDITIONS if key.endswith("_sha256")}
    names = tuple(curves.names[t] for t in chosen)
    versions = package_versions(record)
    return {
        **{key: str(digest)[:_DIGITS] if digest else None for key, digest in digests.items()},
        "task_names": names if any(names) else None,
        "packages": tuple(f"{name} {version}" for name, version in versions.items()) or None,
        # The total, since a seed that shuffles the classes also moves images between the tasks.
        "test_size": _total(counted),
        "eval_spacing": _spacing(curves, measured),
        "tasks_measured": tuple(t + 1 for t in measured),
        OUTDATED: outdated_reason(run) is not None,
    }


def evaluated_steps(run: Run) -> list[Steps]:
    """Return each task's evaluated steps, with those that gave no value after a divergence.

    A diverged run thus stays in the row of its other seeds, and flags it.
    """
    curves = run.curves
    evaluated = []
    for task, size in enumerate(sizes_of(run)):
        steps, _ = curves.task(task)
        if run.diverged and (len(steps) or size is not None):
            since = max(run.record["diverged_at"], curves.bounds[task])
            steps = np.union1d(steps, curves.steps[curves.steps >= since])
        evaluated.append(steps)
    return evaluated


def _total(sizes: list[Any]) -> int | None:
    return sum(sizes) if sizes and None not in sizes else None


def _spacing(curves: Curves, tasks: Mapping[int, Steps]) -> int | tuple[int, int]:
    """Return the usual steps between evaluations, and those after a switch if they differ.

    Medians let a log that lacks a row here and there count as evaluated like a whole one.
    """
    usual = []
    after_switch = []
    for task in [t for t in tasks if t < curves.tasks - 1] or list(tasks):
        steps = tasks[task]
        span = np.linspace(curves.bounds[task] + 1, curves.bounds[-1], 101)
        usual.append(_median_spacing(steps, span, curves.bounds[-1]))
        for switch in curves.switches[task:]:
            after_switch.append(_median_spacing(steps, switch + _AFTER_SWITCH, curves.bounds[-1]))
    widest = max(usual, default=0)
    widest_after_switch = max(after_switch, default=widest)
    return widest if widest == widest_after_switch else (widest, widest_after_switch)


def _median_spacing(steps: Steps, around: Any, end: int) -> int:
    """Return the median distance between the two evaluations that enclose each of `around`."""
    edges = np.concatenate([[0], steps, [end]])
    distances = np.diff(edges)[np.searchsorted(edges, np.minimum(around, end)) - 1]
    return int(np.sort(distances)[(len(distances) - 1) // 2])


def split_by_conditions(
    things: Iterable[Thing],
    settings: Callable[[Thing], Hashable],
    conditions: Callable[[Thing], Mapping[str, Any]],
    keys: Iterable[str] = MEASUREMENT,
) -> list[list[Thing]]:
    """Split `things` into sets that agree in their `settings` and in the conditions `keys`.

    A condition that is None is unknown. A thing with an unknown condition joins the others if they
    all have one value of it.
    """
    stated: dict[Hashable, list[tuple[Thing, tuple[Any, ...]]]] = {}
    for thing in things:
        own = conditions(thing)
        required = tuple(own[key] for key in _REQUIRED)
        optional = tuple(own[key] for key in keys if key not in _REQUIRED)
        stated.setdefault((settings(thing), required), []).append((thing, optional))
    sets: dict[Hashable, list[Thing]] = {}
    for key, members in stated.items():
        completed = _complete_rows({optional for _, optional in members})
        for thing, optional in members:
            sets.setdefault((key, completed[optional]), []).append(thing)
    return list(sets.values())


def _complete_rows(rows: set[tuple[Any, ...]]) -> dict[tuple[Any, ...], tuple[Any, ...]]:
    """Map each row to the most complete row that agrees with it, or to itself if several do."""

    def extends(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
        return a != b and all(y is None or x == y for x, y in zip(a, b, strict=True))

    fullest = [row for row in rows if not any(extends(other, row) for other in rows)]
    found = {row: [full for full in fullest if extends(full, row)] for row in rows}
    return {row: fuller[0] if len(fuller) == 1 else row for row, fuller in found.items()}


def merged(conditions: Iterable[Conditions]) -> Conditions:
    """Return the conditions of a pool: for each, the first value that is known."""
    result: Conditions = {}
    for own in conditions:
        result |= {key: value for key, value in own.items() if result.get(key) is None}
    return result


def score_settings(score: Score) -> dict[str, Any]:
    """Return a score under the dotted keys of a stored config."""
    return flatten(score.to_config(), "eval.score.")


SCORE_KEYS = frozenset(score_settings(ACCURACY))


def score_columns(score: Score, among: Iterable[Score]) -> dict[str, Any]:
    """Return the columns that name a row's score, or none if all scores `among` are accuracy."""
    if all(other == ACCURACY for other in among):
        return {}
    return dict(zip(SCORE_COLUMNS, (score.name, score.higher_is_better, score.unit), strict=True))


def score_order(score: Score) -> tuple[bool, str, str, bool]:
    """Make a sort key that puts accuracy first."""
    return score != ACCURACY, score.name, score.unit, score.higher_is_better


def with_direction(score: Score) -> str:
    """Name a score in full, as in "loss (nats), lower is better"."""
    return f"{score.label}, {'higher' if score.higher_is_better else 'lower'} is better"
