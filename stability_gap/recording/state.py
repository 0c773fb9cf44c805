"""Save a user's model as it is now, and later put it back for a moment.

`copy.deepcopy` cannot do this. It fails on pruned and weight-normed models, copies whatever a hook
refers to, and hides the copy from a `forward` function that names the model itself.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from stability_gap.utils.isolation import (
    evaluating,
    get_rng_state,
    preserve_rng_state,
    set_rng_state,
    snapshot,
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
            stack.enter_context(evaluating(self._model, weights))
            stack.enter_context(preserve_rng_state(self._devices))
            set_rng_state(self._rng_state)
            for kind, (dtype, enabled) in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, enabled))
            yield
