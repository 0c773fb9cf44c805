"""Mitigations of the gradient in a user's own training loop."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stability_gap.errors import InputError
from stability_gap.methods.gradients import flat_gradient, set_gradient
from stability_gap.mitigations.base import Mitigation, MitigationContext, overrides
from stability_gap.mitigations.chain import Chain, Part, name_of
from stability_gap.mitigations.projection import Projection
from stability_gap.utils.streams import Stream, generator


class Mitigator:
    """Take the place of `loss.backward()`.

    Args:
        model: The model in training.
        mitigations: Any that act on gradients.

    Example:
        mitigator = Mitigator(model, [Curriculum(steps=100), LPR()])
        mitigator.switch(old_inputs)  # Before each task but the first.
        mitigator.backward([old_loss, new_loss])
        optimizer.step()
    """

    def __init__(self, model: nn.Module, mitigations: Iterable[Mitigation]) -> None:
        self._model, self._chain = model, Chain(mitigations)
        for mitigation in self._chain.mitigations:
            changes_batch = overrides(mitigation, "batch") and type(mitigation) is not Projection
            if changes_batch or overrides(mitigation, "loss", "readout"):
                raise InputError(f"{name_of(mitigation)} does not act on gradients alone.")
            if isinstance(mitigation, Projection) and mitigation.reweight:
                raise InputError(
                    "In your own loop, the shares of the losses are yours. Pass "
                    "Projection(reweight=False), and in task t, weights=[1 - 1 / t, 1 / t]."
                )
        if isinstance(model, nn.parallel.DistributedDataParallel):
            raise InputError("A Mitigator's gradients would not be averaged over the processes.")
        self._task, self._step = 1, 0
        self._old: Tensor | None = None

    def switch(self, old_inputs: Tensor | None = None) -> None:
        """Begin the next task.

        Args:
            old_inputs: Inputs of the old tasks, as the model takes them. LPR draws from them.
        """
        self._task, self._step, self._old = self._task + 1, 0, old_inputs

    def backward(self, losses: Sequence[Tensor], weights: Sequence[float] | None = None) -> None:
        """Replace each parameter's `grad` by the mitigated gradient of Σ weight · loss.

        Each call counts as one update.

        Args:
            losses: Mean losses: of the old examples, in one or per task, and last of the new ones.
                The first task has only that last one.
            weights: A factor per loss. By default each is 1.
        """
        if isinstance(losses, Tensor) or not losses:
            raise InputError("losses must be a list, such as [old_loss, new_loss].")
        weights = [1.0] * len(losses) if weights is None else weights
        if len(weights) != len(losses):
            raise InputError(f"There are {len(weights)} weights for {len(losses)} losses.")
        if self._task == 1 and len(losses) > 1:
            raise InputError("There are old losses, but switch() has not been called.")
        if self._task > 1 and len(losses) == 1:
            raise InputError("After switch(), pass the old and the new loss apart: [old, new].")
        chain, model = self._chain, self._model
        context = MitigationContext(model, self._task, self._step, self._old_inputs)
        chain.start_update(context)
        shares = [weight * loss for weight, loss in zip(weights, losses, strict=True)]
        if len(losses) > 1 and chain.combines(context):
            # The losses may come from one forward pass.
            found = (flat_gradient(share, model, retain_graph=True) for share in shares)
            *old, new = map(Part, weights, found)
            gradient = chain.combine(old, new, context)
        else:
            gradient = flat_gradient(torch.stack(shares).sum(), model)
        set_gradient(model, chain.transform(gradient, context))
        self._step += 1

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"task": self._task, "step": self._step, "old_inputs": self._old}
        state["names"] = self._names()
        return {"format_version": 1, **state, "mitigations": self._chain.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("format_version") != 1:
            raise InputError("This is no state of a Mitigator, or one of a later release.")
        if state["names"] != self._names():
            raise InputError(f"This is the state of {state['names']}, not of {self._names()}.")
        self._chain.load_state_dict(state["mitigations"])
        self._task, self._step, self._old = state["task"], state["step"], state["old_inputs"]

    def _names(self) -> list[str]:
        return list(map(name_of, self._chain.mitigations))

    def _old_inputs(self, count: int) -> Tensor:
        if self._old is None or not len(self._old):
            raise InputError("A mitigation needs old examples. Pass them: switch(old_inputs).")
        rng = generator(0, Stream.MITIGATION, self._task, self._step)
        rows = rng.choice(len(self._old), min(count, len(self._old)), replace=False)
        return self._old[torch.from_numpy(rows)].to(next(self._model.parameters()).device)
