"""Several mitigations as one: their order, which go together, and the gradient that they leave."""

from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stability_gap.errors import InputError
from stability_gap.mitigations.base import Gradients, Mitigation, MitigationContext, overrides
from stability_gap.mitigations.curriculum import AdaptiveCurriculum, Curriculum
from stability_gap.mitigations.lpr import LPR
from stability_gap.mitigations.ngm import NGM

STAGES = ("start_update", "batch", "loss", "combine", "transform", "readout")
_CURRICULA = Curriculum | AdaptiveCurriculum


class Part(NamedTuple):
    """Some examples' share of the loss, and the gradient of that share as one vector."""

    share: float
    gradient: Tensor


def summed(parts: Sequence[Part]) -> Part:
    gradient = sum((part.gradient for part in parts[1:]), parts[0].gradient)
    return Part(sum(part.share for part in parts), gradient)


class Chain:
    """Apply mitigations by their `order`, and those of one order as they are given."""

    def __init__(self, mitigations: Iterable[Mitigation]) -> None:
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

    def start_update(self, context: MitigationContext) -> None:
        for mitigation in self.mitigations:
            mitigation.start_update(context)

    def combines(self, context: MitigationContext) -> bool:
        return any(mitigation.combines(context) for mitigation in self.mitigations)

    @torch.no_grad()
    def combine(self, old: Sequence[Part], new: Part, context: MitigationContext) -> Tensor:
        """Return the whole gradient, from the parts of one or more old tasks and the new one's."""
        means = tuple(p.gradient / (p.share or 1) for p in old) if self.needs_each_old_task else ()
        gradients = Gradients(summed(old).gradient, new.gradient, old_tasks=means)
        for mitigation in self.mitigations:
            if mitigation.combines(context):
                gradients = mitigation.combine(gradients, context)
        return gradients.total

    @torch.no_grad()
    def transform(self, gradient: Tensor, context: MitigationContext) -> Tensor:
        for mitigation in self.mitigations:
            gradient = mitigation.transform(gradient, context)
        return gradient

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
