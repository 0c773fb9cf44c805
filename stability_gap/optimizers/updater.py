"""Make an optimizer and take its steps: clipping, the schedule, and its state at a switch."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from stability_gap.config.schema import UpdateConfig
from stability_gap.config.targets import TargetConfig, instantiate, resolve
from stability_gap.errors import InputError
from stability_gap.optimizers import moments
from stability_gap.optimizers.closures import step_with_closure, takes_closure
from stability_gap.optimizers.composites import leaves, merge_groups, split_groups
from stability_gap.optimizers.moments import FIRST, SECOND

_FUSED = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad)


class OptimizerCalls:
    """The two calls into an optimizer that `accel` has quicker versions of."""

    def create(self, kind: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        return kind(*arguments, **options)

    def step(self, optimizer: Any) -> None:
        optimizer.step()


def make_optimizer(config: TargetConfig, model: nn.Module, calls: OptimizerCalls) -> Any:
    """Make the optimizer, with torch's fused step where it has one for the CPU."""
    parameters = list(model.parameters())
    chosen = config.arguments.keys() & {"fused", "foreach", "differentiable"}
    if not chosen and resolve(config) in _FUSED and all(p.is_cpu for p in parameters):
        config = replace(config, arguments={**config.arguments, "fused": True})
    optimizer = instantiate(config, parameters, call=calls.create)
    if not hasattr(optimizer, "step"):
        raise InputError(f"{config.target} does not return an optimizer.")
    return optimizer


def _choose_sgd_step(optimizer: Any) -> None:
    """Take a fused SGD's next step unfused if only some of its parameters have momentum yet.

    The fused step fails then, as it would after a hook has unfrozen a parameter.
    """
    if isinstance(optimizer, torch.optim.SGD) and optimizer.defaults["fused"]:
        for group in optimizer.param_groups:
            states = (optimizer.state.get(p, {}) for p in group["params"] if p.grad is not None)
            has_momentum = {state.get("momentum_buffer") is not None for state in states}
            group["fused"] = len(has_momentum) < 2


def rate(config: UpdateConfig, done: int, length: int) -> float:
    """Return the share of the learning rate after `done` updates of a schedule's `length`."""
    if done < config.warmup:
        return (done + 1) / config.warmup
    progress = (done - config.warmup) / (length - config.warmup)
    shares = {"none": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return shares[config.decay]


class Updater:
    """Apply updates to a model.

    Args:
        model: The model in training.
        config: The settings of the first task.
        calls: Makes the optimizer, and takes its steps.
        select: Returns the parameters that a pattern of `lr_factors` names.

    Attributes:
        gradient_norm: With `watch_gradient` set, that of the last update, before clipping.
    """

    def __init__(
        self,
        model: nn.Module,
        config: UpdateConfig,
        calls: OptimizerCalls | None = None,
        select: Callable[[str], Iterable[Tensor]] = lambda pattern: (),
    ) -> None:
        self._model = model
        self._select = select
        self._calls = calls or OptimizerCalls()
        self.watch_gradient = False
        self.gradient_norm: Tensor | None = None
        self._start_anew(config)
        self._check()

    def _start_anew(self, config: UpdateConfig) -> None:
        """Make a new optimizer, with an empty state."""
        self.config = config
        self.optimizer = make_optimizer(config.optimizer, self._model, self._calls)
        self._needs_closure = takes_closure(self.optimizer)
        # Schedule-free optimizers take gradients at one point, and are evaluated at another.
        self.is_schedule_free = all(hasattr(self.optimizer, mode) for mode in ("train", "eval"))
        self._updates = 0
        self._ages = {FIRST: 0, SECOND: 0}  # The updates since each moment was last reset.
        self._initial_groups = [dict(group) for group in self._groups()]
        self._split_groups()
        if self.is_schedule_free:
            self.optimizer.train()

    def _split_groups(self) -> None:
        factors: dict[Tensor, float] = {}
        for pattern, factor in self.config.lr_factors:
            for parameter in self._select(pattern):
                factors[parameter] = factors.get(parameter, 1.0) * factor
        if factors:
            split_groups(self.optimizer, factors)

    def _check(self) -> None:
        config = self.config
        name = config.optimizer.target.rpartition(".")[2]
        if config.switch in self._ages and not moments.can_reset(self.optimizer, config.switch):
            moment = config.switch.removeprefix("reset_")
            raise InputError(
                f"switch={config.switch} does not apply to {name} with these settings: it has "
                f"no {moment} moment that can be reset alone. Use switch=reset or switch=keep."
            )
        if self.is_schedule_free and config.decay != "none":
            raise InputError(f"{name} averages its weights in place of a schedule.decay.")
        scheduled = config.warmup or config.decay != "none" or config.lr_factors
        if scheduled and any(group.get("lr") is None for group in self._groups()):
            raise InputError(f"{name} has no learning rate for a schedule or lr_factors to change.")
        if config.clip and isinstance(self.optimizer, torch.optim.LBFGS):
            raise InputError("LBFGS estimates curvature from true gradients, so clip cannot apply.")
        if config.lr_factors and isinstance(self.optimizer, torch.optim.LBFGS):
            raise InputError("LBFGS has one learning rate, so lr_factors cannot apply.")

    def _groups(self) -> list[dict[str, Any]]:
        return [group for leaf in leaves(self.optimizer) for group in leaf.param_groups]

    def _shapes(self) -> list[list[torch.Size]]:
        return [[parameter.shape for parameter in group["params"]] for group in self._groups()]

    def update(self, backward: Callable[[], Tensor], done: int, length: int) -> Tensor:
        """Make one update, and return its loss. `backward` fills the gradients and returns that."""
        self.gradient_norm = None
        self._updates += 1
        self._ages = {moment: age + 1 for moment, age in self._ages.items()}
        with self._adjusted_groups(rate(self.config, done, length)):
            if self._needs_closure:
                return step_with_closure(
                    self.optimizer, self._model, lambda: self._gradient(backward)
                )
            loss = self._gradient(backward)
            self._calls.step(self.optimizer)
        return loss.detach()

    def _gradient(self, backward: Callable[[], Tensor]) -> Tensor:
        parameters = list(self._model.parameters())
        for parameter in parameters:
            parameter.grad = None
        loss = backward()
        if self.watch_gradient and self.gradient_norm is None:
            gradients = [p.grad for p in parameters if p.grad is not None]
            self.gradient_norm = nn.utils.get_total_norm(gradients)
        if self.config.clip:
            nn.utils.clip_grad_norm_(parameters, self.config.clip)
        only_second_was_reset = self._ages[SECOND] == 1 and self._ages[FIRST] > 1
        if only_second_was_reset:
            moments.floor_second(self.optimizer, self._ages[FIRST])
        _choose_sgd_step(self.optimizer)
        return loss

    @contextmanager
    def _adjusted_groups(self, share: float) -> Iterator[None]:
        """Change the groups' settings for one update only, so that no rounding builds up."""
        corrected = min(self._ages.values()) < self._updates
        before = []
        if not corrected and share == 1 and not self.config.lr_factors:
            yield
            return
        for leaf in leaves(self.optimizer):
            for group in leaf.param_groups:
                changes = {"lr": group["lr"]}
                if corrected:
                    changes |= moments.corrections(leaf, group, self._ages, self._updates)
                before.append((group, {key: group[key] for key in changes}))
                group.update(changes, lr=changes["lr"] * share * group.get("lr_factor", 1))
        rates = [group["lr"] for group, _ in before]
        yield
        if rates != [group["lr"] for group, _ in before]:
            raise InputError(
                "The learning rate was changed within a step, while a schedule, lr_factors or a "
                "partial reset sets it. Change it in a hook's on_update instead."
            )
        for group, settings in before:
            group.update(settings)

    def switch(self, config: UpdateConfig) -> None:
        """Begin a task, under the same settings or those of a branch."""
        same = config.optimizer.target == self.config.optimizer.target
        if config.switch == "reset" or not same:
            if self.is_schedule_free:
                self.optimizer.eval()  # What was learnt is the average.
            self._start_anew(config)
            return
        before = self.config
        self.config = config
        if (config.optimizer, config.lr_factors) != (before.optimizer, before.lr_factors):
            merge_groups(self.optimizer)
            if config.optimizer != before.optimizer:
                self._change_arguments(config)
            self._split_groups()
        if config.switch != "keep":
            moments.reset(self.optimizer, config.switch)
            self._ages[config.switch] = 0

    def _change_arguments(self, config: UpdateConfig) -> None:
        """Take a branch's changed arguments. The state stays, and so do the groups' counters."""
        new = Updater(self._model, replace(config, lr_factors=()), self._calls)
        if self._shapes() != new._shapes():
            raise InputError("The branch groups the parameters otherwise. Use branch.switch=reset.")
        with self.evaluation_point(restore=False):  # The other point may depend on the settings.
            groups = zip(self._groups(), self._initial_groups, new._initial_groups, strict=True)
            for group, old, wanted in groups:
                changed = (k for k in wanted if k != "params" and wanted[k] != old.get(k))
                group.update({key: wanted[key] for key in changed})
        for leaf, fresh in zip(leaves(self.optimizer), leaves(new.optimizer), strict=True):
            leaf.defaults = fresh.defaults
            moments.add_missing_state(leaf)
        self._initial_groups = new._initial_groups

    @contextmanager
    def evaluation_point(self, restore: bool = True) -> Iterator[None]:
        """Hold the weights that the optimizer means to be used, and then put back every bit."""
        if not self.is_schedule_free:
            yield
            return
        parameters: list[Tensor] = list(self._model.parameters())
        kept = [parameter.detach().clone() for parameter in parameters]
        self.optimizer.eval()
        yield
        self.optimizer.train()
        if restore:
            with torch.no_grad():
                torch._foreach_copy_(parameters, kept)

    def state_dict(self) -> dict[str, Any]:
        counts = {"updates": self._updates, "ages": self._ages}
        return {"optimizer": self.optimizer.state_dict(), **counts}

    def load_state_dict(self, state: dict[str, Any], config: UpdateConfig) -> None:
        self._start_anew(config)
        self.optimizer.load_state_dict(state["optimizer"])
        self._updates = state["updates"]
        self._ages = state["ages"]
