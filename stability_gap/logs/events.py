"""Read TensorBoard's event files."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from stability_gap.errors import InputError
from stability_gap.logs.series import (
    MAX_STEP,
    Choices,
    Layout,
    Log,
    Points,
    Series,
    check_names,
    check_size,
)

_FRAME = 16  # Bytes around each record of an event file.
_LARGEST_CUT = 1000  # Bytes. A kill cuts one record; more that cannot be read is damage.
_MAX_RESTARTS = 1000
_HPARAMS = "_hparams_/session_start_info"


@dataclass
class _Scalars:
    """The scalars of one folder so far: for each tag, its (step, value, record) triples."""

    by_tag: dict[str, list[tuple[int, float, int]]]
    has_hparams: bool = False


def event_log(path: Path, files: Sequence[Path], choices: Choices) -> Log:
    """Read event files as one run, since each restart begins a new file."""
    return _log(path, _series(_scalars(files, choices)))


def folder_logs(root: Path, choices: Choices) -> list[Log]:
    """Read a folder per run, or a folder per curve as `add_scalars` writes them."""
    folders: dict[Path, list[Path]] = {}
    for file in sorted(root.rglob("*tfevents*")):
        if file.is_file():
            folders.setdefault(file.parent, []).append(file)
    if not folders:
        raise InputError("it is a folder without TensorBoard event files. Name the logs in it.")
    runs: dict[Path, list[Series]] = {}
    for folder, files in folders.items():
        scalars = _scalars(files, choices)
        series = _series(scalars)
        if len(series) == 1 and (group := _scalar_group(root, folder, series[0].name)):
            run, name = group
            runs.setdefault(run, []).append(replace(series[0], name=name))
        elif scalars.has_hparams and all(len(x) == 1 for x in scalars.by_tag.values()):
            choices.notes.append(f"left out {folder}, which holds only what add_hparams writes")
        elif series:
            runs.setdefault(folder, []).extend(series)
    if not runs:
        raise InputError("its event files hold no scalars.")
    return [_log(folder, series) for folder, series in runs.items()]


def _log(path: Path, series: list[Series]) -> Log:
    return Log(path, series, Layout.TENSORBOARD, "step")


def _scalar_group(root: Path, folder: Path, tag: str) -> tuple[Path, str] | None:
    """Return the run's folder and the curve's name, if `add_scalars(tag, ...)` made `folder`.

    It names the folder by the tag and the curve's key. A slash in the key nests the folder.
    """
    parts = folder.relative_to(root).parts
    prefix = f"{tag.replace('/', '_')}_".lower()
    for depth in reversed(range(len(parts))):
        if parts[depth].lower().startswith(prefix):
            return root.joinpath(*parts[:depth]), "/".join(parts[depth:])
    return None


def _series(scalars: _Scalars) -> list[Series]:
    check_names(scalars.by_tag)
    return [Series(tag, partial(_points, triples)) for tag, triples in scalars.by_tag.items()]


def _points(triples: list[tuple[int, float, int]]) -> Points:
    if any(abs(step) >= MAX_STEP for step, _, _ in triples):
        raise InputError("one of its steps is too large to be a count of updates.")
    steps, values, records = np.array(triples, float).reshape(-1, 3).T
    return Points(steps.astype(np.int64), values, records.astype(np.int64)).finite()


def _scalars(files: Sequence[Path], choices: Choices) -> _Scalars:
    scalars = _Scalars({})
    record, last_step, restarts = 0, None, 0
    for file in sorted(files, key=lambda file: (_start_time(file), file)):
        for event in _events(file, choices.notes):
            if event.session_log.status == event.session_log.START and choices.repeats != "first":
                restarts += 1
                check_size(restarts, _MAX_RESTARTS, "restarts")
                _purge(scalars, event.step, choices)
            for entry in event.summary.value:
                scalars.has_hparams |= entry.tag == _HPARAMS
                if (value := _scalar(entry)) is None:
                    continue
                if event.step != last_step:
                    record, last_step = record + 1, event.step
                scalars.by_tag.setdefault(entry.tag, []).append((event.step, value, record))
    return scalars


def _purge(scalars: _Scalars, start: int, choices: Choices) -> None:
    """Drop what was logged from step `start` on, as `SummaryWriter(purge_step=start)` asks."""
    for triples in scalars.by_tag.values():
        kept = [triple for triple in triples if triple[0] < start]
        if len(kept) < len(triples):
            triples[:] = kept
            choices.notes.append(f"a restart at step {start} purges what was logged from there on")


def _scalar(entry: Any) -> float | None:
    from tensorboard.compat.proto.types_pb2 import DT_DOUBLE, DT_FLOAT
    from tensorboard.util.tensor_util import make_ndarray

    if entry.HasField("simple_value"):
        return float(entry.simple_value)
    if entry.tensor.tensor_shape.dim or entry.tensor.dtype not in (DT_FLOAT, DT_DOUBLE):
        return None
    try:
        return float(make_ndarray(entry.tensor))
    except ValueError as error:
        raise InputError(f"a value of '{entry.tag[:80]}' is damaged.") from error


def _start_time(file: Path) -> float:
    """The name holds the start only in whole seconds, and a quick restart can share them."""
    return next((float(event.wall_time) for event in _events(file, [])), 0.0)


def _events(file: Path, notes: list[str]) -> Iterator[Any]:
    from google.protobuf.message import DecodeError  # These are slow to import.
    from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
    from tensorboard.compat.proto.event_pb2 import Event

    logging.getLogger("tensorboard").setLevel(logging.ERROR)
    left = file.stat().st_size
    check_size(left)
    try:
        for record in RawEventFileLoader(str(file.resolve())).Load():
            left -= len(record) + _FRAME
            yield Event.FromString(record)
    except (DecodeError, OverflowError, MemoryError) as error:  # The last two: a false length.
        raise InputError(f"{file.name} holds records that are not events.") from error
    if left > _LARGEST_CUT:
        raise InputError(f"{file.name} is damaged: its last {left:,} bytes cannot be read.")
    if left:
        notes.append(f"{file.name} is cut off; its last {left} bytes are left out")
