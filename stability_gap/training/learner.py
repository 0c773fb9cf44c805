"""One run's updates: the method's batches and gradients, the optimizer's steps, and the hooks."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from torch import Tensor

from stability_gap.methods.base import Batch, Method
from stability_gap.models.copying import deep_copy
from stability_gap.models.inspection import plain_attributes
from stability_gap.optimizers.factory import OptimizerCalls, make_optimizer
from stability_gap.training.build import Experiment
from stability_gap.training.checkpoints import CannotResume
from stability_gap.training.hooks import HookContext
from stability_gap.training.parts import make_method
from stability_gap.training.phases import Phase
from stability_gap.training.user_state import (
    are_equal,
    batch_digest,
    describe_structure,
    relink,
    restore_attributes,
)
from stability_gap.utils.isolation import get_rng_state, set_rng_state, tensors
from stability_gap.utils.streams import Stream, generator


class Learner:
    """Make the updates of one run. `step` is the number that have been made before a call."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._settings = experiment, experiment.settings
        self._model, self._updater = experiment.model, experiment.updater
        self._train_sets = [task.train for task in experiment.tasks]
        self._batches: Iterator[Batch] = iter(())
        self._last_batch: Batch | None = None
        self._task_start: dict[str, Any] | None = None  # What a user's batches were drawn from.

    def start_task(self, phase: Phase) -> None:
        method, settings = self._experiment.method, self._settings
        if phase.task:
            rng = generator(settings.seed, Stream.METHOD, phase.task)
            with self._updater.evaluation_point():
                model = self._experiment.training_model()
                method.end_task(model, self._train_sets[: phase.task], rng)
            self._updater.switch(phase.update)
        if self._experiment.mitigations:
            self._experiment.mitigations.enter_task(phase.task + 1, method)
        for hook in self._experiment.hooks.values():
            hook.on_task_start(self._context(phase, phase.start))
        if settings.checkpoint_every and not settings.method.is_builtin:
            state = self._copy_method_state(method.state_dict())
            self._task_start = {"method": state, "rng": get_rng_state()}
        self._batches = self._open_batches(method, phase)

    def update(self, phase: Phase, step: int) -> Tensor:
        """Make one update, and return its loss."""
        experiment = self._experiment
        batch = next(self._batches, None)
        if batch is None:
            raise RuntimeError("the method's batches ran out; they must go on without end")
        self._last_batch = batch
        done = step - phase.start
        loss = self._updater.update(self._backward(batch, done), done, phase.length)
        for hook in experiment.hooks.values():
            hook.on_update(self._context(phase, step + 1, batch, loss))
        experiment.evaluated.follow(self._updater, step + 1, batch.inputs)
        return loss

    def end_task(self, phase: Phase) -> None:
        if self._experiment.mitigations:
            self._experiment.mitigations.end_task()
        if self._experiment.hooks and phase is self._experiment.phases[-1]:
            self._experiment.evaluated.keep()  # No evaluation will see what the hooks change now.
        for hook in self._experiment.hooks.values():
            hook.on_task_end(self._context(phase, phase.stop))

    def _backward(self, batch: Batch, done: int) -> Callable[[], Tensor]:
        experiment = self._experiment
        if experiment.mitigations:
            return experiment.mitigations.backward(experiment.training_model, batch, done)
        return partial(experiment.method.backward, experiment.training_model(), batch)

    def _context(self, phase: Phase, step: int, *update: Any) -> HookContext:
        return HookContext(step, phase.task + 1, self._model, self._updater.optimizer, *update)

    def _open_batches(self, method: Method, phase: Phase) -> Iterator[Batch]:
        rng = generator(self._settings.seed, Stream.DATA_ORDER, phase.task + 1)
        return iter(method.batches(self._train_sets[: phase.task + 1], phase.batch_size, rng))

    def state_dict(self) -> dict[str, Any]:
        experiment, optimizer = self._experiment, self._updater.optimizer
        state: dict[str, Any] = {
            "model": self._model.state_dict(),
            "method": experiment.method.state_dict(),
            "updater": self._updater.state_dict(),
            "hooks": {name: hook.state_dict() for name, hook in experiment.hooks.items()},
            "structure": describe_structure(self._model, optimizer),
            "model_attributes": [plain_attributes(module) for module in self._model.modules()],
            "optimizer_attributes": plain_attributes(optimizer),
            "task_start": self._task_start,
            "last_batch": batch_digest(self._last_batch),
        }
        if self._settings.runs_user_code:  # Ours reads no gradient of an earlier update.
            state["gradients"] = [parameter.grad for parameter in self._model.parameters()]
        if self._settings.eval.average:
            state["average"] = experiment.evaluated.model.state_dict()
        if experiment.mitigations:
            state["mitigations"] = experiment.mitigations.chain.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any], phase: Phase, step: int) -> None:
        """Go on after `step`, an update of `phase`. `CannotResume` leaves all as it was.

        A checkpoint of release 0.2.0 has only the model, the method, the updater and the average.
        """
        experiment, model = self._experiment, self._model
        optimizer = make_optimizer(phase.update.optimizer, model, OptimizerCalls())
        structure = describe_structure(model, optimizer)
        if state.get("structure", structure) != structure:
            raise CannotResume("the run's own code had changed the model or the optimizer")
        acts_at_switch = experiment.hooks or not self._settings.method.is_builtin
        if acts_at_switch and step == phase.stop and "gradients" not in state:
            raise CannotResume("it lacks the gradients, which your code may read at the switch")
        linked: tuple[str, ...] = ("method", "hooks", "mitigations", "task_start")
        linked += ("model_attributes", "optimizer_attributes")
        state = state | {k: relink(state[k], state["model"], model) for k in linked if k in state}
        if step < phase.stop:
            experiment.method, self._batches = self._replay_batches(state, phase, step)
        else:
            experiment.method.load_state_dict(state["method"])
        self._task_start = state.get("task_start")
        if experiment.mitigations:
            experiment.mitigations.enter_task(phase.task + 1, experiment.method)
            experiment.mitigations.chain.load_state_dict(state["mitigations"])
        model.load_state_dict(state["model"])
        gradients = state.get("gradients", ())
        for parameter, gradient in zip(model.parameters(), gradients, strict=False):
            parameter.grad = gradient
        for module, attributes in zip(
            model.modules(), state.get("model_attributes", ()), strict=False
        ):
            restore_attributes(module, attributes)
        self._updater.load_state_dict(state["updater"], phase.update)
        restore_attributes(self._updater.optimizer, state.get("optimizer_attributes", {}))
        for name, hook in experiment.hooks.items():
            hook.load_state_dict(state["hooks"][name])
        if self._settings.eval.average:
            experiment.evaluated.model.load_state_dict(state["average"])
        experiment.evaluated.resume(self._updater)

    def _copy_method_state(self, state: dict[str, Any]) -> dict[str, Any]:
        """Copy a method's state, but not the model's own tensors that it may hold."""
        return deep_copy(state, {id(tensor): tensor for tensor in tensors(self._model)})

    def _replay_batches(
        self, state: dict[str, Any], phase: Phase, step: int
    ) -> tuple[Method, Iterator[Batch]]:
        """Return the method as it was, and its batches from there on.

        A generator cannot be stored, so it runs again from the start of the task. It may fill
        attributes of the method as it goes, and hold on to them.
        """
        method = make_method(self._settings, self._experiment.tasks, self._experiment.phases)
        start = state.get("task_start") or {"method": state["method"], "rng": get_rng_state()}
        method.load_state_dict(self._copy_method_state(start["method"]))
        set_rng_state(start["rng"])
        batches = self._open_batches(method, phase)
        last = deque(islice(batches, step - phase.start), maxlen=1)
        digest = batch_digest(last.pop() if last else None)
        if state.get("last_batch", digest) != digest:
            raise CannotResume("the method's batches depend on more than its own `rng`")
        replayed = method.state_dict()
        kept = {k: v for k, v in replayed.items() if are_equal(v, state["method"].get(k))}
        method.load_state_dict(state["method"] | kept)
        return method, batches
