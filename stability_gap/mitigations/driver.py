"""The driver, which takes an update through the stages of several mitigations.

Its callers only supply the losses: `RunMitigations` from a method's batch, and `Mitigator` from a
user's own loop.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stability_gap.data.batches import Batch
from stability_gap.errors import InputError
from stability_gap.methods.gradients import differentiate, set_gradient, trained
from stability_gap.mitigations.base import Gradients, Mitigation, MitigationContext, overrides
from stability_gap.mitigations.curriculum import AdaptiveCurriculum, Curriculum
from stability_gap.mitigations.lpr import LPR
from stability_gap.mitigations.ngm import NGM
from stability_gap.objectives.base import Inputs

STAGES = ("start_update", "batch", "loss", "combine", "transform", "end_update", "readout")
_CURRICULA = Curriculum | AdaptiveCurriculum


class Part(NamedTuple):
    """Some examples' share of the loss, and the gradient of that share as one vector."""

    share: float
    gradient: Tensor


def summed(parts: Sequence[Part]) -> Part:
    gradient = sum((part.gradient for part in parts[1:]), parts[0].gradient)
    return Part(sum(part.share for part in parts), gradient)


@dataclass
class GradientParts:
    """The parts that add up to an update's gradient.

    Attributes:
        parts: One for the whole loss, or one or more for old examples and last the new ones'.
        used: The parameters that any of the losses has used.
    """

    parts: list[Part] = field(default_factory=list)
    used: set[Tensor] = field(default_factory=set)

    def append(
        self, model: nn.Module, share: float, loss: Tensor | None, retain_graph: bool = False
    ) -> None:
        """Differentiate `loss`, which includes its `share`. None is a part without examples."""
        if loss is None:
            gradient = torch.cat([torch.zeros_like(p).flatten() for p in trained(model)])
        else:
            gradient, used = differentiate(loss, model, retain_graph)
            self.used |= used
        self.parts.append(Part(share, gradient))


class Driver:
    """Apply mitigations to a model's updates: by their `order`, and then as they are given."""

    def __init__(self, model: nn.Module, mitigations: Iterable[Mitigation]) -> None:
        self._model = model
        given = list(mitigations)
        for mitigation in given:
            if not isinstance(mitigation, Mitigation):
                raise InputError(f"{mitigation!r} is no stability_gap.mitigations.Mitigation.")
            if not overrides(mitigation, *STAGES):
                raise InputError(f"{name_of(mitigation)} overrides none of {', '.join(STAGES)}.")
        self.mitigations = sorted(given, key=lambda mitigation: mitigation.order)
        for first, second in combinations(self.mitigations, 2):
            if reason := _conflict(first, second):
                raise InputError(f"{name_of(first)} and {name_of(second)} do not stack: {reason}.")

    def acts_at(self, *stages: str) -> bool:
        return any(overrides(mitigation, *stages) for mitigation in self.mitigations)

    @property
    def needs_each_old_task(self) -> bool:
        return any(mitigation.needs_each_old_task for mitigation in self.mitigations)

    def start_update(
        self, task: int, step: int, old_inputs: Callable[[int], Inputs]
    ) -> MitigationContext:
        """Begin the update after `step` updates of `task`, and return its context."""
        context = MitigationContext(self._model, task, step, old_inputs)
        for mitigation in self.mitigations:
            mitigation.start_update(context)
        return context

    def batch(self, batch: Batch, context: MitigationContext) -> Batch:
        for mitigation in self.mitigations:
            batch = mitigation.batch(batch, context)
        return batch

    def loss(self, compute: Callable[[], Tensor], context: MitigationContext) -> Tensor:
        for mitigation in self.mitigations:
            compute = partial(mitigation.loss, compute, context)
        return compute()

    def combines(self, context: MitigationContext) -> bool:
        """Say whether this update needs the old and the new examples' gradients apart."""
        return any(mitigation.combines(context) for mitigation in self.mitigations)

    @torch.no_grad()
    def set_gradients(
        self, gradients: GradientParts, context: MitigationContext, scale: float = 1.0
    ) -> None:
        """Combine and transform the parts, and leave `scale` times the result in each `grad`."""
        *old, new = gradients.parts
        gradient = self._combine(old, new, context) if old else new.gradient
        for mitigation in self.mitigations:
            gradient = mitigation.transform(gradient, context)
        set_gradient(self._model, gradient if scale == 1 else scale * gradient, gradients.used)

    def _combine(self, old: Sequence[Part], new: Part, context: MitigationContext) -> Tensor:
        means = tuple(p.gradient / (p.share or 1) for p in old) if self.needs_each_old_task else ()
        gradients = Gradients(summed(old).gradient, new.gradient, old_tasks=means)
        for mitigation in self.mitigations:
            if mitigation.combines(context):
                gradients = mitigation.combine(gradients, context)
        return gradients.total

    @torch.no_grad()
    def end_update(self, context: MitigationContext) -> None:
        for mitigation in self.mitigations:
            mitigation.end_update(context)

    @torch.no_grad()
    def readout(self, model: nn.Module, examples: Callable[[int], Batch]) -> None:
        for mitigation in self.mitigations:
            mitigation.readout(model, examples)

    def state_dict(self) -> list[dict[str, Any]]:
        return [mitigation.state_dict() for mitigation in self.mitigations]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        for mitigation, own in zip(self.mitigations, state, strict=True):
            mitigation.load_state_dict(own)


def name_of(mitigation: Mitigation) -> str:
    return type(mitigation).__name__


def _conflict(first: Mitigation, second: Mitigation) -> str | None:
    if isinstance(first, _CURRICULA) and isinstance(second, _CURRICULA):
        return "both set the new task's weight"
    if isinstance(first, NGM) and isinstance(second, LPR):
        return "LPR would estimate the layers' inputs without the gain"
    return None
