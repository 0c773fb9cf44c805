"""Train one experiment: connect the trainer to its evaluator, probes and checkpoints."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from stability_gap.errors import RunWarning
from stability_gap.evaluation.evaluator import Evaluator
from stability_gap.probes.runner import ProbeRunner
from stability_gap.runs.writer import free_paths
from stability_gap.training import checkpoints
from stability_gap.training.build import Experiment
from stability_gap.training.checkpoints import CannotResume, Checkpointing
from stability_gap.training.learner import Learner
from stability_gap.training.result import TrainingResult, collect_result
from stability_gap.training.trainer import Trainer
from stability_gap.utils import hardware
from stability_gap.utils.isolation import get_rng_state, seed_global_rngs, set_rng_state
from stability_gap.utils.streams import Stream, torch_seed

Progress = Callable[[int], None]


def train(
    experiment: Experiment, progress: Progress | None = None, files: Checkpointing | None = None
) -> TrainingResult:
    """Train to the end. Without `files`, nothing is read from disk or written to it."""
    evaluator = experiment.make_evaluator()
    with hardware.torch_settings(experiment.training_threads, experiment.device), evaluator:
        _keep_freed_memory()
        return _SingleRun(experiment, evaluator, progress or (lambda step: None), files).complete()


class _SingleRun:
    def __init__(
        self,
        experiment: Experiment,
        evaluator: Evaluator,
        progress: Progress,
        files: Checkpointing | None,
    ) -> None:
        self._experiment = experiment
        self._settings = experiment.settings
        self._evaluator = evaluator
        self._progress = progress
        self._files = files
        self._learner = Learner(experiment)
        self._probes = ProbeRunner(
            experiment.probes,
            experiment.evaluated,
            experiment.updater,
            experiment.tasks,
            experiment.bounds,
            experiment.settings.seed,
        )
        losses = torch.zeros(experiment.bounds[-1], device=experiment.device)
        self._trainer = Trainer(self._learner, experiment.phases, losses)

    def complete(self) -> TrainingResult:
        files = self._files
        resumed_at = None
        if files and self._restore(files, files.checkpoint, files.stamp):
            resumed_at = self._trainer.step
        if files and files.trunk and self._settings.branch.task:
            self._reach_branch(files, files.trunk, self._settings.branch.task - 1)
        self._fit()
        result = collect_result(self._experiment, self._trainer.losses, self._evaluator.counts())
        result.record["resumed_at"] = resumed_at
        result.readings.update(self._probes.readings)
        return result

    def _fit(self, tasks: int | None = None) -> None:
        if self._trainer.step == 0:
            seed_global_rngs(torch_seed(self._settings.seed, Stream.TRAINING))
        self._trainer.fit(
            evaluate=self._evaluator.evaluate,
            prepare_probe=self._probes.prepare,
            probe=self._probes.measure,
            checkpoint=self._checkpoint,
            progress=self._progress,
            tasks=tasks,
        )

    def _reach_branch(self, files: Checkpointing, trunk: Path, tasks: int) -> None:
        """Load the first `tasks` from the trunk. The first branch to come trains them for all."""
        if self._trainer.step >= self._experiment.bounds[tasks]:
            return
        trunk.parent.mkdir(exist_ok=True)
        with FileLock(trunk.with_suffix(".lock")):
            if self._settings.overwrite or not self._restore(files, trunk, files.trunk_stamp):
                self._fit(tasks)
                checkpoints.save(trunk, self._state_dict(files), files.trunk_stamp)

    def _checkpoint(self, step: int) -> None:
        files = self._files
        every = self._settings.checkpoint_every
        if files and every and step % every == 0 and step < self._experiment.bounds[-1]:
            checkpoints.save(files.checkpoint, self._state_dict(files), files.stamp)

    def _restore(self, files: Checkpointing, path: Path, stamp: str) -> bool:
        """Return whether there was a usable checkpoint. An unusable one is set aside, not lost."""
        if not path.exists():
            return False
        try:
            state = files.mask.reveal(checkpoints.load(path, stamp, self._experiment.device))
            if files.invocation not in (None, state.get("invocation")):
                raise CannotResume("overwrite is true, and another command has made it")
            origin = state.get("origin", {})
            stored_at = path.stat().st_mtime
            if path != files.trunk and (change := files.origin.change_since(origin, stored_at)):
                raise CannotResume(change)
            self._load_state_dict(state)
        except CannotResume as problem:
            warnings.warn(f"cannot resume from {path}: {problem}. Starting anew.", RunWarning, 1)
            (kept,) = free_paths([path.with_name(f"{path.name}.{problem.suffix}")])
            path.rename(kept)
            return False
        self._progress(self._trainer.step)
        return True

    def _state_dict(self, files: Checkpointing) -> dict[str, Any]:
        """Return the whole state. Its keys and the learner's are part of the stored format."""
        return files.mask.hide(self._learner.state_dict()) | {
            "invocation": files.invocation,
            "origin": files.origin.record(),
            "step": self._trainer.step,
            "losses": self._trainer.losses,
            "correct": self._evaluator.counts(),
            "panel": files.mask.hide(self._probes.state_dict()),
            "chance": get_rng_state([self._experiment.device]),
        }

    def _load_state_dict(self, state: dict[str, Any]) -> None:
        step = state["step"]
        phase = next(phase for phase in self._experiment.phases if step <= phase.stop)
        self._learner.load_state_dict(state, phase, step)
        self._trainer.step = step
        self._trainer.losses.copy_(state["losses"])
        self._evaluator.counts().copy_(state["correct"])
        self._probes.load_state_dict(state["panel"])
        set_rng_state(state["chance"])


def _keep_freed_memory() -> None:
    """Stop glibc from handing each step's buffers back to the system, only to fault them in again.

    It keeps up to twice the largest mapped block freed so far, if that was below 32 MB.
    """
    np.empty(30_000_000, np.uint8)
