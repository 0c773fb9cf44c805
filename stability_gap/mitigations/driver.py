"""The driver, which takes an update through the stages of several mitigations.

Its callers only supply the losses: `RunMitigations` from a method's batch, `Mitigator` from a
user's own loop, and `add_remedies` from a trainer.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stability_gap.data.batches import Batch, Source
from stability_gap.errors import InputError
from stability_gap.methods.gradients import differentiate, set_gradient, trained
from stability_gap.mitigations.base import Gradients, Mitigation, MitigationContext, overrides
from stability_gap.mitigations.curriculum import AdaptiveCurriculum, Curriculum
from stability_gap.mitigations.lpr import LPR
from stability_gap.mitigations.ngm import NGM
from stability_gap.mitigations.projection import Projection
from stability_gap.models.inspection import watch_for_head
from stability_gap.objectives.base import Inputs

STAGES = (
    *("start_update", "batch", "loss", "combine", "transform"),
    *("edit_gradients", "end_update", "readout"),
)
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
        self, model: nn.Module, share: float, losses: Iterable[Tensor], retain_graph: bool = False
    ) -> Tensor:
        """Add the part whose loss is the sum of `losses`, and return that sum.

        The losses include their `share`. Each is differentiated before the next one is taken. A
        part without examples has none, and a gradient of 0.
        """
        parameters = trained(model)
        total = parameters[0].new_zeros(())
        gradient = None
        for loss in losses:
            own, used = differentiate(loss, model, retain_graph)
            gradient = own if gradient is None else gradient + own
            total = total + loss.detach()
            self.used |= used
        if gradient is None:
            gradient = torch.cat(
                [parameter.new_zeros(parameter.numel()) for parameter in parameters]
            )
        self.parts.append(Part(share, gradient))
        return total


class Driver:
    """Apply mitigations to a model's updates: by their `order`, and then as they are given."""

    def __init__(self, model: nn.Module, mitigations: Iterable[Mitigation]) -> None:
        self._model = model
        self._stop_watching: Callable[[], object] = lambda: None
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

    def require_gradients_only(self) -> None:
        """Refuse the mitigations that need our own trainer's batches, losses or evaluation."""
        for mitigation in self.mitigations:
            changes_batch = overrides(mitigation, "batch") and type(mitigation) is not Projection
            if changes_batch or overrides(mitigation, "loss", "readout"):
                raise InputError(f"{name_of(mitigation)} does not act on gradients alone.")
            if isinstance(mitigation, Projection) and mitigation.reweight:
                raise InputError(
                    "In your own loop, the shares of the losses are yours. Pass "
                    "Projection(reweight=False), and in task t, weights=[1 - 1 / t, 1 / t]."
                )

    def find_head_before_first_update(self) -> None:
        """Watch a user's loop for the layer that gives the outputs, if a mitigation may need it."""
        if self.acts_at("edit_gradients"):
            self._stop_watching = weakref.finalize(self, watch_for_head(self._model).remove)

    def start_update(
        self,
        task: int,
        step: int,
        old_inputs: Callable[[int], Inputs],
        tasks: Sequence[Source] = (),
        task_start: int = 0,
    ) -> MitigationContext:
        """Begin the update after `step` updates of `task`, and return its context."""
        self._stop_watching()
        context = MitigationContext(
            self._model, task, step, old_inputs, tasks=tasks, task_start=task_start
        )
        for mitigation in self.mitigations:
            mitigation.start_update(context)
        return context

    def batch(self, batch: Batch, context: MitigationContext) -> Batch:
        for mitigation in self.mitigations:
            batch = mitigation.batch(batch, context)
        return batch

    def loss(
        self, compute: Callable[[], Tensor], context: MitigationContext, share: float = 1.0
    ) -> Tensor:
        """Return the mitigated loss. `compute` gives a part of the batch's, times its `share`."""
        for mitigation in self.mitigations:
            compute = partial(_loss_of_part, mitigation, compute, context, share)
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
        gradients = Gradients(summed(old).gradient, new.gradient)
        if self.needs_each_old_task:
            means = tuple(part.gradient / (part.share or 1) for part in old)
            gradients = replace(gradients, old_tasks=means)
        for mitigation in self.mitigations:
            if mitigation.combines(context):
                gradients = mitigation.combine(gradients, context)
        return gradients.total

    @torch.no_grad()
    def edit_gradients(self, context: MitigationContext) -> None:
        for mitigation in self.mitigations:
            mitigation.edit_gradients(context)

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


def _loss_of_part(
    mitigation: Mitigation, compute: Callable[[], Tensor], context: MitigationContext, share: float
) -> Tensor:
    """Apply a mitigation to a loss that is `share` of the whole, so that the parts add up."""
    if mitigation.loss_is_per_example or share == 1:
        return mitigation.loss(compute, context)
    return share * mitigation.loss(lambda: compute() / share, context)


def _conflict(first: Mitigation, second: Mitigation) -> str | None:
    if isinstance(first, _CURRICULA) and isinstance(second, _CURRICULA):
        return "both set the new task's weight"
    if isinstance(first, NGM) and isinstance(second, LPR):
        return "LPR would estimate the layers' inputs without the gain"
    return None
