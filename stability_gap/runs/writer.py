"""The one writer of runs, for training, sweeps, the recorder and `measure`."""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock, Timeout

from stability_gap.config.secrets import Mask, hidden_digest, without_secrets
from stability_gap.errors import InputError, describe
from stability_gap.metrics.arrays import window_records
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.definitions import VARIANTS
from stability_gap.metrics.noise import measure_curves
from stability_gap.metrics.scores import score_of
from stability_gap.runs import store
from stability_gap.runs.csv_files import Readings, curves_to_csv, reading_rows, readings_to_csv
from stability_gap.runs.measuring import sampling_of
from stability_gap.runs.migrations import FIRST_SEEN
from stability_gap.runs.record import Record
from stability_gap.utils.files import staged, write_atomically

# In the order of their writing: run.json comes last, since it says that the others are whole.
_RESULT_FILES = (store.CURVES, store.PROBES, store.WEIGHTS, store.RECORD)
_RUN_FILES = (store.PLOT, store.SUMMARY, FIRST_SEEN, *_RESULT_FILES)


class Busy(Exception):
    """Another process is writing this run."""


class RunWriter:
    """Lock a run's folder and write the run into it.

        with RunWriter(folder, config) as writer:
            writer.begin()
            ...
            writer.finish(curves, record)

    An error between `begin` and `finish` is noted in the folder. A run that the folder holds
    already stays until the new one is on disk, and its files then get the suffix `.replaced`,
    or `.replaced.2` and so on where that is taken.
    Without `wait`, entering raises `Busy` while another process holds the lock. The system frees
    the lock of a process that dies. With `reentrant`, a lock that this process holds in the same
    way is no obstacle.
    """

    def __init__(
        self, folder: Path, config: Mapping[str, Any], wait: bool = True, reentrant: bool = False
    ) -> None:
        self.folder = folder
        self._config = config
        self._wait = wait
        self._lock = FileLock(folder / store.LOCK, thread_local=False, is_singleton=reentrant)
        self._under_way = False

    def __enter__(self) -> Self:
        check_writable(self.folder)
        try:
            self._lock.acquire(blocking=self._wait)
        except Timeout:
            raise Busy from None
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._under_way and isinstance(error, Exception):
            with suppress(OSError):
                self.mark_unfinished(Mask.of(self._config).hide(describe(error)))
        self._lock.release()
        if self.has_run():  # Whoever locks a new file now finds the run finished.
            with suppress(OSError):
                (self.folder / store.LOCK).unlink()

    def has_run(self) -> bool:
        return (self.folder / store.RECORD).exists()

    def begin(self) -> None:
        """Mark the run as under way. The files of a damaged one get the suffix `.damaged`."""
        try:
            store.read_run(self.folder)
        except store.UnreadableRun as problem:
            if problem.kind == "damaged":
                self._set_aside("damaged")
        for leftover in self.folder.glob(f".*.{'[0-9a-f]' * 8}.tmp"):  # As `staged` names them.
            leftover.unlink(missing_ok=True)
        self._under_way = True
        self.mark_unfinished()

    def mark_unfinished(self, error: str | None = None, **progress: Any) -> None:
        """Write unfinished.json, unless the folder still holds an earlier run."""
        if not self.has_run():
            content = {"config": self._config, "error": error, **progress}
            write_atomically(self.folder / store.UNFINISHED, _to_json(content))

    def finish(
        self,
        curves: Curves,
        record: Record,
        probes: Readings | None = None,
        weights: bytes | None = None,
    ) -> None:
        """Store the run, with its metrics for whoever opens run.json."""
        assert curves.score == score_of(self._config)
        files: dict[str, str | bytes] = {store.CURVES: curves_to_csv(curves)}
        content: dict[str, Any] = {
            "switches": curves.switches,
            "task_names": curves.names,
            "steps": int(curves.steps[-1]),
            "evaluations": int(np.isfinite(curves.values).sum()),
        }
        if probes:
            content["readings"] = len(reading_rows(probes))
            files[store.PROBES] = readings_to_csv(probes)
        if weights is not None:
            files[store.WEIGHTS] = weights
        content |= {"config": self._config, "diverged_at": None, **record}
        if hidden := hidden_digest(self._config):
            content["hidden_sha256"] = hidden
        files[store.RECORD] = _to_json(content | _metrics(curves, content))
        self.write_files(files)

    def write_files(self, files: Mapping[str, str | bytes]) -> None:
        """Store a finished run from the contents of its files, such as `read_files` returns."""
        with ExitStack() as stack:
            ready = {
                name: stack.enter_context(staged(self.folder / name, files[name]))
                for name in _RUN_FILES
                if name in files
            }
            self._set_aside("replaced")
            for name, temporary in ready.items():
                temporary.replace(self.folder / name)
        self._under_way = False
        (self.folder / store.UNFINISHED).unlink(missing_ok=True)

    def move_run(self, place: Path) -> Path:
        """Move the stored run to the folder `place`, with a number if that is taken. Return it."""
        (other,) = free_paths([place])
        files = read_files(self.folder)
        with RunWriter(other, self._config) as writer:
            writer.write_files(files)
        for name in reversed(files):
            (self.folder / name).unlink()
        return other

    def _set_aside(self, suffix: str) -> None:
        """Rename the run's files by adding one suffix that none of them has taken yet."""
        kept = free_paths([self.folder / f"{name}.{suffix}" for name in _RUN_FILES])
        for name, path in zip(reversed(_RUN_FILES), reversed(kept), strict=True):
            with suppress(FileNotFoundError):
                (self.folder / name).rename(path)


def free_paths(paths: Sequence[Path]) -> list[Path]:
    """Return the paths. If any is taken, add the first free one of `.2`, `.3`, ... to all."""
    found = list(paths)
    number = 1
    while any(map(os.path.lexists, found)):
        number += 1
        found = [path.with_name(f"{path.name}.{number}") for path in paths]
    return found


def read_files(folder: Path) -> dict[str, bytes]:
    """Read a finished run's files, to write them elsewhere."""
    paths = (folder / name for name in _RUN_FILES)
    return {path.name: path.read_bytes() for path in paths if path.exists()}


def check_writable(folder: Path) -> None:
    """Make `folder`, and raise `InputError` if no file can be written in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"0")
    except OSError as error:
        cause = error.strerror or error
        raise InputError(
            f"Cannot write to {folder}: {cause}. Choose another output_dir."
        ) from error


def _metrics(curves: Curves, record: Mapping[str, Any]) -> dict[str, Any]:
    sampling = sampling_of(record, curves.tasks)
    metrics = {variant: measure_curves(curves, sampling, variant) for variant in VARIANTS}
    return {
        "metrics": {variant: m.record for variant, m in metrics.items()},
        "windows": {variant: window_records(m) for variant, m in metrics.items()},
    }


def _to_json(content: Mapping[str, Any]) -> str:
    plain = without_secrets(store.without_nan(content))
    versioned = {"format_version": store.FORMAT_VERSION, **plain}
    return json.dumps(versioned, indent=1, allow_nan=False) + "\n"
