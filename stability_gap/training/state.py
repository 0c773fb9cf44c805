"""A run under way: its loop, its update, and the state that a fork or a checkpoint goes on from.

An update takes its batch and its gradient from the method (methods/base.py), and its step from the
updater (optimizers/updater.py).
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stability_gap.data.batches import Batch, BatchStream
from stability_gap.probes.runner import ProbeRunner
from stability_gap.training import checkpoints, contract
from stability_gap.training.build import Experiment, build
from stability_gap.training.checkpoints import CannotResume
from stability_gap.training.hooks import HookContext
from stability_gap.training.tasks import Phase
from stability_gap.utils import hardware
from stability_gap.utils.isolation import (
    deep_copy,
    get_rng_state,
    preserve_rng_state,
    seed_global_rngs,
    set_rng_state,
    tensors,
)
from stability_gap.utils.streams import Stream, generator, torch_seed

OnStep = Callable[[int], None]


def _do_nothing(step: int) -> None:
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
        branch = trunk.fork()
        branch.train()
    """

    def __init__(self, experiment: Experiment, resumable: bool = True) -> None:
        self.experiment = experiment
        self._resumable = resumable
        self.step = 0
        self.losses = torch.zeros(experiment.bounds[-1], device=experiment.device)
        self.scores = np.full((len(experiment.schedule.steps), len(experiment.tasks)), np.nan)
        self.probes = ProbeRunner(
            experiment.probes,
            experiment.evaluator,
            experiment.updater,
            experiment.tasks,
            experiment.bounds,
            experiment.settings.seed,
        )
        self._train_sets = [task.train for task in experiment.tasks]
        self._batches = self._open_batches(experiment.phases[0])
        self._task_start: dict[str, Any] | None = None  # What a user's batches are drawn from.
        with preserve_rng_state([experiment.device]):
            seed_global_rngs(torch_seed(experiment.settings.seed, Stream.TRAINING))
            self._rng = get_rng_state([experiment.device])  # The global generators, between calls.

    def train(self, until: int | None = None, progress: OnStep = _do_nothing) -> None:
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
                self.probes.prepare(self.step + 1)
                self.update(measure)
                progress(self.step)
            self.scores = evaluator.scores()
            self._rng = get_rng_state([experiment.device])

    def update(self, measure: OnStep = _do_nothing) -> None:
        """Make one update. `measure` gets the new step before the hooks of a task's end."""
        experiment = self.experiment
        phase = self._phase_of(self.step + 1)
        step_in_task = self.step - phase.start
        if step_in_task == 0:
            self._start_task(phase)

        batch = self._batches.draw()
        backward: Callable[[], Tensor]
        if experiment.mitigations:
            backward = experiment.mitigations.backward(
                experiment.training_model, batch, step_in_task
            )
        else:
            backward = partial(experiment.method.backward, experiment.training_model(), batch)
        loss = experiment.updater.update(backward, step_in_task, phase.length)
        self.losses[self.step] = loss
        self.step += 1

        for hook in experiment.hooks.values():
            hook.on_update(self._hook_context(phase, batch, loss))
        experiment.evaluated.follow(experiment.updater, self.step, batch.inputs)
        measure(self.step)
        if self.step == phase.stop:
            self._end_task(phase)

    def _start_task(self, phase: Phase) -> None:
        experiment = self.experiment
        method = experiment.method
        if phase.task:
            rng = generator(experiment.settings.seed, Stream.METHOD, phase.task)
            with experiment.updater.evaluation_point():
                method.end_task(experiment.training_model(), self._train_sets[: phase.task], rng)
            experiment.updater.switch(phase.update)
        if experiment.mitigations:
            experiment.mitigations.enter_task(phase.task + 1)
        for hook in experiment.hooks.values():
            hook.on_task_start(self._hook_context(phase))
        if self._resumable and not experiment.settings.method.is_builtin:
            self._task_start = {"method": self._copy(method.state_dict()), "rng": get_rng_state()}
        self._batches = self._open_batches(phase)

    def _end_task(self, phase: Phase) -> None:
        experiment = self.experiment
        if experiment.mitigations:
            experiment.mitigations.end_task()
        if experiment.hooks and phase is experiment.phases[-1]:
            # No evaluation will see what the hooks change now.
            experiment.final = experiment.evaluator.snapshot()
        for hook in experiment.hooks.values():
            hook.on_task_end(self._hook_context(phase))

    def _phase_of(self, update: int) -> Phase:
        """Return the phase of the update that leads to the step `update`."""
        return next(phase for phase in self.experiment.phases if update <= phase.stop)

    def _hook_context(
        self, phase: Phase, batch: Batch | None = None, loss: Tensor | None = None
    ) -> HookContext:
        model = self.experiment.model
        optimizer = self.experiment.updater.optimizer
        return HookContext(self.step, phase.task + 1, model, optimizer, batch, loss)

    def _open_batches(self, phase: Phase) -> BatchStream:
        seed = self.experiment.settings.seed
        rng = generator(seed, Stream.DATA_ORDER, phase.task + 1)
        tasks = self._train_sets[: phase.task + 1]
        batches = partial(self.experiment.method.batches, tasks, phase.batch_size, rng)
        return BatchStream(batches, seed, phase.start)

    def fork(self) -> "TrainState":
        """Return an independent state that goes on exactly as this one would.

        Raises:
            CannotResume: The user's code keeps state where contract.py does not allow it.
            ValueError: The run has ended.
        """
        if self.step == self.experiment.bounds[-1]:
            raise ValueError("A run that has ended cannot be forked.")
        with preserve_rng_state([self.experiment.device]):
            fork = TrainState(build(self.experiment.settings))
            fork.load_state_dict(checkpoints.copy_state(self.state_dict()))
        return fork

    def state_dict(self) -> dict[str, Any]:
        """Return the whole state. Its keys are part of the checkpoints' format."""
        experiment = self.experiment
        model = experiment.model
        state: dict[str, Any] = {
            "step": self.step,
            "losses": self.losses,
            "scores": self.scores.tolist(),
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
            **contract.describe(model, experiment.updater.optimizer),
        }
        if not experiment.settings.method.is_builtin:
            state["last_batch"] = self._batches.last_digest()
        if experiment.settings.runs_user_code:  # Ours reads no gradient of an earlier update.
            state["gradients"] = [parameter.grad for parameter in model.parameters()]
        if experiment.settings.eval.average:
            state["average"] = experiment.evaluated.state_dict()
        if experiment.mitigations:
            state["mitigations"] = experiment.mitigations.driver.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over `state` and its tensors. After `CannotResume`, the experiment is unusable."""
        experiment = self.experiment
        model = experiment.model
        updater = experiment.updater
        phase = self._phase_of(state["step"])
        contract.check_structure(state, model, phase.update.optimizer)
        state = contract.with_model_tensors(state, model)

        self.step = state["step"]
        self.losses.copy_(state["losses"])
        self.scores = np.array(state["scores"], np.float64)
        self.probes.load_state_dict(state["probes"])
        self._rng = state["rng"]
        self._task_start = state["task_start"]
        if self.step < phase.stop:
            self._resume_batches(state, phase)
        else:
            experiment.method.load_state_dict(state["method"])
        if experiment.mitigations:
            experiment.mitigations.enter_task(phase.task + 1)
            experiment.mitigations.driver.load_state_dict(state["mitigations"])
        model.load_state_dict(state["model"])
        for parameter, gradient in zip(model.parameters(), state["gradients"], strict=False):
            parameter.grad = gradient
        updater.load_state_dict(state["updater"], phase.update)
        contract.load_attributes(state, model, updater.optimizer)
        for name, hook in experiment.hooks.items():
            hook.load_state_dict(state["hooks"][name])
        experiment.evaluated.load_state_dict(state["average"], updater)

    def _resume_batches(self, state: dict[str, Any], phase: Phase) -> None:
        """Bring the method and its batches to `self.step`.

        A generator cannot be stored, so the method chooses the task's rows again from the start.
        """
        method = self.experiment.method
        start = state["task_start"] or {"method": state["method"], "rng": state["rng"]}
        method.load_state_dict(self._copy(start["method"]))
        set_rng_state(start["rng"])
        self._batches = self._open_batches(phase)
        self._batches.skip(self.step - phase.start)
        if not self._batches.matches(state["rows"], state["last_batch"]):
            raise CannotResume("the method's batches depend on more than its own `rng`")
        # The generator may hold on to attributes that it has filled again, so those objects stay.
        refilled = {
            name: value
            for name, value in method.state_dict().items()
            if _are_equal(value, state["method"].get(name))
        }
        method.load_state_dict(state["method"] | refilled)

    def _copy(self, method_state: dict[str, Any]) -> dict[str, Any]:
        """Copy a method's state, but not the model's own tensors that it may hold."""
        shared = {id(tensor): tensor for tensor in tensors(self.experiment.model)}
        return deep_copy(method_state, shared)


def _are_equal(first: Any, second: Any) -> bool:
    """Compare tensors, numbers and containers of them. Anything else counts as different."""
    try:
        torch.testing.assert_close(first, second, rtol=0, atol=0)
    except (AssertionError, TypeError):
        return False
    return True
