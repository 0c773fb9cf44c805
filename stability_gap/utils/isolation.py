"""Run a model without leaving a trace on it, or on any global random state."""

import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Weights = Sequence[tuple[Tensor, Tensor]]  # A model's tensors, each with other values for it.


def get_rng_state(devices: Iterable[torch.device] = ()) -> dict[str, Any]:
    """Python's, NumPy's and torch's global random states, as plain values and tensors."""
    name, key, *rest = np.random.get_state()
    on_devices = {
        str(device): torch.get_device_module(device).get_rng_state(device)
        for device in set(devices)
        if device.type not in ("cpu", "meta")
    }
    numpy = (name, torch.from_numpy(np.asarray(key, np.int64)), *rest)
    return {"python": random.getstate(), "numpy": numpy, "cpu": torch.get_rng_state(), **on_devices}


def set_rng_state(state: dict[str, Any]) -> None:
    name, key, *rest = state["numpy"]
    np.random.set_state((name, key.cpu().numpy().astype(np.uint32), *rest))
    random.setstate(state["python"])
    torch.set_rng_state(state["cpu"].cpu())
    for device in map(torch.device, state.keys() - {"python", "numpy", "cpu"}):
        torch.get_device_module(device).set_rng_state(state[str(device)].cpu(), device)


@contextmanager
def preserve_rng_state(
    devices: Iterable[torch.device] = (), generators: Iterable[torch.Generator] = ()
) -> Iterator[None]:
    """Restore the global random states, and those of `generators`."""
    with ExitStack() as stack:
        stack.callback(set_rng_state, get_rng_state(devices))
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
        yield


@contextmanager
def seeded(seed: int, devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Seed the global generators for a while: Python's, NumPy's, the CPU's and those of `devices`.

    `torch.manual_seed` would seed every GPU, also those that are not restored afterwards.
    """
    devices = {device for device in devices if device.type not in ("cpu", "meta")}
    with preserve_rng_state(devices):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        for device in devices:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield


def tensors(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


def copied(model: nn.Module) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in tensors(model)]


def snapshot(model: nn.Module) -> Weights:
    return list(zip(tensors(model), copied(model), strict=True))


@contextmanager
def swapped(weights: Weights) -> Iterator[None]:
    """Give each tensor its other values, and afterwards its own. Nothing is copied."""
    originals = [tensor.data for tensor, _ in weights]
    try:
        for tensor, values in weights:
            tensor.data = values
        yield
    finally:
        for (tensor, _), original in zip(weights, originals, strict=True):
            tensor.data = original


@contextmanager
def evaluating(model: nn.Module, weights: Weights | None = None) -> Iterator[None]:
    """Put `model` into eval mode, at `weights` if given, and afterwards exactly back.

    The modes are set directly, since an overridden `eval()` may rewrite weights, as LoRA layers
    do. What a forward pass may write to is swapped for a copy: the buffers, and the weights of an
    embedding with `max_norm`. Autocast's cache is bypassed: it holds each weight as it was when
    the autocast block first used it.
    """
    modules = list(model.modules())
    if weights is None:
        clipped = (m.weight for m in modules if getattr(m, "max_norm", None) is not None)
        written = [*model.buffers(), *(w for w in clipped if isinstance(w, Tensor))]
        weights = [(tensor, tensor.detach().clone()) for tensor in written]
    modes = [module.training for module in modules]
    buffers = [(m, *entry) for m in modules for entry in m.named_buffers(recurse=False)]
    devices = [tensor.device for tensor in tensors(model)]
    was_caching = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        for module in modules:
            module.training = False
        with swapped(weights), torch.no_grad(), preserve_rng_state(devices):
            yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)
        for module, name, buffer in buffers:
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode


def seed_global_rngs(seed: int) -> None:
    """Seed torch's generators, and Python's and NumPy's for users' own code."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
