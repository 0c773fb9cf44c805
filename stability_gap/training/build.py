"""Assemble one experiment from its settings, and carry it out."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stability_gap.accel import kernels
from stability_gap.accel.kernels.shapes import MAX_INPUTS
from stability_gap.config.schema import Settings
from stability_gap.config.targets import build
from stability_gap.data.examples import Task
from stability_gap.data.loading import load
from stability_gap.evaluation.evaluator import Evaluator
from stability_gap.evaluation.reference import ReferenceEngine
from stability_gap.evaluation.weights import EvaluatedWeights
from stability_gap.metrics.curves import Curves
from stability_gap.models.perceptron import linear_layers
from stability_gap.optimizers.updater import Updater
from stability_gap.runs.readings import Readings
from stability_gap.training import assembly
from stability_gap.training.divergence import diverged_at
from stability_gap.training.footprint import check_memory
from stability_gap.training.trainer import CheckpointPaths, Execution
from stability_gap.utils import hardware
from stability_gap.utils.machine import cores

# Evaluation is at most a few times the work of training, so more helpers would only wait.
MAX_HELPERS = 15


@dataclass(frozen=True)
class Result:
    curves: Curves
    diverged_at: int | None
    provenance: dict[str, Any]
    readings: Readings = field(default_factory=dict)


class Experiment:
    """Constructing one checks everything that can be checked before training."""

    def __init__(self, settings: Settings, copies: int = 1) -> None:
        self.settings = settings
        self.threads = settings.threads or cores()
        hardware.use_threads(1)
        self.device = hardware.choose_device(settings.device)
        data = load(settings.data, settings.evaluation.split, self.device, settings.scenario.ours)
        self.tasks = assembly.make_tasks(settings, data)
        self.phases = settings.phases(len(self.tasks))
        self.bounds = (0, *(phase.stop for phase in self.phases))
        self.method = assembly.make_method(settings, self.tasks, self.phases)
        self.probes = {name: build(recipe) for name, recipe in settings.probes.items()}

        self._helpers = min(self.threads - 1, MAX_HELPERS)
        outline = assembly.outline(settings, self.tasks[0])
        check_memory(settings, outline, self.tasks, self._helpers, self.device, copies)
        self.model = assembly.make_model(settings, self.tasks[0], self.device)
        self.updater = Updater(self.model, settings.training)
        self.updater.watch_gradient = bool(self.probes)
        later = Updater(self.model, settings.branch.training) if settings.branch else self.updater
        apart = self.updater.is_schedule_free or later.is_schedule_free
        self.evaluated = EvaluatedWeights(self.model, settings.evaluation.average, apart)

        self.forward: nn.Module = self.model
        engine = ReferenceEngine
        self.fallback = _obstacle(self.model, self.tasks, self.device)
        if self.fallback is None:
            from stability_gap.accel.engine import TunedEngine
            from stability_gap.accel.sparse import SparsePerceptron

            # Users' own methods may need second derivatives, which it lacks.
            if settings.method.ours:
                self.forward = SparsePerceptron(*self.model.children())
            engine = TunedEngine if settings.evaluation.engine == "auto" else ReferenceEngine
        else:
            self._helpers = 0
        self.training_threads = self.threads if self.fallback else 1
        self.engine = engine([task.test for task in self.tasks])

    def run(
        self,
        progress: Callable[[int], None] = lambda step: None,
        shelf: CheckpointPaths | None = None,
    ) -> Result:
        """Without a `shelf`, nothing is read from disk or written to it."""
        hardware.use_threads(self.training_threads)
        _keep_freed_memory()
        timing = self.settings.evaluation, self.bounds, self.settings.seed
        with Evaluator(self.evaluated.model, self.engine, *timing, self._helpers) as evaluator:
            execution = Execution(self, evaluator, progress)
            execution.complete(shelf)
            curves = evaluator.curves()
        broke, provenance = self.conclude(execution.losses)
        provenance |= {"resumed_at": execution.resumed_at}
        return Result(curves, broke, provenance, execution.panel.readings)

    def conclude(self, losses: Tensor) -> tuple[int | None, dict[str, Any]]:
        """When the trained model diverged, and what run.json says of how it was made."""
        weights = torch.cat([p.detach().flatten().float().cpu() for p in self.model.parameters()])
        provenance = self.conditions() | {
            "test_sizes": [len(task.test) for task in self.tasks],
            "fallback": self.fallback,
            "threads": self.threads,
            "weights_sha256": hashlib.sha256(weights.numpy().data).hexdigest(),
        }
        return diverged_at(losses.cpu().numpy(), bool(weights.isfinite().all())), provenance

    def conditions(self) -> dict[str, Any]:
        """What decides the last bits of a run, apart from its settings."""
        return {
            "engine": self.engine.name,
            "training_threads": self.training_threads,
            "versions": hardware.versions(),
            "hardware": hardware.describe(self.device),
        }


def _obstacle(model: nn.Module, tasks: list[Task], device: torch.device) -> str | None:
    """Why the tuned path cannot serve this run, or None if it can."""
    layers = linear_layers(model)
    if device.type != "cpu":
        return f"the device is {device.type}"
    if layers is None:
        return "the model is not a plain ReLU perceptron"
    if any(task.test.pixels.dtype != torch.uint8 for task in tasks):
        return "the images are floats, not bytes"
    if reason := kernels.obstacle():
        return reason
    if any(layer.in_features > MAX_INPUTS for layer in layers):
        return f"a layer is wider than {MAX_INPUTS}"
    return None


def _keep_freed_memory() -> None:
    """Stop glibc from handing each step's buffers back to the system, only to fault them in again.

    It keeps up to twice the largest mapped block freed so far, if that was below 32 MB.
    """
    np.empty(30_000_000, np.uint8)
