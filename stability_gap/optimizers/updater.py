"""One update from a gradient: clipping, the schedule, the optimizer, and its fate at a switch."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from stability_gap.config.schema import Training
from stability_gap.config.targets import build_optimizer
from stability_gap.errors import InputError
from stability_gap.optimizers import moments
from stability_gap.optimizers.closures import step_with_closure, takes_closure
from stability_gap.optimizers.composites import leaves
from stability_gap.optimizers.moments import FIRST, SECOND


def rate(training: Training, done: int, length: int) -> float:
    """The share of the learning rate for a task's next update, after `done` of its `length`."""
    if done < training.warmup:
        return (done + 1) / training.warmup
    progress = (done - training.warmup) / (length - training.warmup)
    shares = {"none": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return shares[training.decay]


class Updater:
    """With `watch_gradient` set, `gradient_norm` is that of the last update, before clipping."""

    def __init__(self, model: nn.Module, training: Training) -> None:
        self._model, self._parameters = model, list(model.parameters())
        self.watch_gradient = False
        self.gradient_norm: Tensor | None = None
        self._begin(training)
        self._check()

    def _begin(self, training: Training) -> None:
        self.training = training
        self.optimizer = build_optimizer(training.optimizer, self._model)
        self._needs_closure = takes_closure(self.optimizer)
        # Schedule-free optimizers take gradients at one point, and are evaluated at another.
        self.is_schedule_free = all(hasattr(self.optimizer, mode) for mode in ("train", "eval"))
        self._updates, self._ages = 0, {FIRST: 0, SECOND: 0}
        self._initial = [dict(group) for group in self._groups()]
        if self.is_schedule_free:
            self.optimizer.train()

    def _check(self) -> None:
        training, name = self.training, self.training.optimizer.target.rpartition(".")[2]
        if training.switch in self._ages and not moments.can_reset(self.optimizer, training.switch):
            moment = training.switch.removeprefix("reset_")
            raise InputError(
                f"switch={training.switch} does not apply to {name} with these settings: it has "
                f"no {moment} moment that can be reset alone. Use switch=reset or switch=keep."
            )
        if self.is_schedule_free and training.decay != "none":
            raise InputError(f"{name} averages its weights in place of a schedule.decay.")
        scheduled = training.warmup or training.decay != "none"
        if scheduled and any(group.get("lr") is None for group in self._groups()):
            raise InputError(f"{name} has no learning rate for a schedule to change.")
        if training.clip and isinstance(self.optimizer, torch.optim.LBFGS):
            raise InputError("LBFGS estimates curvature from true gradients, so clip cannot apply.")

    def _groups(self) -> list[dict[str, Any]]:
        return [group for leaf in leaves(self.optimizer) for group in leaf.param_groups]

    def update(self, backward: Callable[[], Tensor], done: int, length: int) -> Tensor:
        """`backward` fills the gradients and returns the loss, which this returns too."""
        self.gradient_norm = None
        self._updates += 1
        self._ages = {moment: age + 1 for moment, age in self._ages.items()}
        with self._adjusted(rate(self.training, done, length)):
            if self._needs_closure:
                return step_with_closure(
                    self.optimizer, self._model, lambda: self._gradient(backward)
                )
            loss = self._gradient(backward)
            self.optimizer.step()
        return loss.detach()

    def _gradient(self, backward: Callable[[], Tensor]) -> Tensor:
        for parameter in self._parameters:
            parameter.grad = None
        loss = backward()
        if self.watch_gradient and self.gradient_norm is None:
            gradients = [p.grad for p in self._parameters if p.grad is not None]
            self.gradient_norm = nn.utils.get_total_norm(gradients)
        if self.training.clip:
            nn.utils.clip_grad_norm_(self._parameters, self.training.clip)
        if self._ages[SECOND] == 1 < self._ages[FIRST]:
            moments.floor_second(self.optimizer, self._ages[FIRST])
        return loss

    @contextmanager
    def _adjusted(self, share: float) -> Iterator[None]:
        """The groups' settings change for one update only, so no rounding builds up."""
        corrected, before = min(self._ages.values()) < self._updates, []
        for leaf in leaves(self.optimizer) if corrected or share != 1 else ():
            for group in leaf.param_groups:
                changes = {"lr": group["lr"]}
                if corrected:
                    changes |= moments.corrections(leaf, group, self._ages, self._updates)
                before.append((group, {key: group[key] for key in changes}))
                group.update(changes, lr=changes["lr"] * share)
        yield
        for group, settings in before:
            group.update(settings)

    def switch(self, training: Training) -> None:
        """Begin a task, under the same settings or those of a branch."""
        same = training.optimizer.target == self.training.optimizer.target
        if training.switch == "reset" or not same:
            if self.is_schedule_free:
                self.optimizer.eval()  # What was learnt is the average.
            self._begin(training)
            return
        if training.optimizer.arguments != self.training.optimizer.arguments:
            self._inherit(training)
        self.training = training
        if training.switch != "keep":
            moments.reset(self.optimizer, training.switch)
            self._ages[training.switch] = 0

    def _inherit(self, training: Training) -> None:
        """Keep the state and what the groups count, but take the settings that have changed."""
        new = Updater(self._model, training)
        with self.evaluation_point(restore=False):  # The other point may depend on the settings.
            for group, old, wanted in zip(self._groups(), self._initial, new._initial, strict=True):
                changed = (k for k in wanted if k != "params" and wanted[k] != old.get(k))
                group.update({key: wanted[key] for key in changed})
        for leaf, fresh in zip(leaves(self.optimizer), leaves(new.optimizer), strict=True):
            leaf.defaults = fresh.defaults
            moments.complete(leaf)
        self._initial = new._initial

    @contextmanager
    def evaluation_point(self, restore: bool = True) -> Iterator[None]:
        """Hold the weights that the optimizer means to be used, and then put back every bit."""
        if not self.is_schedule_free:
            yield
            return
        kept = [parameter.detach().clone() for parameter in self._parameters]
        self.optimizer.eval()
        yield
        self.optimizer.train()
        with torch.no_grad():
            for parameter, values in zip(self._parameters, kept, strict=True) if restore else ():
                parameter.copy_(values)

    def state_dict(self) -> dict[str, Any]:
        counts = {"updates": self._updates, "ages": self._ages}
        return {"optimizer": self.optimizer.state_dict(), **counts}

    def load_state_dict(self, state: dict[str, Any], training: Training) -> None:
        self._begin(training)
        self.optimizer.load_state_dict(state["optimizer"])
        self._updates, self._ages = state["updates"], state["ages"]
