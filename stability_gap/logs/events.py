"""Read TensorBoard's event files."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from stability_gap.errors import InputError
from stability_gap.logs.series import MAX_STEP, Choices, Layout, Log, check_size, points_frame

_FRAME = 16  # Bytes around each record of an event file.
_LARGEST_CUT = 1000  # Bytes. A kill cuts one record; more that cannot be read is damage.
_MAX_RESTARTS = 1000
_HPARAMS = "_hparams_/session_start_info"


Scalars = dict[str, list[tuple[int, float, int]]]  # For each tag: its steps, values and records.


def event_log(path: Path, files: Sequence[Path], choices: Choices) -> Log:
    """Read event files as one run, since each restart begins a new file."""
    scalars, _ = _scalars(files, choices)
    return _log(path, scalars)


def folder_logs(root: Path, choices: Choices) -> list[Log]:
    """Read a folder per run, or a folder per curve as `add_scalars` writes them."""
    folders: dict[Path, list[Path]] = {}
    for file in sorted(root.rglob("*tfevents*")):
        if file.is_file():
            folders.setdefault(file.parent, []).append(file)
    if not folders:
        raise InputError("it is a folder without TensorBoard event files. Name the logs in it.")
    runs: dict[Path, Scalars] = {}
    for folder, files in folders.items():
        scalars, has_hparams = _scalars(files, choices)
        tags = list(scalars)
        if len(tags) == 1 and (group := _scalar_group(root, folder, tags[0])):
            run, name = group
            runs.setdefault(run, {})[name] = scalars[tags[0]]
        elif has_hparams and all(len(points) == 1 for points in scalars.values()):
            choices.notes.append(f"left out {folder}, which holds only what add_hparams writes")
        elif scalars:
            runs.setdefault(folder, {}).update(scalars)
    if not runs:
        raise InputError("its event files hold no scalars.")
    return [_log(folder, scalars) for folder, scalars in runs.items()]


def _log(path: Path, scalars: Scalars) -> Log:
    series = {
        tag: points_frame(*zip(*points, strict=True)) for tag, points in scalars.items() if points
    }
    if any(points["step"].abs().max() >= MAX_STEP for points in series.values()):
        raise InputError("one of its steps is too large to be a count of updates.")
    return Log(path, Layout.TENSORBOARD, "step", series)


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


def _scalars(files: Sequence[Path], choices: Choices) -> tuple[Scalars, bool]:
    """Return the scalars of one folder's files, and whether `add_hparams` wrote to them."""
    scalars: Scalars = {}
    has_hparams = False
    record = 0
    restarts = 0
    last_step = None
    for file in sorted(files, key=lambda file: (_start_time(file), file)):
        for event in _events(file, choices.notes):
            if event.session_log.status == event.session_log.START and choices.repeats != "first":
                restarts += 1
                check_size(restarts, _MAX_RESTARTS, "restarts")
                _purge(scalars, event.step, choices)
            for entry in event.summary.value:
                has_hparams |= entry.tag == _HPARAMS
                if (value := _scalar(entry)) is None:
                    continue
                if event.step != last_step:
                    record += 1
                    last_step = event.step
                scalars.setdefault(entry.tag, []).append((event.step, value, record))
    return scalars, has_hparams


def _purge(scalars: Scalars, start: int, choices: Choices) -> None:
    """Drop what was logged from step `start` on, as `SummaryWriter(purge_step=start)` asks."""
    for tag, points in scalars.items():
        scalars[tag] = [point for point in points if point[0] < start]
        if len(scalars[tag]) < len(points):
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
