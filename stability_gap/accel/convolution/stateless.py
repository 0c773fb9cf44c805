"""Refuse a user's model if one forward pass may change the next."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from stability_gap.accel.convolution.tracing import Unsupported
from stability_gap.models.inspection import customisation
from stability_gap.utils.isolation import get_rng_state, isolated, tensors


@contextmanager
def refusing_state(model: nn.Module) -> Iterator[None]:
    """Isolate the model. Raise `Unsupported` if the block changes it, or draws a random number."""
    if reason := customisation(model):
        raise Unsupported(reason)
    with isolated(model):
        attributes = _attributes(model)
        versions = [tensor._version for tensor in tensors(model)]
        rng_state = _comparable(get_rng_state())
        yield
        if _comparable(get_rng_state()) != rng_state:
            raise Unsupported("the model draws random numbers in eval mode")
        same_attributes = list(map(id, _attributes(model))) == list(map(id, attributes))
        if not same_attributes or [tensor._version for tensor in tensors(model)] != versions:
            raise Unsupported("the model's forward pass changes its state")


def _attributes(model: nn.Module) -> list[Any]:
    return [*tensors(model), *(value for part in model.modules() for value in vars(part).values())]


def _comparable(state: Any) -> Any:
    if isinstance(state, dict | tuple):
        return [
            _comparable(part) for part in (state.values() if isinstance(state, dict) else state)
        ]
    return state.numpy().tobytes() if isinstance(state, Tensor) else state
