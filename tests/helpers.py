"""Small real runs, and made-up stored ones."""

import copy
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from numpy._core._multiarray_umath import __cpu_features__

from stability_gap.config.composer import Composer
from stability_gap.config.identity import folder_name
from stability_gap.config.sweep_loader import SweepLoader
from stability_gap.config.typed_overrides import quote_path
from stability_gap.metrics.curves import Curves
from stability_gap.runs.corrections import REVISION
from stability_gap.runs.writer import RunWriter
from stability_gap.training.run import Job

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT / "tests" / "samples"
# Decided apart from the package, so that kernels which fail to load fail their tests.
KERNELS_EXPECTED = sys.platform != "win32" and __cpu_features__["AVX2"] and __cpu_features__["FMA3"]
TINY = (
    "scenario.angles=[0,50]",
    "scenario.steps_per_task=6",
    "model.hidden=[96]",
    "eval.samples=200",
)


SMALL = (
    "data._target_=targets.blobs",
    "scenario.steps_per_task=4",
    "scenario.batch_size=16",
    "threads=1",
)


@cache
def _sweep_loader():
    composer = Composer([])
    return composer, SweepLoader(composer._loader, composer._master)


@cache
def _composed(overrides):
    """Compose as a sweep does, which is several times as fast as `compose`."""
    composer, loader = _sweep_loader()
    words = [quote_path(override, is_sweep=False) for override in overrides]
    return composer._sweep_entry(loader, words).config


def config(*overrides):
    return copy.deepcopy(_composed(overrides))


def mnist(split="test"):
    import torch

    from stability_gap.data.loading import load

    return load(Job(config()).settings.data, split, torch.device("cpu"))


def experiment(*overrides):
    return Job(config(*TINY, *overrides)).prepare()


def small(*overrides):
    """A job on made-up images of 9 by 9, which suits every scenario and model."""
    return Job(config(*SMALL, *overrides))


def trained(experiment):
    from stability_gap.training.single_run import train

    return train(experiment)


def small_run(*overrides):
    return trained(small(*overrides).prepare())


class Killed(BaseException):
    pass


def killed_at(job, last):
    def progress(step):
        if step == last:
            raise Killed

    with pytest.raises(Killed):
        job.run(job.prepare(), progress)


def options(group):
    return sorted(path.stem for path in (ROOT / "conf" / group).glob("*.yaml"))


def curves_of(*tasks, switches):
    """Dense curves from each task's values, which start at its switch."""
    accuracy = np.full((len(tasks[0]), len(tasks)), np.nan)
    for task, (start, values) in enumerate(zip((0, *switches), tasks, strict=True)):
        accuracy[start:, task] = values
    return Curves(np.arange(len(accuracy)), accuracy, tuple(switches))


def fake_run(root, final=90.0, *, overrides=(), seed=0, diverged_at=None, name=None):
    """A stored run of two tasks with the given final accuracy and a gap 10 deep."""
    settings = config(*overrides) | {"seed": seed}
    if name is not None:
        settings["optimizer"]["name"] = name
    old = [final] * 12 + [final - 10] * 5 + [final] * 4
    folder = Path(root) / folder_name(settings)
    folder.mkdir(parents=True)
    curves = curves_of(old, [final] * 11, switches=[10])
    with RunWriter(folder, settings) as writer:
        writer.finish(curves, {"diverged_at": diverged_at, "revision": REVISION})
    return folder


def system_program(name):
    """Return a program's path. Without it the test is skipped, unless SYSTEM_TESTS is set."""
    if not (path := shutil.which(name)):
        assert not os.environ.get("SYSTEM_TESTS"), f"{name} is not on PATH"
        pytest.skip(f"needs {name} on PATH")
    return path


def pdf_text(path, mode="-layout"):
    return subprocess.check_output([system_program("pdftotext"), mode, path, "-"], text=True)


def start_training(folder, *arguments):
    """The real command, in a process group of its own."""
    return subprocess.Popen(
        [sys.executable, "-m", "stability_gap.train", *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )


def wait_until(condition, process=None):
    deadline = time.monotonic() + 240
    while not condition():
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.05)
