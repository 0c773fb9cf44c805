"""A run under way: its loop, its update, and the state that a fork or a checkpoint goes on from.

An update takes its batch and its gradient from the method (methods/base.py), and its step from the
updater (optimizers/updater.py).
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stability_gap.config.fields import Identity, declared
from stability_gap.config.schema import Settings
from stability_gap.config.targets import instantiate
from stability_gap.data.batches import Batch, BatchStream
from stability_gap.errors import InputError
from stability_gap.guard.keeper import History
from stability_gap.methods.gradients import accumulating
from stability_gap.probes.base import Probe
from stability_gap.probes.runner import ProbeRunner
from stability_gap.training import contract, network
from stability_gap.training.build import Experiment, build
from stability_gap.training.contract import CannotResume
from stability_gap.training.hooks import HookContext
from stability_gap.training.phases import Phase
from stability_gap.training.result import TrainingResult, collect_result
from stability_gap.training.tasks import open_batches
from stability_gap.utils import hardware
from stability_gap.utils.isolation import (
    are_equal,
    deep_copy,
    get_rng_state,
    preserve_rng_state,
    seed_global_rngs,
    set_rng_state,
    tensors,
)
from stability_gap.utils.streams import Stream, generator, torch_seed

OnStep = Callable[[int], None]


def do_nothing(step: int) -> None:
    pass


class TrainState:
    """An experiment after some updates, with all that has been measured so far.

    Args:
        experiment: The run's parts, as they were built.
        resumable: Whether to copy the state of a user's method at the start of each task. Going
            on from within the task may need that copy.

    Attributes:
        experiment: The run's parts. Training changes them in place.
        step: The number of updates so far. Step k is the model after k updates.
        losses: The loss of update k is at k - 1.
        scores: [evaluated steps, tasks], with NaN where there is none yet.
        probes: Takes the probes' readings, and keeps them.

    Example:
        trunk = TrainState(build(settings))
        trunk.train(until=500)
        branch = trunk.fork(settings_with_a_branch)
        branch.train()
    """

    def __init__(self, experiment: Experiment, resumable: bool = True) -> None:
        self.experiment = experiment
        self._resumable = resumable
        self.step = 0
        self.losses = torch.zeros(experiment.bounds[-1], device=experiment.device)
        self.scores = np.full((len(experiment.schedule.steps), len(experiment.tasks)), np.nan)
        self.probes = self._make_runner(experiment.probes)
        self._batches = self._open_batches(experiment.phases[0])
        self._task_start: dict[str, Any] | None = None  # What a user's batches are drawn from.
        with preserve_rng_state([experiment.device]):
            seed_global_rngs(torch_seed(experiment.settings.seed, Stream.TRAINING))
            self._rng = get_rng_state([experiment.device])  # The global generators, between calls.

    def train(self, until: int | None = None, progress: OnStep = do_nothing) -> None:
        """Train and measure up to the step `until`, or to the end of the run."""
        experiment = self.experiment
        until = experiment.bounds[-1] if until is None else until
        torch_settings = hardware.torch_settings(experiment.training_threads, experiment.device)
        with torch_settings, experiment.make_evaluator() as evaluator:

            def measure(step: int) -> None:
                evaluator.evaluate(step)
                self.probes.measure(step)

            evaluator.load_state_dict({"scores": self.scores})
            set_rng_state(self._rng)
            while self.step < until:
                if self.step == 0:
                    measure(0)
                self.update(measure)
                progress(self.step)
            self.scores = evaluator.scores()
            self._rng = get_rng_state([experiment.device])

    def update(self, measure: OnStep = do_nothing) -> None:
        """Make one update. `measure` gets the new step before the hooks of a task's end."""
        experiment = self.experiment
        phase = self._phase_of_update(self.step + 1)
        step_in_task = self.step - phase.start
        if step_in_task == 0:
            self._start_task(phase)
        else:
            self.probes.prepare(self.step + 1)

        batch = self._batches.draw()
        backward: Callable[[], Tensor]
        if experiment.mitigations:
            backward = experiment.mitigations.backward(
                experiment.training_model, batch, step_in_task
            )
        else:
            backward = partial(experiment.method.backward, experiment.training_model(), batch)
        if phase.settings.precision == "bf16":
            backward = network.in_bfloat16(experiment.model, experiment.device)(backward)
        with accumulating(phase.settings.accumulate):
            done = self.step - phase.schedule.start
            loss = experiment.updater.update(backward, done, len(phase.schedule))
            if experiment.mitigations:
                experiment.mitigations.end_update()
        self.losses[self.step] = loss
        self.step += 1

        for hook in experiment.hooks.values():
            hook.on_update(self._hook_context(phase, batch, loss))
        experiment.evaluated.follow(experiment.updater, self.step, batch.inputs)
        measure(self.step)
        if self.step == phase.stop:
            self._end_task(phase)

    def result(self) -> TrainingResult:
        """Sum up a run that has ended."""
        result = collect_result(self.experiment, self.losses, self.scores)
        result.readings.update(self.probes.readings)
        return result

    def _start_task(self, phase: Phase) -> None:
        experiment = self.experiment
        before = experiment.method
        if phase.settings is not experiment.parts.settings:
            self._start_branch(phase)
        self.probes.prepare(self.step + 1)
        method = experiment.method
        if phase.task:
            # A method that has trained none of the past tasks is told of each of them now.
            is_new = self.step == 0 or type(method) is not type(before)
            with experiment.updater.evaluation_point():
                for ended in range(1 if is_new else phase.task, phase.task + 1):
                    rng = generator(experiment.settings.seed, Stream.METHOD, ended)
                    seen = experiment.training_sources(ended)
                    method.end_task(experiment.training_model(), seen, rng)
            experiment.updater.switch(phase.update)
        if experiment.mitigations:
            experiment.mitigations.enter_task(phase.task + 1, phase.start)
        for hook in experiment.hooks.values():
            hook.on_task_start(self._hook_context(phase))
        self._task_start = None
        if self._resumable and not phase.settings.method.is_builtin:
            self._task_start = {
                "method": self._copy_method_state(method.state_dict()),
                "rng": get_rng_state(),
            }
        self._batches = self._open_batches(phase)

    def _start_branch(self, phase: Phase) -> None:
        """Hand the run over to the branch's parts."""
        experiment = self.experiment
        trunk = experiment.parts
        assert experiment.branch
        probes = experiment.branch.probes
        self._add_readings(
            {name: p for name, p in probes.items() if p is not trunk.probes.get(name)}
        )
        self._enter_branch()
        if (changed := experiment.parts.changed_keys) is not None:
            learnt = {k: v for k, v in trunk.method.state_dict().items() if k not in changed}
            experiment.method.load_state_dict(experiment.method.state_dict() | learnt)
        if phase.seed != experiment.settings.seed:
            seed_global_rngs(torch_seed(phase.seed, Stream.TRAINING))

    def _enter_branch(self) -> None:
        self.experiment.enter_branch()
        readings = self.probes.readings
        self.probes = self._make_runner(self.experiment.probes)
        self.probes.readings.update(readings)

    def _make_runner(self, probes: Mapping[str, Probe]) -> ProbeRunner:
        run = self.experiment
        given = run.evaluator, run.updater, run.tasks, run.bounds, run.settings.seed
        return ProbeRunner(probes, *given, only_trained=not run.settings.runs_user_code)

    def _add_readings(self, probes: Mapping[str, Probe]) -> None:
        """Add the readings that `probes` take of the present weights."""
        runner = self._make_runner(probes)
        self.probes.readings = runner.readings = runner.readings | self.probes.readings
        runner.measure(self.step)

    def _end_task(self, phase: Phase) -> None:
        experiment = self.experiment
        if experiment.mitigations:
            experiment.mitigations.end_task()
        if experiment.hooks and phase is experiment.phases[-1]:
            # No evaluation will see what the hooks change now.
            experiment.final = experiment.evaluator.snapshot()
        for hook in experiment.hooks.values():
            hook.on_task_end(self._hook_context(phase))

    def _phase_of_update(self, update: int) -> Phase:
        """Return the phase of the update that leads to the step `update`."""
        phases = self.experiment.phases
        return next((phase for phase in phases if update <= phase.stop), phases[-1])

    def _hook_context(
        self, phase: Phase, batch: Batch | None = None, loss: Tensor | None = None
    ) -> HookContext:
        model = self.experiment.model
        optimizer = self.experiment.updater.optimizer
        return HookContext(self.step, phase.task + 1, model, optimizer, batch, loss)

    def _open_batches(self, phase: Phase) -> BatchStream:
        method = self.experiment.method
        tasks = self.experiment.training_sources(phase.task + 1)
        return open_batches(
            phase.settings, method, tasks, phase.batch_size, phase.seed, phase.start
        )

    def fork(self, settings: Settings | None = None) -> "TrainState":
        """Return an independent state that goes on as this one would, or as another branch.

        The fork shares the data, and copies the model unless users' code has had a hand in it.

        Args:
            settings: This run's settings with another `branch`, whose switch has not been passed.

        Raises:
            InputError: The run has ended, or `settings` would not have led to this state.
            CannotResume: The user's code keeps state where contract.py does not allow it.
        """
        parent = self.experiment
        if self.step == parent.bounds[-1]:
            raise InputError("A run that has ended cannot be forked.")
        model = None
        if not parent.settings.runs_user_code:  # A user's model may hold closures.
            model = deep_copy(parent.model, {})
            network.set_training(model, parent.frozen, True)
        changed = replace(settings or parent.settings, threads=parent.threads)
        with preserve_rng_state([parent.device]):
            is_checked = parent.acceleration is not None
            experiment = build(
                changed, tasks=parent.scenario_tasks, model=model, is_checked=is_checked
            )
            experiment.own_data = parent.own_data
            if settings:
                _check_same_trunk(parent, experiment, self.step)
            fork = TrainState(experiment)
            state = self.state_dict(with_gradients=changed.runs_user_code)
            pairs = zip(tensors(parent.model), tensors(experiment.model), strict=False)
            fork.load_state_dict(deep_copy(state, {id(old): new for old, new in pairs}))
        return fork

    def state_dict(self, with_gradients: bool = False) -> dict[str, Any]:
        """Return the whole state. Its keys are part of the checkpoints' format."""
        experiment = self.experiment
        model = experiment.model
        keeper = experiment.guard_keeper
        runs_user_code = experiment.settings.runs_user_code
        state: dict[str, Any] = {
            "step": self.step,
            "losses": self.losses[: self.step].clone(),
            "scores": self.scores.tolist(),
            "next_task": _task_settings(self._phase_of_update(self.step + 1).settings),
            "probes": self.probes.state_dict(),
            "rng": self._rng,
            "model": model.state_dict(),
            "method": experiment.method.state_dict(),
            "updater": experiment.updater.state_dict(),
            "hooks": {name: hook.state_dict() for name, hook in experiment.hooks.items()},
            "average": None,
            "gradients": [],
            "task_start": self._task_start,
            "rows": self._batches.rows_digest,
            "last_batch": None,
            "guard_history": asdict(keeper.history) if keeper else None,  # A branch may end it.
            **contract.describe(model, experiment.updater.optimizer, runs_user_code),
        }
        if not experiment.parts.settings.method.is_builtin:
            state["last_batch"] = self._batches.last_digest()
        if with_gradients or runs_user_code:  # Our own parts read no gradient of a past update.
            state["gradients"] = [parameter.grad for parameter in model.parameters()]
        if experiment.parts.settings.eval.average:
            state["average"] = experiment.evaluated.state_dict()
        if experiment.mitigations:
            state["mitigations"] = experiment.mitigations.driver.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over `state` and its tensors. After `CannotResume`, the experiment is unusable."""
        experiment = self.experiment
        model = experiment.model
        updater = experiment.updater
        phase = self._phase_of_update(state["step"])
        if phase.settings is not experiment.parts.settings:
            self._enter_branch()
        contract.check_structure(state, model, phase.update.optimizer)
        state = contract.with_model_tensors(state, model)

        self.step = state["step"]
        self.losses[: self.step] = state["losses"][: self.step]
        # Another branch of the same trunk may have other tasks and evaluations from here on.
        rows = np.searchsorted(experiment.schedule.steps, self.step, "right")
        tasks = experiment.schedule.started_at(self.step)
        self.scores[:rows, :tasks] = np.array(state["scores"], np.float64)[:rows, :tasks]
        self.probes.load_state_dict(state["probes"])
        self._rng = state["rng"]
        self._task_start = state["task_start"]
        if self.step < phase.stop:
            self._resume_batches(state, phase)
        else:
            experiment.method.load_state_dict(state["method"])
        if experiment.mitigations:
            experiment.mitigations.enter_task(phase.task + 1, phase.start)
            experiment.mitigations.driver.load_state_dict(state["mitigations"])
        if experiment.guard_keeper and state["guard_history"]:
            experiment.guard_keeper.history = History(**state["guard_history"])
        model.load_state_dict(state["model"])
        for parameter, gradient in zip(model.parameters(), state["gradients"], strict=False):
            parameter.grad = gradient
        updater.load_state_dict(state["updater"], phase.update)
        contract.load_attributes(state, model, updater.optimizer)
        for name, hook in experiment.hooks.items():
            hook.load_state_dict(state["hooks"][name])
        experiment.evaluated.load_state_dict(state["average"], updater)
        measured_under = state["next_task"] or _task_settings(experiment.settings)
        is_other_task = measured_under != _task_settings(
            self._phase_of_update(self.step + 1).settings
        )
        if is_other_task and self.step:
            self._measure_next_task()

    def _measure_next_task(self) -> None:
        """Measure this switch again, since the state was made for another next task."""
        experiment = self.experiment
        with hardware.torch_settings(experiment.training_threads, experiment.device):
            picks = experiment.schedule.picks(experiment.settings.seed, self.step)
            *_, new = experiment.evaluator.evaluate(picks)
            self.scores[experiment.schedule.rows[self.step], len(picks) - 1] = new.value
            configs = experiment.parts.settings.probe  # Fresh probes, as some have a state.
            probes = {name: instantiate(config) for name, config in configs.items()}
            for name in (name for name, probe in probes.items() if not probe.of_update):
                # A series that begins here is of the other task, such as one of its classes.
                readings = self.probes.readings[name].items()
                self.probes.readings[name] = {k: v for k, v in readings if list(v) != [self.step]}
            self._add_readings(probes)

    def _resume_batches(self, state: dict[str, Any], phase: Phase) -> None:
        """Bring the method and its batches to `self.step`.

        A generator cannot be stored, so the method chooses the task's rows again from the start.
        """
        method = self.experiment.method
        start = state["task_start"] or {"method": state["method"], "rng": state["rng"]}
        method.load_state_dict(self._copy_method_state(start["method"]))
        set_rng_state(start["rng"])
        self._batches = self._open_batches(phase)
        self._batches.skip(self.step - phase.start)
        if not self._batches.matches(state["rows"], state["last_batch"]):
            raise CannotResume("the method's batches depend on more than its own `rng`")
        # The generator may hold on to attributes that it has filled again, so those objects stay.
        refilled = {
            name: value
            for name, value in method.state_dict().items()
            if are_equal(value, state["method"].get(name))
        }
        method.load_state_dict(state["method"] | refilled)

    def _copy_method_state(self, method_state: dict[str, Any]) -> dict[str, Any]:
        """Copy a method's state, but not the model's own tensors that it may hold."""
        shared = {id(tensor): tensor for tensor in tensors(self.experiment.model)}
        return deep_copy(method_state, shared)


def _task_settings(settings: Settings) -> str:
    """Describe the settings that decide what a task's test data are."""
    return repr((settings.scenario.tasks, settings.scenario.control))


def _check_same_trunk(parent: Experiment, fork: Experiment, step: int) -> None:
    for name, key in declared(Settings).items():
        is_free = name == "branch" or key.identity is Identity.NEVER
        if not is_free and getattr(parent.settings, name) != getattr(fork.settings, name):
            raise InputError(f"A fork can change {name} only from a switch on, as branch.{name}.")
    for experiment in (parent, fork):
        task = experiment.settings.branch.task
        if task and step > experiment.bounds[task - 1]:
            raise InputError(f"At step {step}, it is too late to fork for a branch at task {task}.")
    trained = [phase.task for phase in parent.phases if phase.start < step]
    if any(len(parent.tasks[task].train) != len(fork.tasks[task].train) for task in trained):
        raise InputError("The fork holds other examples out of the training than this state has.")
