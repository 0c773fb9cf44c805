"""`stability_gap.run`: one run from Python."""

import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from stability_gap.analysis.frames import load_curves
from stability_gap.config.composer import compose
from stability_gap.errors import InputError, RunWarning
from stability_gap.evaluation.evaluator import Evaluator
from stability_gap.metrics.scores import ACCURACY
from stability_gap.reporting.brief import summarise_briefly
from stability_gap.reporting.guard import describe_guard
from stability_gap.reporting.summary import summarise
from stability_gap.reporting.verdicts import verdict_records
from stability_gap.runs import store
from stability_gap.runs.measuring import measure_run, sampling_of
from stability_gap.training.build import Experiment
from stability_gap.training.progress import run_with_progress
from stability_gap.training.run import Job
from stability_gap.training.single_run import train
from stability_gap.utils.hardware import torch_settings
from stability_gap.utils.isolation import preserve_rng_state

# Hydra's config store and torch's random state are global, so threads take turns.
_ONE_AT_A_TIME = threading.RLock()


class RunResult:
    """A finished run, as `stability_gap.run` returns it.

    Attributes:
        folder: The absolute path of the run's files.
        metrics: Every metric, `depth` first, with the counts of windows and the noise floors.
        verdicts: A dict per window, as `stability_gap.verdicts` gives; `text` says it in words.
        diverged: Whether training broke down, so that the metrics describe a broken network.
        trained: False if the run had finished before, and was only read.
        curves: A data frame with a row per evaluation, as `load_curves` gives.
        model: The network whose scores the curves end on, in eval mode.
    """

    def __init__(self, job: Job, stored: store.Run) -> None:
        self._job = job
        self._stored = stored
        self.folder: Path = stored.folder
        self.metrics: dict[str, float] = measure_run(stored).record
        self.verdicts: list[dict[str, Any]] = verdict_records(
            stored.curves, diverged_at=stored.record["diverged_at"]
        )
        self.diverged: bool = stored.diverged
        self.trained: bool = job.result is not None
        with warnings.catch_warnings(action="ignore", category=RunWarning):
            self.curves: pd.DataFrame = load_curves(stored.folder)

    def __repr__(self) -> str:
        return f"RunResult(folder={str(self.folder)!r}, metrics={self.metrics})"

    def summary(self, brief: bool = True, tolerance: float | None = None) -> str:
        """Describe the run as the command does.

        Args:
            brief: Whether to give only the verdict and the main metrics. `False` is `--details`.
            tolerance: The depth in points that "no gap" must rule out. By default 3.

        Returns:
            The verdict and a table of the metrics, as text.

        Example:
            print(result.summary(tolerance=1))
        """
        record = self._stored.record
        curves = self._stored.curves
        write = summarise_briefly if brief else summarise
        text = write(curves, sampling_of(record, curves.tasks), record["diverged_at"], tolerance)
        if guard := record.get("guard"):
            return f"{text}\n\n{describe_guard(guard, curves.score)}"
        return text

    @cached_property
    def model(self) -> nn.Module:
        """If the run was only read, this loads its weights.pt, or else trains it in memory."""
        if self._job.result is not None:
            return self._job.result.model.eval()
        with _isolated(), _job(self._job.config, self._job.base) as job:
            experiment = job.prepare()
            if change := job.change_since(self._stored):
                raise InputError(f"The model of {self.folder} cannot be made again, as {change}.")
            if _load_stored_weights(experiment, self._stored):
                return experiment.model.eval()
            result = train(job.prepare())
        if result.record["weights_sha256"] != self._stored.record.get("weights_sha256"):
            message = (
                f"The model was trained again, to other weights than the run in {self.folder} "
                "had: the code, the machine or the threads differ. Pass 'overwrite=true' for "
                "curves that describe it."
            )
            warnings.warn(message, RunWarning, stacklevel=3)
        return result.model.eval()


def run(
    *overrides: str, config_dir: str | os.PathLike[str] | None = None, progress: bool = True
) -> RunResult:
    """Train and store one run, or read it if the same code and data have made it before.

    The caller's random states, torch settings and Hydra application are left as they were.

    Args:
        *overrides: Settings as on the command line of `stability-gap train`, one per argument.
        config_dir: A folder with config groups of your own, as for `--config-dir`.
        progress: Whether to show a progress bar.

    Returns:
        The run's metrics, curves, model and folder.

    Raises:
        InputError: A setting or a file cannot be used, or the settings are a sweep.

    Example:
        >>> result = stability_gap.run("optimizer=adam", "seed=1")
        >>> result.metrics["depth"], result.curves.head(), result.model
    """
    if not all(isinstance(override, str) for override in overrides):
        raise InputError("Give each override as text, as in run('optimizer=adam', 'seed=1').")
    folder = Path(config_dir) if config_dir else None
    with _isolated(), _job(compose(overrides, folder), Path.cwd()) as job:
        stored = job.finished() or run_with_progress(job, job.prepare(), progress)
        result = RunResult(job, stored)
    if stored.diverged:
        step = stored.record["diverged_at"]
        warnings.warn(f"The run in {stored.folder} diverged at step {step}.", RunWarning, 2)
    return result


def _load_stored_weights(experiment: Experiment, stored: store.Run) -> bool:
    """Load weights.pt, and say whether the model then has the scores that the curves end on.

    A user's own code may have changed the model in ways that no state dict holds.
    """
    if not (stored.folder / store.WEIGHTS).exists():
        return False
    state = torch.load(stored.folder / store.WEIGHTS, "cpu", weights_only=True)
    try:
        experiment.model.load_state_dict(state)
    except RuntimeError:
        return False
    schedule = experiment.schedule
    seed = experiment.settings.seed
    step = experiment.bounds[-1]
    evaluator = Evaluator(experiment.model, experiment.engine)
    with torch_settings(experiment.training_threads, experiment.device):
        scores = [evaluation.value for evaluation in evaluator.evaluate(schedule.picks(seed, step))]
    if stored.curves.score != ACCURACY:
        return np.allclose(stored.curves.values[-1], scores, rtol=1e-3)
    images_off = abs(stored.curves.values[-1] - scores) / 100 * schedule.samples
    return bool((images_off < 1.5).all())  # Another CPU may tip one image over.


@contextmanager
def _job(config: Mapping[str, Any], base: Path) -> Iterator[Job]:
    """Yield a job on the code as it is now. What that does to a notebook's variables is no edit."""
    job = Job(config, base)
    live = job.origin.code.live
    try:
        yield job
    finally:
        if live:
            live.ignore_changes_by_run()


@contextmanager
def _isolated() -> Iterator[None]:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with _ONE_AT_A_TIME, preserve_rng_state(torch.device("cuda", gpu) for gpu in gpus):
        yield
