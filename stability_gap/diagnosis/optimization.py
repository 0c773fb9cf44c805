"""Train with a user's own model, optimizer and scheduler for a while, and then undo it all.

They train in place, on copies of their values. A deep copy would lose an optimizer's hooks, and
leave a model's closures pointing at the original.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from stability_gap.diagnosis.arms import Arm
from stability_gap.errors import InputError
from stability_gap.metrics.curves import Values
from stability_gap.optimizers.closures import step_with_closure, takes_closure
from stability_gap.utils.checks import check_float
from stability_gap.utils.isolation import (
    Weights,
    contents_preserved,
    isolated,
    swapped,
    with_copies,
)

LOOK_AHEAD = 5000  # Steps of a scheduler.


class Optimization:
    """A user's model, optimizer and scheduler, and the steps that an arm takes with them.

    Attributes:
        is_fresh: Whether the optimizer would have a state if it had trained, and has none.
        rates_before: Each group's rate before the switch.
        rates: [steps, groups]: the rates after it, as far as the scheduler goes.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        scheduler: Any,
        lr_before: float | None,
        clip: float | None,
    ) -> None:
        self.model = model
        self.optimizer = _without_wrapper(optimizer, "optimizer")
        self.scheduler = _without_wrapper(scheduler, "scheduler")
        self._clip = None if clip is None else check_float("clip", clip, 0)
        self._check()
        groups = self.optimizer.param_groups
        self._trained = {w for group in groups for w in group["params"] if w.requires_grad}
        is_stateless = isinstance(self.optimizer, SGD) and not any(g["momentum"] for g in groups)
        self.is_fresh = not is_stateless and not any(self.optimizer.state.values())
        self._is_schedule_free = hasattr(self.optimizer, "eval")
        self._takes_closure = takes_closure(self.optimizer)
        self.rates = self._look_ahead()
        self.rates_before = self.rates[0] * (not self.is_fresh)
        if lr_before is not None:  # The groups keep their proportions.
            peaks = self.rates.max(axis=0)
            self.rates_before = check_float("lr_before", lr_before, 0) * peaks / peaks.max()

    def _check(self) -> None:
        groups = getattr(self.optimizer, "param_groups", None)
        if not groups or any(group.get("lr") is None for group in groups):
            raise InputError("The optimizer must be one of PyTorch's kind, with a learning rate.")
        trained = {weight for group in groups for weight in group["params"]}
        if not trained <= set(self.model.parameters()):
            raise InputError("The optimizer trains parameters that are not the model's.")
        if self.scheduler is None:
            return
        needs_a_metric = isinstance(self.scheduler, ReduceLROnPlateau)
        if needs_a_metric or not isinstance(self.scheduler, LRScheduler):
            raise InputError("The scheduler must be one of torch's that steps after each update.")
        if _without_wrapper(self.scheduler.optimizer, "optimizer") is not self.optimizer:
            raise InputError("The scheduler belongs to another optimizer.")

    def _look_ahead(self) -> Values:
        rates = []
        # torch warns of a scheduler that steps alone, and OneCycleLR raises an error at its end.
        with self.borrowed(), warnings.catch_warnings(action="ignore"), suppress(ValueError):
            for _ in range(LOOK_AHEAD if self.scheduler else 1):
                rates.append([float(group["lr"]) for group in self.optimizer.param_groups])
                if self.scheduler:
                    self.scheduler.step()
        if not np.any(rates):
            raise InputError("The learning rate is 0, so nothing would be trained.")
        return np.array(rates)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Let the block train the model, and then undo all that it did."""
        weights = list(self.model.parameters())
        with ExitStack() as stack:
            stack.enter_context(isolated(self.model, with_copies(self._trained)))
            for weight in weights:
                weight.requires_grad_(weight in self._trained)
                stack.callback(setattr, weight, "grad", weight.grad)
                weight.grad = None
            containers, tensors = _state_of([self.optimizer, self.scheduler])
            stack.enter_context(contents_preserved(containers))
            stack.enter_context(swapped(with_copies(tensors)))
            if not self.model.training:  # Else its layers' own modes count, as of frozen ones.
                self.model.train()
                stack.callback(self.model.eval)
            if self._is_schedule_free:
                self.optimizer.train()
            stack.enter_context(torch.enable_grad())
            yield

    def step(self, arm: Arm, backward: Callable[[], Tensor]) -> None:
        """Make one update under the arm's settings, which the scheduler never sees."""

        def gradient() -> Tensor:
            self.model.zero_grad()
            loss = backward()
            if self._clip:
                nn.utils.clip_grad_norm_(self.model.parameters(), self._clip)
            return loss

        scheduled = []
        for group, before in zip(self.optimizer.param_groups, self.rates_before, strict=True):
            changes = arm.change_group(group)
            if not arm.restart:
                changes["lr"] = min(float(changes.get("lr", group["lr"])), float(before))
            scheduled.append((group, {key: group[key] for key in changes}))
            group.update(changes)
        if self._takes_closure:
            step_with_closure(self.optimizer, self.model, gradient)
        else:
            gradient()
            self.optimizer.step()
        for group, settings in scheduled:
            group.update(settings)

    def evaluated_weights(self) -> Weights:
        """Return the weights that a schedule-free optimizer means to be used."""
        if not self._is_schedule_free:
            return ()
        self.optimizer.eval()
        weights = with_copies(self._trained)
        self.optimizer.train()
        return weights


def _without_wrapper(wrapped: Any, attribute: str) -> Any:
    """Return the optimizer or the scheduler inside one of Accelerate's or Lightning's."""
    package = type(wrapped).__module__.partition(".")[0]
    is_wrapper = package in ("accelerate", "lightning", "pytorch_lightning")
    return getattr(wrapped, attribute, wrapped) if is_wrapper else wrapped


def _state_of(holders: Sequence[Any]) -> tuple[list[Any], list[Tensor]]:
    """Return the containers and the tensors of optimizers and schedulers, nested ones included."""
    found: dict[int, Any] = {}
    waiting = [vars(holder) for holder in holders if holder is not None]
    while waiting:
        value = waiting.pop()
        if isinstance(value, Optimizer | LRScheduler):
            waiting.append(vars(value))
        elif isinstance(value, dict | list | Tensor) and id(value) not in found:
            found[id(value)] = value
            if not isinstance(value, Tensor):
                waiting += value.values() if isinstance(value, dict) else value
    containers = [v for v in found.values() if not isinstance(v, Tensor)]
    tensors = [v for v in found.values() if isinstance(v, Tensor)]
    return containers, [tensor for tensor in tensors if not isinstance(tensor, nn.Parameter)]
