"""Evaluate a user's model without a trace, as it is now or as it was at an earlier step.

`copy.deepcopy` cannot do this. It fails on pruned and weight-normed models, copies whatever a hook
refers to, and hides the copy from a `forward` function that names the model itself.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from stability_gap.recording.batches import tensors_in
from stability_gap.utils.isolation import (
    evaluating,
    get_rng_state,
    preserve_rng_state,
    set_rng_state,
    snapshot,
    swapped,
    tensors,
)

_CONTAINERS = (dict, OrderedDict, defaultdict, list, set)


class Structure:
    """The attributes of a model's modules, without the values of their tensors.

    A module keeps its layers, parameters, buffers and hooks in dicts, so these are among them.
    """

    def __init__(self, model: nn.Module) -> None:
        self._classes = [(module, type(module)) for module in model.modules()]
        self._contents: list[tuple[Any, Any]] = []
        for module, _ in self._classes:
            for value in (vars(module), *vars(module).values()):
                if type(value) in _CONTAINERS:
                    self._contents.append((value, value.copy()))

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Give the modules these attributes, and afterwards the ones that they had."""
        classes = [(module, type(module)) for module, _ in self._classes]
        contents = [(container, container.copy()) for container, _ in self._contents]
        try:
            _put_back(self._classes, self._contents)
            yield
        finally:
            _put_back(classes, contents)


@contextmanager
def contents_preserved(containers: Iterable[Any]) -> Iterator[None]:
    """Give each dict, list or set its present items back afterwards."""
    contents = [(container, container.copy()) for container in containers]
    try:
        yield
    finally:
        _put_back([], contents)


def _put_back(classes: list[tuple[nn.Module, Any]], contents: list[tuple[Any, Any]]) -> None:
    for module, kind in classes:
        if type(module) is not kind:  # A parametrization gives its module another class.
            module.__class__ = kind
    for container, content in contents:  # In place, since a hook may hold the same container.
        if isinstance(container, list):
            container[:] = content
        elif container or content:
            container.clear()
            container.update(content)


class Snapshot:
    """What a model's output depends on: its structure, weights, precision and random states."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._structure, self._weights = Structure(model), snapshot(model)
        self._devices = {tensor.device for tensor in tensors(model)}
        self._rng_state = get_rng_state(self._devices)
        self._autocast = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", *(device.type for device in self._devices)}
            if torch.amp.is_autocast_available(kind)
        }

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Make the model what it was at the snapshot, and afterwards what it is now."""
        weights = [(tensor, values.clone()) for tensor, values in self._weights]
        with ExitStack() as stack:
            stack.enter_context(self._structure.restored())
            stack.enter_context(swapped(weights))
            stack.enter_context(preserve_rng_state(self._devices))
            set_rng_state(self._rng_state)
            for kind, (dtype, enabled) in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, enabled))
            yield


@contextmanager
def isolated(model: nn.Module) -> Iterator[None]:
    """Put `model` into eval mode as its own `eval()` does, and afterwards exactly back."""
    modes = {module: module.training for module in model.modules()}
    with ExitStack() as stack:
        # Pruning, weight norm and many hooks set attributes during a forward pass.
        stack.enter_context(Structure(model).restored())
        stack.enter_context(_parameters_preserved(model))
        stack.enter_context(evaluating(model))
        if any(map(_has_own_modes, modes)):
            stack.enter_context(_after_eval_call(model, modes))
        for module in modes:
            if isinstance(module, DistributedDataParallel):
                # Its own forward broadcasts the buffers, which the other ranks do not expect.
                vars(module)["forward"] = module.module
        yield


@contextmanager
def _parameters_preserved(model: nn.Module) -> Iterator[None]:
    """Undo the freezing of parameters, and assignments to their `data`."""
    trained = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        with swapped([(p, p.data) for p, _ in trained if type(p) is nn.Parameter]):
            yield
    finally:
        for parameter, requires_grad in trained:
            parameter.requires_grad = requires_grad


def _has_own_modes(module: nn.Module) -> bool:
    kind = type(module)
    return kind.train is not nn.Module.train or kind.eval is not nn.Module.eval


@contextmanager
def _after_eval_call(model: nn.Module, modes: dict[nn.Module, bool]) -> Iterator[None]:
    """Call `eval()`, and `train(mode)` afterwards, and undo what both write into tensors.

    A LoRA layer adds its update to the weight and subtracts it again, which rounds.
    """
    for module, mode in modes.items():
        module.training = mode  # An override may do nothing unless the mode changes.
    writes = UndoableWrites()
    try:
        with writes:
            model.eval()
        yield
    finally:
        with writes:
            for module in filter(_has_own_modes, modes):  # Outer modules come first.
                if module.training != modes[module]:
                    module.train(modes[module])
        writes.undo()


class UndoableWrites(TorchDispatchMode):
    """Copy each tensor before an operation writes into it, so that no other has to be copied."""

    def __init__(self) -> None:
        super().__init__()
        self._before: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for place, argument in enumerate(func._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                given = args[place] if place < len(args) else kwargs.get(argument.name)
                self._before += [(tensor.detach(), tensor.clone()) for tensor in tensors_in(given)]
        return func(*args, **kwargs)

    def undo(self) -> None:
        while self._before:
            tensor, values = self._before.pop()
            tensor.data.copy_(values)
