"""Call a run's probes when they are due, and collect their readings."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from stability_gap.data.examples import Task
from stability_gap.evaluation.evaluator import Evaluator
from stability_gap.optimizers.updater import Updater
from stability_gap.probes.base import Probe, ProbeContext
from stability_gap.runs.csv_files import Readings
from stability_gap.utils.isolation import Snapshot, contents_preserved


class ProbeRunner:
    """Run probes on the model in training, which the evaluator isolates for them.

    With `only_trained`, an update's probes copy no frozen parameter. That is right unless a user's
    code may change or unfreeze one.
    """

    def __init__(
        self,
        probes: Mapping[str, Probe],
        evaluator: Evaluator[Any],
        updater: Updater,
        tasks: Sequence[Task],
        bounds: Sequence[int],
        seed: int,
        only_trained: bool = False,
    ) -> None:
        self._probes = probes
        self._evaluator = evaluator
        self._model = evaluator.model
        self._updater = updater
        self._tasks = tasks
        self._bounds = bounds
        self._seed = seed
        self._only_trained = only_trained
        self._before: Snapshot | None = None  # The model before the update, if a probe needs it.
        self.readings: Readings = {name: {} for name in probes}
        if probes:
            updater.watch_gradient = True

    def prepare(self, step: int) -> None:
        """Keep the model from before the update that leads to `step`, if a probe needs it."""
        is_needed = any(probe.of_update for probe in self._due(step).values())
        self._before = Snapshot(self._model, self._only_trained) if is_needed else None

    def measure(self, step: int) -> None:
        """Take the readings that are due at this step."""
        due = self._due(step)
        if not due:
            return
        context = ProbeContext(step, self._seed, self._bounds, self._tasks, self._model)
        if of_weights := {name: probe for name, probe in due.items() if not probe.of_update}:
            self._read(of_weights, context, at=None)
        if self._before:
            of_update = {name: probe for name, probe in due.items() if probe.of_update}
            update = self._update_since(self._before)
            context = replace(context, update=update, gradient_norm=self._updater.gradient_norm)
            self._read(of_update, context, at=self._before)

    def state_dict(self) -> dict[str, Any]:
        attributes = {name: vars(probe) for name, probe in self._probes.items()}
        return {"readings": self.readings, "probes": attributes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.readings = state["readings"]
        for name, probe in self._probes.items():
            vars(probe).update(state["probes"][name])

    def _due(self, step: int) -> dict[str, Probe]:
        return {name: p for name, p in self._probes.items() if p.due(step, self._bounds)}

    @torch.no_grad()
    def _update_since(self, before: Snapshot) -> dict[str, Tensor]:
        after = [parameter.detach() for parameter in self._model.parameters()]
        with before.restored():
            pairs = zip(self._model.named_parameters(), after, strict=True)
            return {name: new - old for (name, old), new in pairs if old.requires_grad}

    def _read(self, probes: dict[str, Probe], context: ProbeContext, at: Snapshot | None) -> None:
        with _gradients_set_aside(self._model), self._evaluator.measuring(at), torch.enable_grad():
            for name, probe in probes.items():
                for series, place, value in probe.measure(context):
                    self._keep(name, str(series), place, float(value))

    def _keep(self, probe: str, series: str, place: float, value: float) -> None:
        if math.isfinite(value):
            number = place if type(place) is int else float(place)
            self.readings[probe].setdefault(series, {})[number] = value


@contextmanager
def _gradients_set_aside(model: nn.Module) -> Iterator[None]:
    """Keep a probe's backward passes from the training's gradients, and from the hooks on them."""
    with ExitStack() as stack:
        for parameter in model.parameters():
            stack.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
            for hooks in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks):
                if hooks:
                    stack.enter_context(contents_preserved([hooks]))
                    hooks.clear()
        yield
