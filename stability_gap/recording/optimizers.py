"""What a loop's optimizers do: which updates were skipped, and which weights are to be evaluated.

A loop does not tell the recorder its optimizer. So while a recording is open, a hook sees every
optimizer's step, and a wrapper around `GradScaler.step` sees which of them the scaler skips.
PyTorch has no hook for that, and a skipped step looks like a loop that has no optimizer.
"""

import functools
import inspect
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from stability_gap.errors import InputError
from stability_gap.recording.sharding import local_part
from stability_gap.utils.isolation import Weights, contents_preserved, swapped

_WATCHES: weakref.WeakSet["OptimizerWatch"] = weakref.WeakSet()
_HOOKS = ExitStack()  # In place while there is a watch.


class OptimizerWatch:
    """Follow the optimizers that update one model."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._is_ours: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self.schedule_free: list[Any] = []
        self._made = 0  # Updates since `take_skipped`.
        self._skipped = 0
        self._checksum: float | None = None  # Of the weights at the task's start.
        self._missed: str | None = None  # A schedule-free optimizer that was seen too late.

    def start(self) -> None:
        if not _WATCHES:
            _install_hooks()
        _WATCHES.add(self)

    def stop(self) -> None:
        _WATCHES.discard(self)
        if not _WATCHES:
            _HOOKS.close()

    def use(self, optimizers: Iterable[Any]) -> None:
        """Take these for the model's optimizers, before they have made a step."""
        self.schedule_free = []
        for optimizer in optimizers:
            layers = list(_layers(optimizer))
            self._is_ours[layers[-1]] = True
            self.schedule_free += list(filter(_is_schedule_free, layers))[-1:]

    def evaluated_weights(self) -> Weights:
        """Return the weights that `optimizer.eval()` would put into the model."""
        return [pair for optimizer in self.schedule_free for pair in _averaged(optimizer)]

    def note_task_start(self) -> None:
        self._checksum = self._sum_of_weights()
        self._made = self._skipped = 0

    def take_skipped(self) -> bool:
        """Say whether a gradient scaler has skipped every update since the last call.

        Raises:
            InputError: If the task's first value turns out to be of the wrong weights.
        """
        if self._missed:
            raise InputError(
                f"{self._missed} is evaluated at other weights than it trains at, and had trained "
                "before the recorder saw it. Pass Recorder(..., optimizer=optimizer)."
            )
        was_skipped = self._skipped > 0 and not self._made
        self._made = self._skipped = 0
        return was_skipped

    def _before_step(self, optimizer: Any) -> None:
        if optimizer not in self._is_ours:
            self._is_ours[optimizer] = self._updates_the_model(optimizer)
            if self._is_ours[optimizer]:
                self._adopt(optimizer)
        if self._is_ours[optimizer]:
            self._made += 1

    def _after_skip(self, optimizer: Any, made_before: int) -> None:
        if self._updates_the_model(optimizer):
            self._made = made_before  # A fused optimizer is called all the same.
            self._skipped += 1

    def _adopt(self, optimizer: Any) -> None:
        """Let an optimizer that is about to step take over from those of the same parameters."""
        taken = set(_parameters(optimizer))
        self.schedule_free = [o for o in self.schedule_free if taken.isdisjoint(_parameters(o))]
        wrappers = callers("step")  # `ScheduleFreeWrapper` fires no hook.
        owner = next(filter(_is_schedule_free, [optimizer, *wrappers]), None)
        if owner is None:
            return
        self.schedule_free.append(owner)
        has_trained = any(group.get("k") or group.get("step") for group in owner.param_groups)
        if has_trained and self._checksum == self._sum_of_weights():
            self._missed = type(owner).__name__

    def _updates_the_model(self, optimizer: Any) -> bool:
        return not set(self._model.parameters()).isdisjoint(_parameters(optimizer))

    def _sum_of_weights(self) -> float:
        trained = (p for p in self._model.parameters() if p.requires_grad and not p.is_meta)
        first = local_part(next(trained, torch.zeros(())).detach())
        return float(first.double().sum().real)


def innermost(optimizer: Any) -> Any:
    """Return the optimizer inside the wrappers of Accelerate, Lightning and others."""
    return list(_layers(optimizer))[-1]


def _layers(optimizer: Any) -> Iterator[Any]:
    """Yield an optimizer, and then each one that it wraps."""
    while hasattr(optimizer, "param_groups"):
        yield optimizer
        optimizer = getattr(optimizer, "optimizer", getattr(optimizer, "base", None))


def _parameters(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _is_schedule_free(optimizer: Any) -> bool:
    """Say whether an optimizer has a mode for evaluation. Accelerate's only passes it on."""
    kind = type(optimizer)
    has_mode = hasattr(kind, "eval") and not kind.__module__.startswith("accelerate.")
    return has_mode and hasattr(optimizer, "param_groups")


def callers(method: str) -> Iterator[Any]:
    """Yield the objects whose `method` is running, from the innermost call outwards.

    No other function's variables are read: Python would keep them alive until it returns.
    """
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name == method:
            yield frame.f_locals.get("self")
        frame = frame.f_back


@torch.no_grad()
def _averaged(optimizer: Any) -> Weights:
    """Call `eval()` on copies of the weights, since `train()` restores them only roughly."""
    trained = [parameter for parameter in _parameters(optimizer) if parameter in optimizer.state]
    modes = [vars(optimizer), *optimizer.param_groups, optimizer.state, *optimizer.state.values()]
    with swapped([(p, p.detach().clone()) for p in trained]), contents_preserved(modes):
        optimizer.eval()
        return [(parameter, parameter.data) for parameter in trained]


def _install_hooks() -> None:
    _HOOKS.close()  # Those of a recorder that was dropped without being closed.
    scaler_step = torch.amp.GradScaler.step

    def before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        for watch in list(_WATCHES):
            watch._before_step(optimizer)

    @functools.wraps(scaler_step)
    def watched_step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        made = {watch: watch._made for watch in _WATCHES}
        result = scaler_step(scaler, optimizer, *args, **kwargs)
        if scaler.is_enabled() and any(scaler._found_inf_per_device(optimizer).values()):
            for watch, made_before in made.items():
                watch._after_skip(optimizer, made_before)
        return result

    vars(before_step)["only_watches"] = True  # So that accel/ may still use its own optimizers.
    _HOOKS.callback(register_optimizer_step_pre_hook(before_step).remove)
    _HOOKS.callback(setattr, torch.amp.GradScaler, "step", scaler_step)
    torch.amp.GradScaler.step = watched_step  # type: ignore[method-assign, assignment]
