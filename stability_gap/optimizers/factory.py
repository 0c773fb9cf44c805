"""Make the optimizer that a config names, and call its step."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from stability_gap.config.targets import TargetConfig, instantiate, resolve
from stability_gap.errors import InputError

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


def choose_sgd_step(optimizer: Any) -> None:
    """Take a fused SGD's next step unfused if only some of its parameters have momentum yet.

    The fused step fails then, as it would after a hook has unfrozen a parameter.
    """
    if isinstance(optimizer, torch.optim.SGD) and optimizer.defaults["fused"]:
        for group in optimizer.param_groups:
            states = (optimizer.state.get(p, {}) for p in group["params"] if p.grad is not None)
            has_momentum = {state.get("momentum_buffer") is not None for state in states}
            group["fused"] = len(has_momentum) < 2
