"""Fit the settings of Hydra's Ray and submitit launchers to a sweep, and explain their failures."""

import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from pathlib import Path

from omegaconf import DictConfig, open_dict

from stability_gap.errors import InputError

EXTRAS = {"ray": "ray", "submitit_slurm": "slurm", "submitit_local": "slurm"}


class LauncherStopped(Exception):
    """The launcher gave up waiting, while its other jobs may go on."""


def reserved_cores(launcher: DictConfig) -> int | None:
    """The cores that a cluster gives each run, or None for a launcher on this machine."""
    if "ray" in launcher:
        return max(1, int(launcher.ray.remote.get("num_cpus") or 1))
    return (launcher.cpus_per_task or 1) if "submitit_folder" in launcher else None


def fit(hydra: DictConfig, threads: int, on_gpu: bool) -> None:
    """Reserve what a run uses, unless the user has."""
    launcher = hydra.launcher
    with open_dict(launcher):
        if "ray" in launcher:
            init, remote = launcher.ray.init, launcher.ray.remote
            remote.setdefault("num_cpus", threads)
            remote.setdefault("num_gpus", int(on_gpu))
            if init.get("address") or os.environ.get("RAY_ADDRESS"):
                # The launcher asks for a small store, which suits a small /dev/shm, but which Ray
                # refuses for a cluster that is running already.
                init.setdefault("object_store_memory", None)
            else:
                init.setdefault("include_dashboard", False)
            hydra.sweep.dir = tempfile.gettempdir()  # Hydra makes this folder on every node.
        elif "submitit_folder" in launcher:
            launcher.cpus_per_task = launcher.cpus_per_task or threads
            if on_gpu and not any(
                launcher.get(k) for k in ("gpus_per_node", "gpus_per_task", "gres")
            ):
                launcher.gpus_per_node = 1
            hydra.sweep.dir = str(Path(hydra.sweep.dir).absolute())
            if launcher._target_.endswith("LocalLauncher"):
                print("note: submitit's local executor starts all runs at once.", file=sys.stderr)


@contextmanager
def explained(launcher: DictConfig) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if reserved_cores(launcher) is None:
            raise
        cause = " ".join(str(error).split())[:300]
        if type(error).__name__ in ("WorkerCrashedError", "NodeDiedError", "OutOfMemoryError"):
            raise BrokenExecutor(cause) from error
        if (
            type(error).__module__.startswith("submitit")
            and "Submission" not in type(error).__name__
        ):
            raise LauncherStopped(cause) from error
        raise InputError(f"The launcher failed: {type(error).__name__}: {cause}") from error
