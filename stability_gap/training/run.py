"""One run from its config to its folder: find it stored, or lock, train and write it.

Importing torch takes seconds, so it happens only once something has to be trained.
"""

import gc
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stability_gap.config.identity import folder_name, identity
from stability_gap.config.schema import Settings, parse_settings
from stability_gap.data import embedded
from stability_gap.errors import InputError, RunWarning
from stability_gap.runs import corrections, store
from stability_gap.runs.record import Record
from stability_gap.runs.writer import RunWriter
from stability_gap.training.inputs import anchor_paths, check_same_inputs, input_digests

if TYPE_CHECKING:
    from stability_gap.training.build import Experiment
    from stability_gap.training.checkpoints import CheckpointPaths
    from stability_gap.training.result import TrainingResult

TRUNKS = ".trunks"


class Job:
    """One run to be made.

    Args:
        config: The composed config.
        base: The folder that relative paths start at.
        invocation: Names the command. Under `overwrite`, only its own result counts as finished.
    """

    def __init__(
        self, config: Mapping[str, Any], base: Path = Path(), invocation: str | None = None
    ) -> None:
        self.config = config
        self.settings = anchor_paths(parse_settings(config), base)
        self.folder = self.settings.output_dir / folder_name(config)
        self.result: TrainingResult | None = None  # Set if this job has trained the run itself.
        self._invocation = invocation or uuid.uuid4().hex

    @cached_property
    def digests(self) -> Record:
        return input_digests(self.settings)

    def finished(self) -> store.Run | None:
        """Return the stored run, or None if it has to be trained."""
        run = self._stored()
        if run is None or self._outdated_reason(run):
            return None
        if self.settings.overwrite and run.record.get("invocation") != self._invocation:
            return None
        check_same_inputs(run, self.settings, self.digests, self.config.get("data", {}).get("root"))
        if self.settings.save_weights and not (self.folder / store.WEIGHTS).exists():
            return None
        return run

    def prepare(self, threads: int | None = None, copies: int = 1) -> "Experiment":
        """Build the run's parts. `threads` applies if the config sets none."""
        if "torch" not in sys.modules:
            _import_torch(self.settings)
        from stability_gap.training.build import build

        experiment = build(replace(self.settings, threads=self.settings.threads or threads), copies)
        self.digests = input_digests(self.settings)  # Of the files as they have just been read.
        return experiment

    def run(
        self,
        experiment: "Experiment",
        progress: Callable[[int], None] | None = None,
        wait: bool = True,
    ) -> store.Run:
        """Train and store the run. Without `wait`, raise `Busy` while another process does."""
        from stability_gap.training.single_run import train

        with RunWriter(self.folder, self.config, wait) as writer:
            if run := self.finished():
                return run
            self.begin(writer)
            start = time.perf_counter()
            result = train(experiment, progress, self._checkpoint_paths(experiment))
            self.write(writer, result, time.perf_counter() - start)
        return store.read_run(self.folder)

    def begin(self, writer: RunWriter) -> None:
        """Mark the run as under way, and move an outdated result of it out of the way."""
        run = self._stored()
        if run and (reason := self._outdated_reason(run)):
            kept = writer.move_run(corrections.OUTDATED_SUFFIX)
            message = f"The stored run is outdated, as {reason}. It is kept in {kept}."
            warnings.warn(message, RunWarning, stacklevel=1)
        writer.begin()

    def write(self, writer: RunWriter, result: "TrainingResult", seconds: float) -> None:
        record = result.record | self.digests
        record |= Record(revision=corrections.REVISION, wall_time_s=round(seconds, 2))
        if self.settings.overwrite:
            record["invocation"] = self._invocation
        weights = result.weights_file() if self.settings.save_weights else None
        writer.finish(result.curves, record, result.readings, weights)
        self.result = result

    def _stored(self) -> store.Run | None:
        """Return the run in the folder. What may be good, or is not ours, is never replaced."""
        try:
            run = store.read_run(self.folder)
        except store.UnreadableRun as problem:
            if problem.kind in ("unfinished", "damaged"):
                return None
            raise
        if identity(run.config) != identity(self.config):
            raise InputError(f"{self.folder} holds a run with other settings. Move it elsewhere.")
        return run

    def _outdated_reason(self, run: store.Run) -> str | None:
        if reason := corrections.outdated_reason(run):
            return reason
        if not (doubt := corrections.doubt_reason(run)):
            return None
        if not self._model_is_plain:
            return doubt
        with suppress(OSError):
            (self.folder / corrections.MODEL_CHECKED).touch()
        return None

    @cached_property
    def _model_is_plain(self) -> bool:
        from stability_gap.models.inspection import not_a_plain_perceptron

        return not_a_plain_perceptron(self.prepare().model) is None

    def _checkpoint_paths(self, experiment: "Experiment") -> "CheckpointPaths":
        from stability_gap.training.checkpoints import CheckpointPaths
        from stability_gap.training.result import conditions

        trunk = None
        if task := self.settings.branch.task:  # Branches share it if all else agrees.
            shared = {"task": task, "conditions": conditions(experiment)}
            if not self.settings.data.is_builtin:  # No digest tells a user's datasets apart.
                shared["root"] = self.settings.data.arguments.get("root")
            name = folder_name({**self.config, "branch": shared})
            trunk = self.folder.with_name(TRUNKS) / f"{name}.pt"
        hashes = self._stamp(self.config), self._stamp({**self.config, "branch": None})
        invocation = self._invocation if self.settings.overwrite else None
        return CheckpointPaths(self.folder / store.CHECKPOINT, trunk, *hashes, invocation)

    def _stamp(self, config: Mapping[str, Any]) -> str:
        digests = "".join(map(str, self.digests.values()))
        revision = corrections.latest_correction(config)[0]
        return f"{digests} revision {revision}" if revision else digests


def _import_torch(settings: Settings) -> None:
    """Import torch without the garbage collector, which would take a fifth of the time."""
    if settings.data.target.endswith(embedded.embedded_mnist.__name__):
        embedded.read_ahead()
    gc.disable()
    try:
        import_module("stability_gap.training.single_run")
        gc.freeze()
    finally:
        gc.enable()
