"""Find and read stored runs. Only `run.json` says that a run has finished."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from stability_gap.config.secrets import without_secrets
from stability_gap.config.values import flatten
from stability_gap.errors import InputError
from stability_gap.metrics.curves import Curves, Plan
from stability_gap.metrics.scores import score_of
from stability_gap.runs.csv_files import Readings, curves_from_csv, reading_rows, readings_from_csv
from stability_gap.runs.migrations import migrate_record

FORMAT_VERSION = 3
RECORD = "run.json"
CURVES = "curves.csv"
UNFINISHED = "unfinished.json"
LOCK = ".lock"
PROBES = "probes.csv"
CHECKPOINT = "checkpoint.pt"
WEIGHTS = "weights.pt"
# These two are for people. Nothing reads them.
PLOT = "curves.png"
SUMMARY = "summary.txt"
_REQUIRED_KEYS: dict[str, Any] = {
    "config": dict,
    "switches": list,
    "steps": int,
    "evaluations": int,
    "diverged_at": int | None,
}


class UnreadableRun(InputError):
    """`kind` is "unfinished", "damaged", "newer format", or "unreadable" for a fault elsewhere."""

    def __init__(self, folder: Path, kind: str, detail: str) -> None:
        super().__init__(f"{folder} ({kind}): {detail}")
        self.kind = kind
        self.detail = detail


@dataclass(frozen=True, eq=False)
class Run:
    """A finished run. `record` is its run.json, brought up to today's format."""

    folder: Path
    record: dict[str, Any]
    curves: Curves
    probes: Readings = field(default_factory=dict)

    @property
    def config(self) -> dict[str, Any]:
        return self.record["config"]

    @property
    def diverged(self) -> bool:
        return self.record["diverged_at"] is not None


def without_nan(value: Any) -> Any:
    """Replace undefined numbers by None, since JSON has no NaN."""
    if isinstance(value, Mapping):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _read_record(folder: Path) -> dict[str, Any]:
    record = json.loads((folder / RECORD).read_text(encoding="utf-8-sig"))
    if not isinstance(record, dict) or type(record.get("format_version")) is not int:
        raise ValueError("it has no format_version")
    if record["format_version"] > FORMAT_VERSION:
        detail = f"it has format {record['format_version']}; upgrade stability-gap to read it"
        raise UnreadableRun(folder, "newer format", detail)
    for key, kind in _REQUIRED_KEYS.items():
        if key not in record or not isinstance(record[key], kind):
            raise ValueError(f"'{key}' is missing or of the wrong type")
    if any(type(step) is not int for step in record["switches"]):
        raise ValueError("a switch is not a whole number")
    record = migrate_record(record, folder)
    if not isinstance(record.get("task_names"), list) or not record["task_names"]:
        raise ValueError("'task_names' is missing or of the wrong type")
    return record


def _why_unfinished(folder: Path) -> str:
    with suppress(OSError, ValueError, KeyError, TypeError):
        if error := json.loads((folder / UNFINISHED).read_text(encoding="utf-8"))["error"]:
            return f"it failed: {without_secrets(error)}"
    return f"it has no {RECORD}; it is still running, or was stopped"


def read_run(folder: Path) -> Run:
    """Read a whole, finished run, or raise `UnreadableRun`."""
    name = RECORD
    probes = {}
    try:
        record = _read_record(folder)
        score = score_of(record["config"])
        name = CURVES
        text = (folder / CURVES).read_text(encoding="utf-8-sig")
        curves = curves_from_csv(
            text, tuple(record["switches"]), score, tuple(record["task_names"])
        )
        if curves.steps[-1] != record["steps"]:
            raise ValueError(f"it ends at step {curves.steps[-1]}, not {record['steps']}")
        if (found := np.isfinite(curves.values).sum()) != record["evaluations"]:
            raise ValueError(f"it has {found} values, not {record['evaluations']}")
        if "readings" in record:
            name = PROBES
            probes = readings_from_csv((folder / PROBES).read_text(encoding="utf-8-sig"))
            if (found := len(reading_rows(probes))) != record["readings"]:
                raise ValueError(f"it has {found} readings, not {record['readings']}")
    except UnreadableRun:
        raise
    except (FileNotFoundError, NotADirectoryError) as error:
        if name == RECORD:
            raise UnreadableRun(folder, "unfinished", _why_unfinished(folder)) from None
        raise UnreadableRun(folder, "damaged", f"{name}: {error.strerror}") from error
    except OSError as error:  # Such as a missing permission: the file itself may be good.
        raise UnreadableRun(folder, "unreadable", f"{name}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise UnreadableRun(folder, "damaged", f"{name}: {error}") from error
    return Run(folder, record, replace(curves, plan=_plan_of(record["config"])), probes)


def _plan_of(config: Mapping[str, Any]) -> Plan:
    if "source" in config:
        is_control = config["source"] == "diagnosis" and config["name"] == "control"
        return Plan(control_from=1 if is_control else None)
    settings = flatten(config)
    control_from = None
    if settings.get("scenario.control"):
        control_from = 1
    elif settings.get("branch.scenario.control"):
        control_from = settings["branch.task"] - 1
    ramp = max(settings.get("scenario.ramp", 0), settings.get("branch.scenario.ramp", 0))
    return Plan(bool(settings.get("branch.steps")), ramp, control_from)


def find_runs(roots: Iterable[Path]) -> list[Path]:
    """Find every folder below `roots` that holds a run or a part of one, each once."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.")

    found = []
    visited = set()
    for root in roots:
        for path, children, files in os.walk(root, onerror=refuse, followlinks=True):
            if (real := os.path.realpath(path)) in visited:
                children.clear()
                continue
            visited.add(real)
            children.sort()
            if {RECORD, CURVES, UNFINISHED, LOCK} & set(files):
                found.append(Path(path))
    return found
