"""From settings to the parts of one run. All that can be checked before training is checked."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn

from stability_gap.config.schema import Settings
from stability_gap.config.targets import instantiate
from stability_gap.data.examples import Task
from stability_gap.evaluation.evaluator import AlternatingEvaluator, Evaluator
from stability_gap.evaluation.reference import ReferenceEngine
from stability_gap.evaluation.schedule import EvalSchedule
from stability_gap.evaluation.weights import EvaluatedWeights
from stability_gap.methods.base import Method
from stability_gap.mitigations.in_run import RunMitigations
from stability_gap.models.perceptron import linear_layers
from stability_gap.optimizers.factory import OptimizerCalls
from stability_gap.optimizers.updater import Updater
from stability_gap.probes.base import Probe
from stability_gap.runs.record import Record
from stability_gap.training import parts
from stability_gap.training.hooks import Hook
from stability_gap.training.memory import check_memory
from stability_gap.training.phases import Phase, make_phases
from stability_gap.training.tasks import make_tasks
from stability_gap.utils import hardware
from stability_gap.utils.machine import cores

if TYPE_CHECKING:
    from stability_gap.accel.acceleration import Acceleration

# Evaluation is at most a few times the work of training, so more helpers would only wait.
MAX_HELPERS = 15


@dataclass
class Experiment:
    """The parts of one run, ready to train."""

    settings: Settings
    device: torch.device
    threads: int
    tasks: list[Task]
    own_data: Record  # The digests of what a user's dataset and scenario have returned.
    phases: list[Phase]
    schedule: EvalSchedule
    model: nn.Module
    method: Method
    mitigations: RunMitigations | None
    updater: Updater
    evaluated: EvaluatedWeights
    engine: ReferenceEngine
    probes: dict[str, Probe]
    hooks: dict[str, Hook]
    acceleration: "Acceleration | None"
    plain_reason: str | None  # Why nothing of `accel` serves the run.

    @property
    def bounds(self) -> tuple[int, ...]:
        return tuple(self.schedule.bounds)

    @property
    def fallback(self) -> str | None:
        """Why the run is in plain PyTorch, from its start or by now."""
        if self.acceleration:
            return self.acceleration.guard.reason
        return self.plain_reason or self.engine.fallback

    @property
    def training_threads(self) -> int:
        return 1 if self.acceleration else self.threads

    def make_evaluator(self) -> Evaluator:
        given = self.evaluated, self.engine, self.schedule, self.settings.seed
        helpers = _helpers(self.threads)
        if self.acceleration:
            return Evaluator(*given, helpers)
        # Only a perceptron's activations are small enough to be held once per thread.
        if helpers and self.device.type == "cpu" and linear_layers(self.model):
            return AlternatingEvaluator(*given, helpers + 1)
        return Evaluator(*given)

    def training_model(self) -> nn.Module:
        return self.acceleration.training_model() if self.acceleration else self.model


@hardware.torch_settings(threads=1)
def build(settings: Settings, copies: int = 1) -> Experiment:
    """Make a run's parts, or raise `InputError`. The memory must hold `copies` of the run."""
    device, threads = hardware.choose_device(settings.device), settings.threads or cores()
    tasks, own_data = make_tasks(settings, device)
    phases = make_phases(settings, len(tasks))
    method = parts.make_method(settings, tasks, phases)
    probes = {name: instantiate(config) for name, config in settings.probe.items()}
    hooks = parts.make_hooks(settings)
    meta_model = parts.meta_model(settings, tasks[0])
    check_memory(settings, meta_model, tasks, phases, _helpers(threads), copies)
    model = parts.make_model(settings, tasks[0], device)

    engine, calls = ReferenceEngine([task.test for task in tasks]), OptimizerCalls()
    acceleration, quick_engine, plain_reason = _accelerate(settings, model, method, tasks)
    if acceleration:
        tasks, calls = acceleration.tasks, acceleration.optimizer_calls
    if quick_engine and settings.eval.engine == "auto":
        engine = quick_engine
    mitigations = parts.make_mitigations(settings, model, method, tasks)
    readout = mitigations.readout if mitigations and mitigations.chain.acts_at("readout") else None

    def is_static() -> bool:
        return not settings.runs_user_code or bool(acceleration and acceleration.serves())

    updater = Updater(model, phases[0].update, calls)
    last_updater = Updater(model, phases[-1].update, calls) if settings.branch.task else updater
    if mitigations:
        parts.check_mitigations(mitigations.chain, probes.values(), [updater, last_updater])
    schedule_free = updater.is_schedule_free or last_updater.is_schedule_free
    bounds = (0, *(phase.stop for phase in phases))
    return Experiment(
        settings=settings,
        device=device,
        threads=threads,
        tasks=tasks,
        own_data=own_data,
        phases=phases,
        schedule=EvalSchedule(settings.eval, bounds, [len(task.test) for task in tasks]),
        model=model,
        method=method,
        mitigations=mitigations,
        updater=updater,
        evaluated=EvaluatedWeights(model, settings.eval.average, schedule_free, is_static, readout),
        engine=engine,
        probes=probes,
        hooks=hooks,
        acceleration=acceleration,
        plain_reason=plain_reason,
    )


def _accelerate(
    settings: Settings, model: nn.Module, method: Method, tasks: list[Task]
) -> tuple["Acceleration | None", ReferenceEngine | None, str | None]:
    """Return the quicker parts for training, the quicker engine, and why if there is neither."""
    if not settings.accelerate:
        return None, None, "accelerate is false"
    from stability_gap.accel import accelerate

    answer = accelerate(settings, model, method, tasks)
    if isinstance(answer, str):
        return None, None, answer
    if isinstance(answer, ReferenceEngine):
        return None, answer, None
    return answer, answer.engine, None


def _helpers(threads: int) -> int:
    return min(threads - 1, MAX_HELPERS)
