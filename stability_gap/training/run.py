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

from stability_gap.config.identity import folder_name, identity, without_score
from stability_gap.config.schema import Settings, parse_settings
from stability_gap.config.secrets import Mask, without_secrets
from stability_gap.data import embedded
from stability_gap.data.fingerprint import anchored
from stability_gap.errors import InputError, RunWarning
from stability_gap.metrics.scores import ACCURACY
from stability_gap.runs import corrections, migrations, store
from stability_gap.runs.record import Record
from stability_gap.runs.writer import RunWriter
from stability_gap.training.provenance.origin import Origin, file_digests

if TYPE_CHECKING:
    from stability_gap.training.build import Experiment
    from stability_gap.training.checkpoints import Checkpointing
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
        self.base = base
        self.settings = _anchor_paths(parse_settings(config), base)
        self.folder = self.settings.output_dir / folder_name(config)
        self.result: TrainingResult | None = None  # Set if this job has trained the run itself.
        self._invocation = invocation or uuid.uuid4().hex
        self.origin = Origin(config, self.settings, self._invocation)

    def finished(self) -> store.Run | None:
        """Return the stored run, or None if it has to be trained."""
        run = self._stored()
        if run is None or self._is_from_this_command(run):
            return run
        if self.settings.overwrite or self._outdated_reason(run):
            return None
        self._check_root(run)
        if self.change_since(run):
            return None
        if self.settings.save_weights and not (self.folder / store.WEIGHTS).exists():
            return None
        if self.origin.code.digest and "code_sha256" not in run.record:
            migrations.add_missing_digests(run.record, run.folder, self.origin.record())
        return run

    def change_since(self, run: store.Run) -> str | None:
        """Say how the code or the data differ from those that made `run`, or return None."""
        stored_at = (run.folder / store.RECORD).stat().st_mtime
        return self.origin.change_since(run.record, stored_at)

    def prepare(self, threads: int | None = None, copies: int = 1) -> "Experiment":
        """Build the run's parts. `threads` applies if the config sets none."""
        if "torch" not in sys.modules:
            _import_torch(self.settings)
        from stability_gap.training.build import build

        self.origin.load_code()
        experiment = build(replace(self.settings, threads=self.settings.threads or threads), copies)
        self.origin.files = file_digests(self.settings)  # Of the data as they have just been read.
        self.origin.own_data = experiment.own_data
        return experiment

    def run(
        self,
        experiment: "Experiment",
        progress: Callable[[int], None] | None = None,
        wait: bool = True,
    ) -> store.Run:
        """Train and store the run. Without `wait`, raise `Busy` while another process does."""
        from stability_gap.training.single_run import train

        files = self._checkpointing(experiment)
        config = self.config
        if (score := experiment.tasks[0].test.objective.score) != ACCURACY:
            config = {**config, "eval": config["eval"] | {"score": score.to_config()}}
        with RunWriter(self.folder, config, wait) as writer:
            if run := self.finished():
                return run
            self.begin(writer)
            start = time.perf_counter()
            result = train(experiment, progress, files)
            self.write(writer, result, time.perf_counter() - start)
            (self.folder / store.CHECKPOINT).unlink(missing_ok=True)
        return store.read_run(self.folder)

    def begin(self, writer: RunWriter) -> None:
        """Mark the run as under way, and move a result that no longer holds out of the way."""
        run = self._stored()
        if run and (reason := self._outdated_reason(run)):
            name = self.folder.name + corrections.OUTDATED_SUFFIX
            kept = writer.move_run(self.folder.with_name(name))
            message = f"The stored run is outdated, as {reason}. It is kept in {kept}."
            warnings.warn(message, RunWarning, stacklevel=1)
        elif run and (reason := self.change_since(run)):
            kept = writer.move_run(self.folder.with_name(corrections.SUPERSEDED) / self.folder.name)
            message = f"The stored run is trained again, as {reason}. It is kept in {kept}."
            warnings.warn(message, RunWarning, stacklevel=1)
        writer.begin()

    def write(self, writer: RunWriter, result: "TrainingResult", seconds: float) -> None:
        origin = self.origin.record()
        record = result.record | origin
        record["versions"] = result.record["versions"] | self.origin.code.versions
        record |= Record(revision=corrections.REVISION, wall_time_s=round(seconds, 2))
        if self.settings.overwrite or origin:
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
        is_ours = "source" not in run.config
        if not is_ours or identity(without_score(run.config)) != identity(
            without_secrets(self.config)
        ):
            raise InputError(f"{self.folder} holds a run with other settings. Move it elsewhere.")
        return run

    def _is_from_this_command(self, run: store.Run) -> bool:
        """Say whether this command has made the run, here or in one of its workers."""
        return run.record.get("invocation") == self._invocation

    def _check_root(self, run: store.Run) -> None:
        """Refuse other data from another `data.root`: that is a second dataset, and no edit."""
        root = without_secrets(self.config.get("data", {}).get("root"))
        if run.config.get("data", {}).get("root") == root:
            return
        stored = run.record.get("data_sha256")
        if self.origin.inputs.get("data_sha256", stored) != stored:
            raise InputError(
                f"The dataset in data.root={root} is not known to be that of the run in "
                f"{run.folder}. Give it another data.name, or set overwrite=true."
            )

    def _outdated_reason(self, run: store.Run) -> str | None:
        if reason := corrections.outdated_reason(run):
            return reason
        if not (doubt := migrations.unchecked_model_reason(run.record, run.folder)):
            return None
        if not self._model_is_plain:
            return doubt
        with suppress(OSError):
            (self.folder / migrations.MODEL_CHECKED).touch()
        return None

    @cached_property
    def _model_is_plain(self) -> bool:
        from stability_gap.models.inspection import not_a_plain_perceptron

        return not_a_plain_perceptron(self.prepare().model) is None

    def _checkpointing(self, experiment: "Experiment") -> "Checkpointing":
        from stability_gap.training.checkpoints import Checkpointing, checksums

        trunk = self._trunk_path(experiment)
        return Checkpointing(
            checkpoint=self.folder / store.CHECKPOINT,
            stamp=self._stamp(self.config),
            trunk=trunk,
            trunk_stamp=self._stamp({**self.config, "branch": None}),
            origin=self.origin,
            invocation=self._invocation if self.settings.overwrite else None,
            mask=Mask.of(self.config),
            initial=checksums(experiment.model) if trunk or self.settings.checkpoint_every else {},
        )

    def _trunk_path(self, experiment: "Experiment") -> Path | None:
        """Name the trunk of a branch by all that it depends on. Branches with one name share it."""
        from stability_gap.training.result import conditions

        if not (task := self.settings.branch.task):
            return None
        # The code of the branch's own parts has no share in the trunk.
        origin = Origin({**self.config, "branch": None}, self.settings, self._invocation)
        origin.files = self.origin.files
        origin.own_data = self.origin.own_data
        shared = {
            "task": task,
            "conditions": conditions(experiment),
            "origin": origin.record() | Record(code_edited_at=0),
        }
        if len(experiment.tasks[0].train) < len(experiment.scenario_tasks[0].train):  # A guard.
            shared["training_sizes"] = [len(past.train) for past in experiment.tasks[: task - 1]]
        if self.settings.runs_user_code:  # Its trunk keeps the last gradients.
            shared["gradients"] = True
        if self.settings.hooks:  # They may change the model after the switch has been measured.
            shared["scenario"] = self.config["branch"].get("scenario", {})
        name = folder_name({**self.config, "branch": shared})
        return self.folder.with_name(TRUNKS) / f"{name}.pt"

    def _stamp(self, config: Mapping[str, Any]) -> str:
        """Return what a checkpoint must agree in: the input files, and our last correction."""
        digests = "".join(map(str, self.origin.files.values()))
        revision = corrections.latest_correction(config)[0]
        return f"{digests} revision {revision}" if revision else digests


def _anchor_paths(settings: Settings, base: Path) -> Settings:
    """Start the relative paths at `base`, since a worker may have another working directory."""
    data = anchored(settings.data, base)
    weights = None if settings.init_weights is None else base / settings.init_weights
    model = settings.model
    folder = base / Path(str(model.arguments.get("id"))).expanduser()
    if model.is_builtin and "id" in model.arguments and folder.is_dir():
        model = replace(model, arguments=model.arguments | {"id": str(folder)})
    branch = settings.branch
    if branch.settings:
        branch = replace(branch, settings=_anchor_paths(branch.settings, base))
    output_dir = base / settings.output_dir
    return replace(
        settings, data=data, model=model, init_weights=weights, output_dir=output_dir, branch=branch
    )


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
