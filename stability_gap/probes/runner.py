"""Call a run's probes when they are due, and collect their readings."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from stability_gap.data.examples import Task
from stability_gap.evaluation.weights import EvaluatedWeights
from stability_gap.models.copying import eval_copy
from stability_gap.optimizers.updater import Updater
from stability_gap.probes.base import Probe, ProbeContext
from stability_gap.runs.readings import Readings
from stability_gap.utils.isolation import preserve_rng_state


class ProbeRunner:
    def __init__(
        self,
        probes: Mapping[str, Probe],
        weights: EvaluatedWeights,
        updater: Updater,
        tasks: Sequence[Task],
        bounds: Sequence[int],
        seed: int,
    ) -> None:
        self._probes, self._weights, self._updater = probes, weights, updater
        self._tasks, self._bounds, self._seed = tasks, bounds, seed
        self._copies: dict[str, nn.Module] = {}
        self.readings: Readings = {name: {} for name in probes}
        if probes:
            updater.watch_gradient = True
            self._copy("before", weights.trained)

    def measure(self, step: int) -> None:
        """Take the readings that are due at this step."""
        if due := self._due(step):
            context = ProbeContext(
                step,
                self._seed,
                self._bounds,
                self._tasks,
                evaluated=self._copy_evaluated(),
                before=self._copies["before"],
                after=self._copy("after", self._weights.trained),
                gradient_norm=self._updater.gradient_norm,
            )
            with preserve_rng_state([self._tasks[0].test.labels.device]):
                for name, probe in due.items():
                    for series, place, value in probe.measure(context):
                        self._keep(name, str(series), place, float(value))

    def prepare(self, step: int) -> None:
        """Keep the weights from before the update that leads to `step`, if a probe needs them."""
        if any(probe.of_update for probe in self._due(step).values()):
            self._copy("before", self._weights.trained)

    def _due(self, step: int) -> dict[str, Probe]:
        return {name: p for name, p in self._probes.items() if p.due(step, self._bounds)}

    def _copy(self, role: str, model: nn.Module) -> nn.Module:
        self._copies[role] = eval_copy(model, self._spare(role))
        return self._copies[role]

    def _copy_evaluated(self) -> nn.Module:
        self._copies["evaluated"] = self._weights.copy(self._spare("evaluated"))
        return self._copies["evaluated"]

    def _spare(self, role: str) -> nn.Module | None:
        return self._copies.get(role) if self._weights.is_static() else None

    def _keep(self, probe: str, series: str, place: float, value: float) -> None:
        if math.isfinite(value):
            number = place if type(place) is int else float(place)
            self.readings[probe].setdefault(series, {})[number] = value

    def state_dict(self) -> dict[str, Any]:
        return {"readings": self.readings, "probes": {n: vars(p) for n, p in self._probes.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.readings = state["readings"]
        for name, probe in self._probes.items():
            vars(probe).update(state["probes"][name])
