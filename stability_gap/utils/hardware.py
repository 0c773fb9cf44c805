"""Point torch at a device and at CPU threads, and say what a run ran on."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from stability_gap import __version__
from stability_gap.errors import InputError
from stability_gap.utils.machine import cores, cpu_name


def choose_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device(name)
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if name == "auto":
        return torch.device(next((kind for kind in present if present[kind]), "cpu"))
    if not present[name]:
        raise InputError(f"device={name}, but PyTorch finds no such GPU here. Use device=cpu.")
    return torch.device(name)


def use_threads(count: int) -> None:
    """Set up the calling thread. Threads that torch starts later inherit the flushing."""
    torch.set_flush_denormal(True)  # Denormals in an optimizer's state slow late steps down.
    torch.set_num_threads(count)


def describe(device: torch.device) -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "cpu": cpu_name(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": cores(),
        "system": f"{platform.system()} {platform.machine()}",
    }


def versions() -> dict[str, str]:
    found = {"stability-gap": __version__, "python": platform.python_version()}
    for package in ("torchvision", "numpy", "numba"):
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found | {"torch": str(torch.__version__)}  # With its build, such as +cpu.
