"""From settings to the parts of one run. All that can be checked before training is checked."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn

from stability_gap.config.schema import Settings
from stability_gap.config.targets import instantiate
from stability_gap.data.examples import Examples, Task
from stability_gap.evaluation.evaluator import Evaluator
from stability_gap.evaluation.reference import ReferenceEngine
from stability_gap.evaluation.schedule import EvalSchedule
from stability_gap.evaluation.scheduled import ScheduledEvaluator
from stability_gap.evaluation.weights import EvaluatedWeights
from stability_gap.methods.base import Method
from stability_gap.mitigations.in_run import RunMitigations
from stability_gap.models.perceptron import linear_layers
from stability_gap.optimizers.updater import OptimizerCalls, Updater
from stability_gap.probes.base import Probe
from stability_gap.runs.record import Record
from stability_gap.training import parts
from stability_gap.training.hooks import Hook
from stability_gap.training.tasks import Phase, make_phases, make_tasks
from stability_gap.utils import hardware
from stability_gap.utils.isolation import Snapshot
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
    evaluator: Evaluator
    engine: ReferenceEngine
    probes: dict[str, Probe]
    hooks: dict[str, Hook]
    acceleration: "Acceleration | None"
    plain_reason: str | None  # Why nothing of `accel` serves the run.
    final: Snapshot | None = None  # The model that the curves end on, if hooks change it later.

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

    def make_evaluator(self) -> ScheduledEvaluator:
        given = self.evaluator, self.schedule, self.settings.seed
        helpers = min(self.threads - 1, MAX_HELPERS)
        if self.acceleration:
            return ScheduledEvaluator(*given, helpers, can_copy=self.acceleration.serves)
        # Only a perceptron's activations are small enough to be held once per thread.
        is_perceptron = linear_layers(self.model) and not self.settings.runs_user_code
        if helpers and self.device.type == "cpu" and is_perceptron:
            return ScheduledEvaluator(*given, helpers + 1, in_rounds=True, can_copy=lambda: True)
        return ScheduledEvaluator(*given)

    def training_model(self) -> nn.Module:
        return self.acceleration.training_model() if self.acceleration else self.model


@hardware.torch_settings(threads=1)
def build(settings: Settings, copies: int = 1) -> Experiment:
    """Make a run's parts, or raise `InputError`. The memory must hold `copies` of the run."""
    device = hardware.choose_device(settings.device)
    threads = settings.threads or cores()
    tasks, own_data = make_tasks(settings, device)
    phases = make_phases(settings, len(tasks))
    method = parts.make_method(settings, tasks, phases)
    probes = {name: instantiate(config) for name, config in settings.probe.items()}
    hooks = parts.make_hooks(settings)
    parts.check_memory(settings, tasks, phases, device, copies)
    model = parts.make_model(settings, tasks[0], device)

    engine = ReferenceEngine([task.test for task in tasks])
    calls = OptimizerCalls()
    acceleration, quick_engine, plain_reason = _accelerate(settings, model, method, tasks)
    if acceleration:
        tasks = acceleration.tasks
        calls = acceleration.optimizer_calls
    if quick_engine and settings.eval.engine == "auto":
        engine = quick_engine
    mitigations = parts.make_mitigations(settings, model, method, tasks)
    readout = mitigations.readout if mitigations and mitigations.driver.acts_at("readout") else None

    updater = Updater(model, phases[0].update, calls)
    last_updater = Updater(model, phases[-1].update, calls) if settings.branch.task else updater
    if mitigations:
        parts.check_mitigations(mitigations.driver, probes.values(), [updater, last_updater])
    evaluated = EvaluatedWeights(model, settings.eval.average)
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
        evaluated=evaluated,
        evaluator=Evaluator(model, engine, evaluated.current, readout),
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
    if not _has_only_images(tasks):
        return None, None, "the data are not images in memory"
    from stability_gap.accel import accelerate

    answer = accelerate(settings, model, method, tasks)
    if isinstance(answer, str):
        return None, None, answer
    if isinstance(answer, ReferenceEngine):
        return None, answer, None
    return answer, answer.engine, None


def _has_only_images(tasks: list[Task]) -> bool:
    return all(isinstance(part, Examples) for task in tasks for part in (task.train, task.test))
