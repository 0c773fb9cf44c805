"""Point torch at a device and at CPU threads, and say what a run ran on."""

import multiprocessing
import platform
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from stability_gap import __version__
from stability_gap.errors import InputError
from stability_gap.utils.machine import cores, cpu_name


def choose_device(name: str) -> torch.device:
    """Return the device that `device=name` means. A sweep's workers share out the GPUs."""
    kind, _, number = name.partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if kind == "auto":
        kind = next((gpu for gpu in present if present[gpu]), "cpu")
    elif not present[kind] or (number and int(number) >= torch.cuda.device_count()):
        raise InputError(f"device={name}, but PyTorch finds no such GPU here. Use device=cpu.")
    if kind != "cuda":
        return torch.device(kind)
    if number:
        return torch.device("cuda", int(number))
    if worker := re.fullmatch(r"LokyProcess-(\d+)", multiprocessing.current_process().name):
        return torch.device("cuda", int(worker[1]) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


@contextmanager
def torch_settings(threads: int, device: torch.device | None = None) -> Iterator[None]:
    """Set up torch for repeatable float32 training, and afterwards put the caller's state back."""
    cudnn = torch.backends.cudnn
    with ExitStack() as restore:
        restore.callback(torch.set_flush_denormal, sys.float_info.min / 2 == 0)
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        use_threads(threads)
        restore.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        for flag, value in (("deterministic", True), ("benchmark", False)):
            restore.callback(setattr, cudnn, flag, getattr(cudnn, flag))
            setattr(cudnn, flag, value)
        _use_full_precision(restore)
        restore.enter_context(torch.inference_mode(False))
        restore.enter_context(torch.enable_grad())
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            restore.enter_context(torch.autocast(kind, enabled=False))
        if device is not None and device.type == "cuda":  # Streams and graphs go to this one.
            restore.enter_context(torch.cuda.device(device))
        yield


def _use_full_precision(restore: ExitStack) -> None:
    """Switch TF32 off, which cuDNN's convolutions use by default.

    torch has two sets of switches. The older ones set both, but cannot be read once a caller has
    used the newer ones.
    """
    backends: Any = torch.backends
    cudnn = backends.cudnn
    for operation in (backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn):
        restore.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
    with warnings.catch_warnings():  # torch 2.9.0 deprecates the older ones, and 2.9.1 does not.
        warnings.filterwarnings("ignore", "Please use the new API settings to control TF32")
        with suppress(RuntimeError):
            precision = torch.get_float32_matmul_precision()
            restore.callback(torch.set_float32_matmul_precision, precision)
        with suppress(RuntimeError):
            restore.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        torch.set_float32_matmul_precision("highest")
        cudnn.allow_tf32 = False
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"


def use_threads(count: int) -> None:
    """Set up the calling thread. Threads that torch starts later inherit the flushing."""
    torch.set_flush_denormal(True)  # Denormals in an optimizer's state slow late steps down.
    torch.set_num_threads(count)


def describe(device: torch.device) -> dict[str, Any]:
    found = {
        "device": device.type,
        "cpu": cpu_name(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": cores(),
        "system": f"{platform.system()} {platform.machine()}",
    }
    if device.type == "cuda":
        backends: Any = torch.backends
        precisions = backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision
        found["device"] = torch.cuda.get_device_name(device)
        found |= {"cudnn_deterministic": backends.cudnn.deterministic, "tf32": "tf32" in precisions}
    return found


def versions() -> dict[str, str]:
    found = {"stability-gap": __version__, "python": platform.python_version()}
    for package in ("torchvision", "numpy", "numba"):
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found | {"torch": str(torch.__version__)}  # With its build, such as +cpu.
