"""What a diagnosis has found, as `diagnosis.json` holds it. Its arms are runs in the same folder.

Sizes are in the score's unit, and positive where the score got worse.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, TypedDict

from stability_gap.errors import InputError
from stability_gap.utils.files import write_atomically

FORMAT_VERSION = 1
DIAGNOSIS = "diagnosis.json"


class Estimate(TypedDict):
    """A mean over data orders, with its 95% interval."""

    mean: float
    low: float
    high: float


class MeanCurves(TypedDict):
    """The old and the new task's scores, as means over data orders. None is a score that broke."""

    steps: list[int]  # Updates since the switch.
    old: list[float | None]
    new: list[float | None]


class ArmRecord(TypedDict):
    """One experiment: a branch that trains, or surgery on the low point."""

    name: str
    label: str
    cause: str | None  # The one that it tests. None for `control` and `plain`.
    effect: Literal["removes", "reproduces"] | None
    share: Estimate | None  # Of the gap, at most 1. None if the arm learns too little.
    depth: Estimate
    new_score: float | None  # At its end. None for surgery.
    stretch: int  # So many of its updates stand for one of the plain arm's.
    curves: MeanCurves | None  # None for surgery.


class LayerRecord(TypedDict):
    """A layer's part of the old training loss's rise up to the low point. These add up."""

    name: str
    rise: Estimate


class Outcome(TypedDict):
    """Training with or without the remedy, on fresh data orders."""

    depth: Estimate
    new_score: float | None  # After the diagnosis's `steps`.
    steps_to_target: int | None  # None if the mean curve does not get there.
    curves: MeanCurves


class RemedyRecord(TypedDict):
    """`settings` are overrides of `stability-gap train`. A diagnosis from Python has `code`."""

    label: str
    settings: list[str] | None
    code: str | None
    share: Estimate | None  # Of the plain depth. None if the remedy learns too little.
    target: float | None  # The new task's score at 90% of plain training's gain, if it has one.
    plain: Outcome
    remedied: Outcome


class DiagnosisRecord(TypedDict):
    """The whole finding. docs/diagnosing.md explains the rule behind `cause`."""

    format_version: int
    name: str
    score: dict[str, Any]  # The arguments of `Score`.
    orders: int
    steps: int
    tolerance: float
    cause: str
    also: list[str]
    reason: str
    gap: Estimate  # The plain arm's depth beyond the control's.
    arms: list[ArmRecord]  # `control` and `plain` come first.
    gradient_ratio: float | None  # The old gradient's length over the new one's, at the switch.
    loss_rise: Estimate | None
    layers: list[LayerRecord]  # In the model's order.
    remedy: RemedyRecord | None
    notes: list[str]


def write_diagnosis(folder: Path, record: DiagnosisRecord) -> None:
    write_atomically(folder / DIAGNOSIS, json.dumps(record, indent=1, allow_nan=False) + "\n")


def read_diagnosis(folder: Path) -> DiagnosisRecord:
    """Read the diagnosis in `folder`, or raise `InputError`."""
    path = folder / DIAGNOSIS
    try:
        record = json.loads(path.read_text(encoding="utf-8-sig"))
        version = int(record["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read the diagnosis {path}: {error}") from error
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}. Upgrade stability-gap to read it.")
    if missing := DiagnosisRecord.__required_keys__ - record.keys():
        raise InputError(f"The diagnosis {path} is damaged: it lacks '{min(missing)}'.")
    return record


def find_diagnoses(roots: Iterable[Path]) -> list[Path]:
    """Return every folder at or below `roots` that holds a diagnosis, each once."""
    found = (path.parent for root in roots for path in sorted(root.rglob(DIAGNOSIS)))
    return list({folder.resolve(): folder for folder in found}.values())
