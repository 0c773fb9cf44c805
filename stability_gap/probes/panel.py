"""Call a run's probes when they are due, and collect their readings."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from stability_gap.data.examples import Task
from stability_gap.evaluation.weights import copy_state
from stability_gap.probes.base import Probe, ProbeContext
from stability_gap.runs.readings import Readings
from stability_gap.utils.isolation import preserve_rng_state


class ProbeRunner:
    def __init__(
        self,
        probes: Mapping[str, Probe],
        trained: nn.Module,
        evaluated: nn.Module,
        tasks: Sequence[Task],
        bounds: Sequence[int],
        seed: int,
    ) -> None:
        self._probes, self._trained, self._evaluated = probes, trained, evaluated
        self._run = (seed, bounds, tasks)
        self._copies = [copy.deepcopy(trained).eval() for _ in range(3 if probes else 0)]
        self.readings: Readings = {name: {} for name in probes}

    def _due(self, step: int) -> dict[str, Probe]:
        return {name: p for name, p in self._probes.items() if p.due(step, self._run[1])}

    def observe(self, step: int, gradient_norm: Tensor | None) -> None:
        if due := self._due(step):
            evaluated, before, after = self._copies
            copy_state(self._evaluated, evaluated)
            copy_state(self._trained, after)
            context = ProbeContext(step, *self._run, evaluated, before, after, gradient_norm)
            with preserve_rng_state([context.tasks[0].test.labels.device]):
                for name, probe in due.items():
                    for series, place, value in probe.measure(context):
                        if math.isfinite(value):
                            self.readings[name].setdefault(series, {})[place] = value
        self.expect(step + 1)

    def expect(self, step: int) -> None:
        """Keep the weights from before the update that leads to `step`, if a probe needs them."""
        if any(probe.of_update for probe in self._due(step).values()):
            copy_state(self._trained, self._copies[1])

    def state_dict(self) -> dict[str, Any]:
        return {"readings": self.readings, "probes": {n: vars(p) for n, p in self._probes.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.readings = state["readings"]
        for name, probe in self._probes.items():
            vars(probe).update(state["probes"][name])
