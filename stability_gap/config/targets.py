"""Call what a `_target_` names, with errors that point at the setting."""

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import nn

from stability_gap.accel.rmsprop import quick_step
from stability_gap.config.schema import TargetConfig
from stability_gap.errors import ConfigError, InputError, suggest

_FUSED = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad)


def _resolve(recipe: TargetConfig) -> Callable[..., Any]:
    try:
        return pkgutil.resolve_name(recipe.target)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"Cannot import {recipe.group}._target_={recipe.target}: {error}"
        ) from None


def build(recipe: TargetConfig, *given: Any, target: Callable[..., Any] | None = None) -> Any:
    target = target or _resolve(recipe)
    try:
        parameters = inspect.signature(target).parameters
        if all(p.kind is not p.VAR_KEYWORD for p in parameters.values()):
            names = [f"{recipe.group}.{name}" for name in list(parameters)[len(given) :]]
            for key in recipe.arguments.keys() - parameters.keys():
                hint = suggest(f"{recipe.group}.{key}", names)
                raise ConfigError(f"{recipe.target} takes no '{key}'. {hint}")
        return target(*given, **recipe.arguments)
    except InputError:
        raise
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        raise InputError(f"The {recipe.group} settings were refused: {error}") from error


@cache
def _eager(kind: Any) -> Any:
    """One of torch's optimizers without the wrappers that serve `torch.compile` and the profiler.

    The first of them to run imports the compiler, which takes longer than importing torch.
    RMSprop also gets a quicker step.
    """
    names = ("add_param_group", "state_dict", "load_state_dict", "step")
    methods = {name: inspect.unwrap(getattr(kind, name)) for name in names}
    own_step = torch.no_grad()(methods["step"])

    def step(self: Any, closure: Any = None) -> Any:
        quick = kind is torch.optim.RMSprop and closure is None and quick_step(self)
        return None if quick else own_step(self, closure)

    methods["step"] = step
    methods["step"].hooked = True
    return type(kind.__name__, (kind,), {"__module__": kind.__module__, **methods})


def build_optimizer(recipe: TargetConfig, model: nn.Module) -> Any:
    """With a fused step, which passes over memory once, where torch has one for the CPU."""
    kind, parameters = _resolve(recipe), list(model.parameters())
    if not recipe.arguments.keys() & {"fused", "foreach", "differentiable"}:
        if kind in _FUSED and all(parameter.is_cpu for parameter in parameters):
            recipe = replace(recipe, arguments={**recipe.arguments, "fused": True})
        if kind in (*_FUSED, torch.optim.RMSprop):
            kind = _eager(kind)
    optimizer = build(recipe, parameters, target=kind)
    if not hasattr(optimizer, "step"):
        raise InputError(f"{recipe.target} does not return an optimizer.")
    return optimizer
