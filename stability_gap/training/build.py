"""From settings to the parts of one run. All that can be checked before training is checked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from torch import nn

from stability_gap.config.schema import Settings
from stability_gap.data.batches import Source
from stability_gap.data.examples import Examples, Task
from stability_gap.errors import InputError
from stability_gap.evaluation.evaluator import Evaluator
from stability_gap.evaluation.reference import ReferenceEngine
from stability_gap.evaluation.schedule import EvalSchedule
from stability_gap.evaluation.scheduled import ScheduledEvaluator
from stability_gap.evaluation.steps import StepRule
from stability_gap.evaluation.weights import EvaluatedWeights
from stability_gap.guard.in_run import GuardedRun, GuardedUpdates, guard_among, hold_out
from stability_gap.guard.keeper import BudgetKeeper
from stability_gap.methods.base import Method
from stability_gap.methods.gradients import trained
from stability_gap.mitigations.in_run import RunMitigations
from stability_gap.models.adapters import check_adapters_train
from stability_gap.models.perceptron import linear_layers
from stability_gap.models.pretrained import default_lr_factors
from stability_gap.optimizers.updater import OptimizerCalls, Updater
from stability_gap.probes.base import Probe
from stability_gap.runs.record import Record
from stability_gap.training import network
from stability_gap.training.hooks import Hook
from stability_gap.training.parts import Parts, check_branch, make_parts
from stability_gap.training.phases import Phase, plan
from stability_gap.training.tasks import make_tasks
from stability_gap.utils import hardware
from stability_gap.utils.isolation import Snapshot, isolated, seed_global_rngs
from stability_gap.utils.machine import cores, free_memory
from stability_gap.utils.streams import Stream, torch_seed

if TYPE_CHECKING:
    from stability_gap.accel.acceleration import Acceleration
    from stability_gap.accel.head_training import HeadTraining

# Evaluation is at most a few times the work of training, so more helpers would only wait.
MAX_HELPERS = 15


@dataclass
class Experiment:
    """The parts of one run, ready to train."""

    settings: Settings
    device: torch.device
    threads: int
    scenario_tasks: list[Task]  # As the scenario gave them. Forks share them.
    tasks: list[Task]  # As this run has them, after its control and its branch.
    own_data: Record  # The digests of what a user's dataset and scenario have returned.
    phases: list[Phase]
    schedule: EvalSchedule
    model: nn.Module
    frozen: list[str]  # The parameters and layers that the settings have frozen.
    parts: Parts  # Those that act now.
    branch: Parts | None  # Those that are still to take their place.
    updater: Updater
    evaluated: EvaluatedWeights
    evaluator: Evaluator
    engine: ReferenceEngine
    guard: GuardedUpdates | None  # The one that acts now, or else the trunk's.
    guard_engine: ReferenceEngine  # Scores the examples that a guard has held out, if any.
    acceleration: "Acceleration | None"
    plain_reason: str | None  # Why nothing of `accel` serves the run.
    head_training: "HeadTraining | None" = None  # Serves the parts that act now, if any.
    final: Snapshot | None = None  # The model that the curves end on, if hooks change it later.

    @property
    def method(self) -> Method:
        return self.parts.method

    @property
    def mitigations(self) -> RunMitigations | None:
        return self.parts.mitigations

    @property
    def hooks(self) -> dict[str, Hook]:
        return self.parts.hooks

    @property
    def probes(self) -> dict[str, Probe]:
        return self.parts.probes

    @property
    def guard_keeper(self) -> BudgetKeeper | None:
        return self.guard.keeper if self.guard else None

    @property
    def bounds(self) -> tuple[int, ...]:
        return tuple(self.schedule.bounds)

    @property
    def fallback(self) -> str | None:
        """Why the run is in plain PyTorch, from its start or by now."""
        if self.acceleration:
            return self.acceleration.failsafe.reason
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

    def training_sources(self, count: int) -> Sequence[Source]:
        """Return the first tasks' training data, in the form that `training_model` takes."""
        if self.head_training:
            return self.head_training.sources[:count]
        return [task.train for task in self.tasks[:count]]

    def training_model(self) -> nn.Module:
        """Return the model that the method is to call: the run's own, or a quicker stand-in."""
        if self.head_training:
            return self.head_training
        # Not inherited: a subclass may take second derivatives where its base takes none.
        is_first_order = vars(type(self.method)).get("first_order_only", False)
        can_be_sparse = is_first_order and self.parts.settings.precision == "fp32"
        if self.acceleration and can_be_sparse and self.acceleration.serves():
            return self.acceleration.sparse_model
        return self.model

    def enter_branch(self) -> None:
        """Let the branch's parts take the place of the trunk's."""
        assert self.branch
        old = self.parts.settings
        new = self.branch.settings
        self.parts = self.branch
        self.branch = None
        if (new.freeze, new.freeze_batch_norm) != (old.freeze, old.freeze_batch_norm):
            network.set_training(self.model, self.frozen, True)
            self.frozen = network.freeze(self.model, new)
        self.head_training = _head_training(new, self.model, self.tasks)
        if new.eval.average != old.eval.average:
            average = self.evaluated.state_dict() if new.eval.average else None
            self.evaluated = EvaluatedWeights(self.model, new.eval.average)
            self.evaluated.load_state_dict(average, self.updater)
            self.evaluator.weights = self.evaluated.current
        self.evaluator.readout = self.parts.readout
        self.attach_guard(self.parts)
        before = self.guard_keeper
        self.guard = guard_among(self.mitigations) or self.guard
        if before and (keeper := self.guard_keeper) and keeper is not before:
            # The counts go on under the new budget, but the largest drop belongs to the old one.
            keeper.history = replace(before.history, largest_drop=0.0)

    def attach_guard(self, parts: Parts) -> None:
        """Give the guard among `parts`, if there is one, what it works with."""
        if parts.mitigations and (guard := guard_among(parts.mitigations)):
            given = parts.settings, parts.mitigations, self.updater, self.guard_engine
            guard.attach(self.model, GuardedRun(*given, self.training_model, self.bounds))


@hardware.torch_settings(threads=1)
def build(
    settings: Settings,
    copies: int = 1,
    *,
    tasks: Sequence[Task] | None = None,
    model: nn.Module | None = None,
    is_checked: bool = False,
) -> Experiment:
    """Make a run's parts, or raise `InputError`.

    Args:
        settings: The run's settings.
        copies: How many copies of the run the memory must hold.
        tasks: What the scenario gives, if a fork has them from its parent.
        model: Likewise a copy of the model, with its adapter.
        is_checked: Whether the kernels are known to agree with PyTorch on these tasks and model.
    """
    device = hardware.choose_device(settings.device)
    own_data = Record()
    if tasks is None:
        tasks, own_data = make_tasks(settings, device)
    scenario_tasks = list(tasks)
    tasks, phases = plan(settings, scenario_tasks, device)
    tasks, held_out = hold_out(settings, tasks, max(len(tasks), len(scenario_tasks)) - 1)
    check_memory = partial(_check_memory, settings, tasks, phases, device, copies)
    parts = make_parts(settings)

    if model is None:
        check_memory(*network.least_bytes(settings, tasks[0]))
        model = network.make_model(settings, tasks[0], device)
    if factors := default_lr_factors(settings, model):
        phases = [replace(phase, default_factors=factors) for phase in phases]
    frozen = network.freeze(model, settings)
    if settings.adapter and all(phase.settings.freeze == settings.freeze for phase in phases):
        check_adapters_train(model)
    example_bytes = network.try_model(model, tasks[0], settings.scenario.batch_size)
    # A weight that trains has a gradient, two moments and a temporary too.
    check_memory(4 * sum(parameter.nbytes for parameter in trained(model)), example_bytes)

    engine = ReferenceEngine([task.test for task in tasks])
    calls = OptimizerCalls()
    acceleration, quick_engine, plain_reason = _accelerate(settings, model, tasks, is_checked)
    if acceleration:
        tasks = acceleration.tasks
        calls = acceleration.optimizer_calls
    if quick_engine and settings.eval.engine == "auto":
        engine = quick_engine

    make_updater = partial(
        Updater, model, calls=calls, select=partial(network.select, model, "lr_factors")
    )
    past = settings.branch.task - 1 if settings.branch.task else len(phases)
    updater = make_updater(phases[0].update)
    parts.bind(model, tasks, phases[:past], updater)
    branch = None
    if changed := settings.branch.settings:
        with isolated(model):  # The branch is checked on the model as it will freeze it.
            seed_global_rngs(torch_seed(settings.seed, Stream.BRANCH))
            branch = make_parts(changed, parts)
            check_branch(parts, branch, phases[:past])
            network.set_training(model, frozen, True)
            network.freeze(model, changed)
            branch.bind(model, tasks, phases[past:], make_updater(phases[past].update))

    evaluated = EvaluatedWeights(model, settings.eval.average)
    bounds = (0, *(phase.stop for phase in phases))
    rules = [
        StepRule(own.eval.schedule, own.eval.every, own.scenario.ramp, own.eval.new_every)
        for own in (phase.settings for phase in phases)
    ]
    experiment = Experiment(
        settings=settings,
        device=device,
        threads=settings.threads or cores(),
        scenario_tasks=scenario_tasks,
        tasks=tasks,
        own_data=own_data,
        phases=phases,
        schedule=EvalSchedule(settings.eval, bounds, [len(task.test) for task in tasks], rules),
        model=model,
        frozen=frozen,
        parts=parts,
        branch=branch,
        updater=updater,
        evaluated=evaluated,
        evaluator=Evaluator(model, engine, evaluated.current, parts.readout),
        engine=engine,
        guard=guard_among(parts.mitigations),
        guard_engine=_guard_engine(held_out, acceleration),
        acceleration=acceleration,
        plain_reason=plain_reason,
        head_training=_head_training(settings, model, tasks),
    )
    for own in filter(None, (branch, parts)):  # The branch's is only checked by now.
        experiment.attach_guard(own)
    return experiment


def _head_training(
    settings: Settings, model: nn.Module, tasks: Sequence[Task]
) -> "HeadTraining | None":
    if not (settings.accelerate and settings.freeze):
        return None
    from stability_gap.accel.head_training import head_training

    return head_training(settings, model, [task.train for task in tasks])


def _guard_engine(held_out: list[Source], acceleration: "Acceleration | None") -> ReferenceEngine:
    if not (held_out and acceleration):
        return ReferenceEngine(held_out)
    from stability_gap.accel.engine import TunedEngine

    return TunedEngine(cast(list[Examples], held_out), acceleration.failsafe)


def _check_memory(
    settings: Settings,
    tasks: Sequence[Task],
    phases: Sequence[Phase],
    device: torch.device,
    copies: int,
    model_bytes: int,
    example_bytes: int,
) -> None:
    """Refuse a run that is too large for the free memory, before it allocates."""
    examples = max(phase.batch_size // phase.settings.accumulate for phase in phases)
    test_bytes = sum(task.test.pixels.nbytes for task in tasks if isinstance(task.test, Examples))
    steps = phases[-1].stop
    evaluations = steps // settings.eval.every * (len(phases) + 1)
    needs = {
        "the model (model.hidden, freeze, adapter)": copies * model_bytes,
        "a batch (scenario.batch_size, accumulate, stack)": copies * examples * example_bytes,
        "the tasks (scenario.angles, scenario.tasks)": 2 * test_bytes,
        "the curves (scenario.steps_per_task, eval.every)": 8 * steps + 80 * evaluations,
    }
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_memory()
    if sum(needs.values()) > free:
        largest = max(needs, key=lambda part: needs[part])
        raise InputError(
            f"This run needs about {sum(needs.values()) / 1e9:,.1f} GB of memory, but only "
            f"{free / 1e9:,.1f} GB are free. The largest part is {largest}."
        )


def _accelerate(
    settings: Settings, model: nn.Module, tasks: list[Task], is_checked: bool
) -> tuple["Acceleration | None", ReferenceEngine | None, str | None]:
    """Return the quicker parts for training, the quicker engine, and why if there is neither."""
    if not settings.accelerate:
        return None, None, "accelerate is false"
    sources = [source for task in tasks for source in (task.train, task.test)]
    if not all(type(source).fetch is Examples.fetch for source in sources):
        return None, None, "the data are not images in memory"
    from stability_gap.accel import accelerate

    answer = accelerate(settings, model, tasks, is_checked)
    if isinstance(answer, str):
        return None, None, answer
    if isinstance(answer, ReferenceEngine):
        return None, answer, None
    return answer, answer.engine, None
