"""Drive the loop: measure each step, and stop, store and resume anywhere."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from filelock import FileLock

from stability_gap.evaluation.evaluator import Evaluator
from stability_gap.probes.panel import ProbeRunner
from stability_gap.training import checkpoints, loop
from stability_gap.utils.isolation import get_rng_state, set_rng_state
from stability_gap.utils.streams import Stream, torch_seed

if TYPE_CHECKING:
    from stability_gap.training.build import Experiment


@dataclass(frozen=True)
class CheckpointPaths:
    """Where a run keeps its checkpoint, and where branches find the part that they share."""

    checkpoint: Path
    trunk: Path | None
    stamp: str = ""


class Execution:
    def __init__(
        self, experiment: "Experiment", evaluator: Evaluator, progress: Callable[[int], None]
    ) -> None:
        self._parts, self._evaluator, self._progress = experiment, evaluator, progress
        self._settings, self._step = experiment.settings, 0
        self.losses = torch.zeros(experiment.bounds[-1], device=experiment.device)
        models = experiment.model, experiment.evaluated.model
        self.panel = ProbeRunner(
            experiment.probes, *models, experiment.tasks, experiment.bounds, self._settings.seed
        )
        self.resumed_at: int | None = None

    def complete(self, shelf: CheckpointPaths | None) -> None:
        if shelf and self._restore(shelf.checkpoint, shelf):
            self.resumed_at = self._step
        branch, bounds = self._settings.branch, self._parts.bounds
        if shelf and shelf.trunk and branch and self._step < (fork := bounds[branch.task - 1]):
            shelf.trunk.parent.mkdir(exist_ok=True)
            with FileLock(shelf.trunk.with_suffix(".lock")):  # The first branch trains it for all.
                if not self._restore(shelf.trunk, shelf):
                    self._advance(fork, shelf)
                    checkpoints.save(shelf.trunk, self._state(), shelf.stamp)
        self._advance(bounds[-1], shelf)

    def _advance(self, until: int, shelf: CheckpointPaths | None) -> None:
        parts, settings = self._parts, self._settings
        if self._step == 0:
            seed = torch_seed(settings.seed, Stream.TRAINING)
            torch.manual_seed(seed)
            random.seed(seed)  # For users' own classes.
            np.random.seed(seed % 2**32)
            self._observe()
        tasks = [task.train for task in parts.tasks]
        updates = loop.train(
            parts.forward, parts.method, parts.updater, tasks, settings, self._step
        )
        for update in islice(updates, until - self._step):
            self._step, self.losses[update.step - 1] = update.step, update.loss
            parts.evaluated.follow(parts.updater, update.step, update.batch.inputs)
            self._observe()
            if shelf and settings.checkpoint_every and update.step % settings.checkpoint_every == 0:
                checkpoints.save(shelf.checkpoint, self._state(), shelf.stamp)
        if self._step < until:
            raise RuntimeError("the method's batches ran out; they must go on without end")

    def _observe(self) -> None:
        self._evaluator.observe(self._step)
        self.panel.observe(self._step, self._parts.updater.gradient_norm)
        self._progress(self._step)

    def _holders(self) -> dict[str, Any]:
        parts = self._parts
        holders = {"model": parts.model, "method": parts.method, "panel": self.panel}
        averaged = self._settings.evaluation.average is not None
        return holders | ({"average": parts.evaluated.model} if averaged else {})

    def _state(self) -> dict[str, Any]:
        return {name: holder.state_dict() for name, holder in self._holders().items()} | {
            "step": self._step,
            "updater": self._parts.updater.state_dict(),
            "chance": get_rng_state([self._parts.device]),
            "losses": self.losses,
            "correct": self._evaluator.counts(),
        }

    def _restore(self, path: Path, shelf: CheckpointPaths) -> bool:
        if (state := checkpoints.load(path, shelf.stamp, self._parts.device)) is None:
            return False
        self._step = state["step"]
        for name, holder in self._holders().items():
            holder.load_state_dict(state[name])
        task = int(np.searchsorted(self._parts.bounds, self._step))
        self._parts.updater.load_state_dict(state["updater"], self._settings.training_of(task))
        self.losses.copy_(state["losses"])
        self._evaluator.counts().copy_(state["correct"])
        set_rng_state(state["chance"])
        self.panel.expect(self._step + 1)
        self._progress(self._step)
        return True
