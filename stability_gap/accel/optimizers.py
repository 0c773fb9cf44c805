"""Call torch's own optimizers without their wrappers for `torch.compile` and the profiler.

The first of those to run imports the compiler, which takes longer than importing torch. The
classes stay as they are, and an optimizer with hooks takes its ordinary step.
"""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import optim
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from stability_gap.accel.failsafe import Failsafe
from stability_gap.accel.rmsprop import quick_step
from stability_gap.optimizers.updater import OptimizerCalls

_KNOWN = (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.RMSprop)


class QuickOptimizerCalls(OptimizerCalls):
    def __init__(self, failsafe: Failsafe) -> None:
        self._failsafe = failsafe

    def create(self, kind: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        known: Any = kind
        if known not in _KNOWN or not (add_group := _unwrapped(known.add_param_group)):
            return kind(*arguments, **options)
        optimizer = known.__new__(known)
        optimizer.add_param_group = MethodType(add_group, optimizer)
        optimizer.__init__(*arguments, **options)
        del optimizer.add_param_group
        return optimizer

    @torch.no_grad()
    def _bare_step(self, optimizer: Any, step: Callable[..., Any]) -> None:
        if not (type(optimizer) is optim.RMSprop and quick_step(optimizer, self._failsafe)):
            step(optimizer)

    def step(self, optimizer: Any) -> None:
        if self._failsafe.active and _is_plain(optimizer) and (step := _unwrapped(optimizer.step)):
            self._bare_step(optimizer, step)
        else:
            optimizer.step()


def _is_plain(optimizer: Any) -> bool:
    return type(optimizer) in _KNOWN and not (
        "step" in vars(optimizer)  # As torch's schedulers set it.
        or optimizer.defaults["differentiable"]
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or not all(map(_only_watches, _global_optimizer_pre_hooks.values()))
        or _global_optimizer_post_hooks
    )


def _only_watches(hook: Any) -> bool:
    """Say whether this is an open `Recorder`'s hook, which has no concern with our optimizers."""
    return bool(getattr(hook, "only_watches", False))


def _unwrapped(method: Callable[..., Any]) -> Callable[..., Any] | None:
    """Return the function inside torch's wrappers, or None if one of them is someone else's."""

    def is_foreign(function: Any) -> bool:
        return not getattr(function, "__globals__", {}).get("__name__", "").startswith("torch.")

    inner = inspect.unwrap(method, stop=is_foreign)
    return None if is_foreign(inner) else inner
