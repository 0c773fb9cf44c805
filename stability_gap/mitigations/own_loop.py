"""Mitigations of the gradient in a user's own training loop."""

import copy
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stability_gap.errors import InputError, RunWarning
from stability_gap.methods.gradients import set_gradient
from stability_gap.mitigations.base import Mitigation, MitigationContext
from stability_gap.mitigations.driver import Driver, GradientParts, Part, name_of, summed
from stability_gap.mitigations.layers import select, tensors_of
from stability_gap.mitigations.watching import LossScale, ModelWatch, constants_of
from stability_gap.objectives.base import Inputs
from stability_gap.utils.streams import Stream, generator


@dataclass
class _Update:
    """One update, as far as its micro-batches have come.

    Attributes:
        context: What the mitigations are given.
        state: The mitigations' state at its start. Each micro-batch applies them anew from there.
        scale: The gradient scaler's factor, or 1.
        combines: Whether the old and the new gradient are kept apart.
        gradients: The sums over the micro-batches, without the scale.
        is_finite: Whether all those sums are.
    """

    context: MitigationContext
    state: list[dict[str, Any]]
    scale: float
    combines: bool
    gradients: GradientParts = field(default_factory=GradientParts)
    is_finite: bool = True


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
        self._model = model
        self._driver = Driver(model, mitigations)
        self._driver.require_gradients_only()
        if isinstance(model, nn.parallel.DistributedDataParallel):
            raise InputError("A Mitigator's gradients would not be averaged over the processes.")
        self._driver.find_head_before_first_update()
        self._task = 1
        self._step = 0
        self._old: Inputs | None = None
        self._update: _Update | None = None
        self._watch = ModelWatch(model, self._end_update)
        self._loss_scale = LossScale()

    def switch(self, old_inputs: Inputs | None = None) -> None:
        """Begin the next task.

        Args:
            old_inputs: Inputs of the old tasks, which LPR draws from: a tensor, or a dict of them
                such as a tokenizer gives. Each has a row per example.
        """
        self._old = None if old_inputs is None else _checked_inputs(old_inputs)
        self._task += 1
        self._step = 0

    def backward(self, losses: Sequence[Tensor], weights: Sequence[float] | None = None) -> None:
        """Leave the mitigated gradient of Σ weight · loss in each parameter's `grad`.

        Calls accumulate until the weights are updated or the gradients are cleared, and the
        mitigations act on the sum. The first call of an update replaces the gradients.

        Args:
            losses: Mean losses: of the old examples, in one or per task, and last of the new ones.
                The first task has only that last one. A `GradScaler` may have scaled each.
            weights: A factor per loss. By default each is 1.
        """
        weights = self._checked_weights(losses, weights)
        scale = self._loss_scale.read(losses)
        if update := self._unfinished_update(scale):
            self._check_micro_batch(update, losses)
            self._driver.load_state_dict(self._copied(update.state))
        else:
            self._update = None  # Frees its gradients.
            update = self._start_update(scale)
        self._accumulate(update, losses, weights)
        self._set_gradients(update)
        self._driver.edit_gradients(update.context)
        self._watch.mark()
        self._update = update
        # A scaler skips an update that has overflowed.
        self._step = update.context.step + int(update.is_finite)

    def _end_update(self) -> None:
        if self._update:
            self._driver.end_update(self._update.context)

    def _checked_weights(
        self, losses: Sequence[Tensor], weights: Sequence[float] | None
    ) -> Sequence[float]:
        if isinstance(losses, Tensor) or not losses:
            raise InputError("losses must be a list, such as [old_loss, new_loss].")
        weights = [1.0] * len(losses) if weights is None else weights
        if len(weights) != len(losses):
            raise InputError(f"There are {len(weights)} weights for {len(losses)} losses.")
        if self._task == 1 and len(losses) > 1:
            raise InputError("There are old losses, but switch() has not been called.")
        if self._task > 1 and len(losses) == 1:
            raise InputError("After switch(), pass the old and the new loss apart: [old, new].")
        return weights

    def _unfinished_update(self, scale: float) -> _Update | None:
        """Return the update that this call adds to, or None if it begins the next."""
        update = self._update
        watch = self._watch
        if update is None or scale != update.scale or watch.is_updated():
            return None
        has_same_gradients = watch.has_same_gradients()
        if not has_same_gradients and watch.has_no_gradients():
            return None
        if not update.is_finite and scale == 1:  # The loop has skipped it.
            message = "The Mitigator dropped a gradient that was not finite."
            warnings.warn(message, RunWarning, stacklevel=3)
            return None
        if not has_same_gradients:
            raise InputError(
                "The gradients or the trained parameters have changed between two calls of one "
                "update. Pass every loss to the Mitigator, and clip after its last call."
            )
        return update

    def _check_micro_batch(self, update: _Update, losses: Sequence[Tensor]) -> None:
        if update.context.task != self._task:
            raise InputError(
                "The last task has left gradients that no update has used. "
                "Call optimizer.step() or optimizer.zero_grad() before switch()."
            )
        if not (update.combines and self._driver.needs_each_old_task):
            return
        constants = (constant for loss in losses for constant in constants_of(loss))
        is_divided = any(constant is not self._loss_scale.tensor for constant in constants)
        if is_divided or len(losses) != len(update.gradients.parts):
            raise InputError(
                "A mitigation needs each old task's mean loss in every micro-batch. Pass those "
                "without a factor, and divide the weights by the number of micro-batches."
            )

    def _start_update(self, scale: float) -> _Update:
        old_inputs = partial(_draw, self._model, self._old, self._task, self._step)
        context = self._driver.start_update(self._task, self._step, old_inputs)
        combines = self._task > 1 and self._driver.combines(context)
        return _Update(context, self._copied(self._driver.state_dict()), scale, combines)

    def _accumulate(
        self, update: _Update, losses: Sequence[Tensor], weights: Sequence[float]
    ) -> None:
        terms = [weight * loss for weight, loss in zip(weights, losses, strict=True)]
        if not update.combines:
            terms = [torch.stack(terms).sum()]
            weights = [sum(weights)]
        gradients = GradientParts(used=update.gradients.used)
        for weight, term in zip(weights, terms, strict=True):
            # The losses may come from one forward pass.
            gradients.append(self._model, weight, [term], retain_graph=update.combines)
        parts = [Part(share, gradient / update.scale) for share, gradient in gradients.parts]
        if update.combines and not self._driver.needs_each_old_task:
            parts = [summed(parts[:-1]), parts[-1]]
        if update.gradients.parts:
            parts = [summed(pair) for pair in zip(update.gradients.parts, parts, strict=True)]
        update.gradients = GradientParts(parts, gradients.used)
        update.is_finite = all(part.gradient.isfinite().all() for part in parts)

    def _set_gradients(self, update: _Update) -> None:
        sums = update.gradients
        if not update.is_finite:  # It must reach the scaler, and no mitigation's state.
            set_gradient(self._model, update.scale * summed(sums.parts).gradient, sums.used)
            return
        # A mitigation may work in place, and the next micro-batch needs the sums.
        copies = [Part(share, gradient.clone()) for share, gradient in sums.parts]
        self._driver.set_gradients(GradientParts(copies, sums.used), update.context, update.scale)

    def _copied(self, state: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Copy the mitigations' state, but no part of the model that it holds."""
        own = [*self._model.modules(), *self._model.parameters()]
        return copy.deepcopy(state, {id(part): part for part in own})

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": 1,
            "task": self._task,
            "step": self._step,
            "old_inputs": self._old,
            "names": self._names(),
            "mitigations": self._driver.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("format_version") != 1:
            raise InputError("This is no state of a Mitigator, or one of a later release.")
        if state["names"] != self._names():
            raise InputError(f"This is the state of {state['names']}, not of {self._names()}.")
        self._driver.load_state_dict(state["mitigations"])
        self._task = state["task"]
        self._step = state["step"]
        self._old = state["old_inputs"]
        self._update = None

    def _names(self) -> list[str]:
        return list(map(name_of, self._driver.mitigations))


def _checked_inputs(inputs: Inputs) -> Inputs:
    lengths = {len(t) if isinstance(t, Tensor) and t.ndim else None for t in tensors_of(inputs)}
    if len(lengths) != 1 or None in lengths:
        raise InputError("old_inputs must be a tensor or a dict of them, with a row per example.")
    return dict(inputs) if isinstance(inputs, Mapping) else inputs


def _draw(model: nn.Module, inputs: Inputs | None, task: int, step: int, count: int) -> Inputs:
    size = 0 if inputs is None else len(tensors_of(inputs)[0])
    if inputs is None or not size:
        raise InputError("A mitigation needs old examples. Pass them: switch(old_inputs).")
    rng = generator(0, Stream.MITIGATION, task, step)
    rows = rng.choice(size, min(count, size), replace=False)
    return select(inputs, torch.from_numpy(rows), next(model.parameters()).device)
