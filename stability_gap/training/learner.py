"""One run's updates: the method's batches and gradients, the optimizer's steps, and the hooks."""

import copy
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from stability_gap.methods.base import Batch, Method
from stability_gap.models.inspection import structure
from stability_gap.training.build import Experiment
from stability_gap.training.checkpoints import CannotResume
from stability_gap.training.hooks import HookContext
from stability_gap.training.parts import make_method
from stability_gap.training.phases import Phase
from stability_gap.utils.streams import Stream, generator


class Learner:
    """`step` is always the number of updates that have been made before the call."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._settings = experiment, experiment.settings
        self._model, self._updater = experiment.model, experiment.updater
        self._train_sets = [task.train for task in experiment.tasks]
        self._batches: Iterator[Batch] = iter(())
        self._last_labels: Tensor | None = None
        self._method_at_task_start: dict[str, Any] | None = None

    def start_task(self, phase: Phase) -> None:
        method, settings = self._experiment.method, self._settings
        if phase.task:
            rng = generator(settings.seed, Stream.METHOD, phase.task)
            with self._updater.evaluation_point():
                model = self._experiment.training_model()
                method.end_task(model, self._train_sets[: phase.task], rng)
            self._updater.switch(phase.update)
        for hook in self._experiment.hooks.values():
            hook.on_task_start(self._context(phase, phase.start))
        if settings.checkpoint_every and not settings.method.is_builtin:
            self._method_at_task_start = copy.deepcopy(method.state_dict())
        self._batches = self._open_batches(method, phase)

    def update(self, phase: Phase, step: int) -> Tensor:
        """Make one update, and return its loss."""
        experiment = self._experiment
        batch = next(self._batches, None)
        if batch is None:
            raise RuntimeError("the method's batches ran out; they must go on without end")
        self._last_labels = batch.labels
        backward = partial(experiment.method.backward, experiment.training_model(), batch)
        loss = self._updater.update(backward, step - phase.start, phase.length)
        for hook in experiment.hooks.values():
            hook.on_update(self._context(phase, step + 1, batch, loss))
        experiment.evaluated.follow(self._updater, step + 1, batch.inputs)
        return loss

    def end_task(self, phase: Phase) -> None:
        for hook in self._experiment.hooks.values():
            hook.on_task_end(self._context(phase, phase.stop))

    def _context(self, phase: Phase, step: int, *update: Any) -> HookContext:
        return HookContext(step, phase.task + 1, self._model, self._updater.optimizer, *update)

    def _open_batches(self, method: Method, phase: Phase) -> Iterator[Batch]:
        rng = generator(self._settings.seed, Stream.DATA_ORDER, phase.task + 1)
        return iter(method.batches(self._train_sets[: phase.task + 1], phase.batch_size, rng))

    def state_dict(self) -> dict[str, Any]:
        experiment = self._experiment
        state = {
            "model": self._model.state_dict(),
            "structure": self._structure(),
            "method": experiment.method.state_dict(),
            "method_at_task_start": self._method_at_task_start,
            "last_labels": self._last_labels,
            "updater": self._updater.state_dict(),
            "hooks": {name: hook.state_dict() for name, hook in experiment.hooks.items()},
        }
        if experiment.evaluated.model is not self._model:
            state["average"] = experiment.evaluated.model.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any], phase: Phase, step: int) -> None:
        """Go on after `step`, an update of `phase`. `CannotResume` leaves all as it was."""
        experiment = self._experiment
        if state.get("structure", self._structure()) != self._structure():
            raise CannotResume("the run's own code had changed the model or hooked the optimizer")
        if step < phase.stop:
            experiment.method, self._batches = self._replay_batches(state, phase, step)
        else:
            experiment.method.load_state_dict(state["method"])
        self._method_at_task_start = state.get("method_at_task_start")
        self._model.load_state_dict(state["model"])
        self._updater.load_state_dict(state["updater"], phase.update)
        for name, hook in experiment.hooks.items():
            hook.load_state_dict(state["hooks"][name])
        experiment.evaluated.resume(self._updater)
        if "average" in state and experiment.evaluated.model is not self._model:
            experiment.evaluated.model.load_state_dict(state["average"])

    def _structure(self) -> list[str]:
        """Describe what a user's code may have changed, and a state dict cannot bring back."""
        optimizer = vars(self._updater.optimizer)
        hooks = [len(optimizer.get(f"_optimizer_step_{w}_hooks", ())) for w in ("pre", "post")]
        return [*structure(self._model), f"optimizer: {hooks}"]

    def _replay_batches(
        self, state: dict[str, Any], phase: Phase, step: int
    ) -> tuple[Method, Iterator[Batch]]:
        """Return the method as it was, and its batches from there on.

        A generator cannot be stored, so it runs again from the start of the task. It may fill
        attributes of the method as it goes, and hold on to them.
        """
        method = make_method(self._settings, self._experiment.tasks, self._experiment.phases)
        at_start = state.get("method_at_task_start")
        method.load_state_dict(copy.deepcopy(state["method"] if at_start is None else at_start))
        batches, labels = self._open_batches(method, phase), None
        for batch in islice(batches, step - phase.start):
            labels = batch.labels
        if "last_labels" in state and not _equal(labels, state["last_labels"]):
            raise CannotResume("the method's batches depend on more than its own `rng`")
        replayed = method.state_dict()
        kept = {k: v for k, v in replayed.items() if _equal(v, state["method"].get(k))}
        method.load_state_dict(state["method"] | kept)
        return method, batches


def _equal(first: Any, second: Any) -> bool:
    try:
        torch.testing.assert_close(first, second, rtol=0, atol=0)
    except (AssertionError, TypeError):
        return False
    return True
