"""Fit Hydra's joblib, Ray and submitit launchers to a sweep, and explain their failures."""

import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor
from typing import Any

from omegaconf import DictConfig, open_dict

from stability_gap.config.composer import Composer, SweepEntry
from stability_gap.config.schema import Settings
from stability_gap.config.secrets import Mask
from stability_gap.errors import InputError
from stability_gap.sweeps.worker import Outcome, start_worker
from stability_gap.utils.machine import cores, free_memory

WORKER_MEMORY = 1_500_000_000


class LauncherStopped(Exception):
    """The launcher gave up waiting, while its other jobs may go on."""


class Launcher:
    """The launcher that the user has chosen, with what they left open set to suit `runs`."""

    def __init__(self, composer: Composer, runs: Sequence[Settings]) -> None:
        self._composer = composer
        hydra = composer.hydra_config
        launcher = hydra.launcher
        threads = max(run.threads or 1 for run in runs)
        hydra.sweep.dir = str(runs[0].output_dir.absolute())
        self.is_cluster = "ray" in launcher or "submitit_folder" in launcher
        self._writes_files = "submitit_folder" in launcher  # It pickles each job into output_dir.
        self.workers = launcher.get("n_jobs", 1)  # On this machine.
        if self.workers <= 0:
            self.workers = max(1, min(cores() // threads, free_memory() // WORKER_MEMORY))
        self._reserved_cores = None
        with open_dict(launcher):
            if "n_jobs" in launcher:
                launcher.n_jobs = self.workers
                launcher.batch_size = "1"
            elif "ray" in launcher:
                self._reserved_cores = _fit_ray(launcher, threads, _wants_gpu(runs))
                hydra.sweep.dir = tempfile.gettempdir()  # Hydra makes this folder on every node.
            elif "submitit_folder" in launcher:
                self._reserved_cores = _fit_submitit(launcher, threads, _wants_gpu(runs))

    def threads_per_run(self, tasks: int) -> int:
        return self._reserved_cores or max(1, cores() // min(self.workers, tasks))

    def launch(
        self, work: Callable[[dict[str, Any]], Outcome], entries: Sequence[SweepEntry]
    ) -> list[Outcome]:
        joblib_options = {"initializer": start_worker, "initargs": (os.getpid(),)}
        mask = Mask.of(*(entry.config for entry in entries if self._writes_files))
        try:
            return self._composer.launch(work, entries, joblib_options, mask)
        except Exception as error:
            if not self.is_cluster:
                raise
            raise _explain(error) from error


def _wants_gpu(runs: Sequence[Settings]) -> bool:
    """Say whether to reserve GPUs. Under `device=auto`, do if this machine has one."""
    devices = {run.device.partition(":")[0] for run in runs}
    if "cuda" in devices or "auto" not in devices:
        return "cuda" in devices
    import torch

    if not torch.cuda.is_available():
        print(
            "note: device=auto finds no GPU here, and reserves none. device=cuda does.",
            file=sys.stderr,
        )
    return torch.cuda.is_available()


def _fit_ray(launcher: DictConfig, threads: int, gpu: bool) -> int:
    """Reserve what a run uses, unless the user has, and return its cores."""
    init = launcher.ray.init
    remote = launcher.ray.remote
    remote.setdefault("num_cpus", threads)
    remote.setdefault("num_gpus", int(gpu))
    if init.get("address") or os.environ.get("RAY_ADDRESS"):
        # The launcher asks for a small store, which suits a small /dev/shm, but which Ray refuses
        # for a cluster that is running already.
        init.setdefault("object_store_memory", None)
    else:
        init.setdefault("include_dashboard", False)
    return max(1, int(remote.num_cpus or 1))


def _fit_submitit(launcher: DictConfig, threads: int, gpu: bool) -> int:
    """Reserve what a run uses, unless the user has, and return its cores."""
    launcher.cpus_per_task = launcher.cpus_per_task or threads
    if gpu and not any(launcher.get(key) for key in ("gpus_per_node", "gpus_per_task", "gres")):
        launcher.gpus_per_node = 1
    if launcher._target_.endswith("LocalLauncher"):
        print("note: submitit's local executor starts all runs at once.", file=sys.stderr)
    return launcher.cpus_per_task


def _explain(error: Exception) -> Exception:
    kind = type(error)
    cause = " ".join(str(error).split())[:300]
    if kind.__name__ in ("WorkerCrashedError", "NodeDiedError", "OutOfMemoryError"):
        return BrokenExecutor(cause)
    if kind.__module__.startswith("submitit") and "Submission" not in kind.__name__:
        return LauncherStopped(cause)
    return InputError(f"The launcher failed: {kind.__name__}: {cause}")
