"""Train one experiment to its end, by way of its checkpoints and its branches' trunk."""

import warnings
from pathlib import Path

import numpy as np
from filelock import FileLock

from stability_gap.errors import RunWarning
from stability_gap.runs.writer import free_paths
from stability_gap.training import checkpoints
from stability_gap.training.build import Experiment, build
from stability_gap.training.checkpoints import Checkpointing
from stability_gap.training.contract import CannotResume
from stability_gap.training.result import TrainingResult
from stability_gap.training.state import OnStep, TrainState, do_nothing
from stability_gap.utils import hardware


def train(
    experiment: Experiment, progress: OnStep | None = None, files: Checkpointing | None = None
) -> TrainingResult:
    """Train to the end. Without `files`, nothing is read from disk or written to it."""
    progress = progress or do_nothing
    with hardware.torch_settings(experiment.training_threads, experiment.device):
        _keep_freed_memory()
        state = _initial_state(experiment)
        resumed_at = None
        if files:
            state = _restore(state, files, files.checkpoint, files.stamp, progress)
            resumed_at = state.step or None
            state = _reach_branch(state, files, progress)
            _train_with_checkpoints(state, experiment.bounds[-1], files, progress)
        state.train(progress=progress)
        result = state.result()
    result.record["resumed_at"] = resumed_at
    return result


def _initial_state(experiment: Experiment) -> TrainState:
    return TrainState(experiment, resumable=bool(experiment.settings.checkpoint_every))


def _train_with_checkpoints(
    state: TrainState, until: int, files: Checkpointing, progress: OnStep
) -> None:
    if every := state.experiment.settings.checkpoint_every:
        first = (state.step // every + 1) * every
        for step in range(first, min(until + 1, state.experiment.bounds[-1]), every):
            state.train(step, progress)
            _save(state, files, files.checkpoint, files.stamp)
    state.train(until, progress)


def _reach_branch(state: TrainState, files: Checkpointing, progress: OnStep) -> TrainState:
    """Return the state where the run's branch begins. The first branch trains it for all."""
    settings = state.experiment.settings
    if not (files.trunk and settings.branch.task):
        return state
    start = state.experiment.bounds[settings.branch.task - 1]
    if state.step >= start:
        return state
    files.trunk.parent.mkdir(exist_ok=True)
    with FileLock(files.trunk.with_suffix(".lock")):
        if not settings.overwrite:
            state = _restore(state, files, files.trunk, files.trunk_stamp, progress)
        if state.step < start:
            _train_with_checkpoints(state, start, files, progress)
            _save(state, files, files.trunk, files.trunk_stamp)
    return state


def _save(state: TrainState, files: Checkpointing, path: Path, stamp: str) -> None:
    made_by = {"invocation": files.invocation, "origin": files.origin.record()}
    content = checkpoints.without_frozen(state.state_dict(), state.experiment.model, files.initial)
    checkpoints.save(path, files.mask.hide(content) | made_by, stamp)


def _restore(
    state: TrainState, files: Checkpointing, path: Path, stamp: str, progress: OnStep
) -> TrainState:
    """Return the state to go on from. An unusable checkpoint is set aside, not lost."""
    if not path.exists():
        return state
    try:
        stored = files.mask.reveal(checkpoints.load(path, stamp, state.experiment))
        if files.invocation not in (None, stored["invocation"]):
            raise CannotResume("overwrite is true, and another command has made it")
        stored_at = path.stat().st_mtime
        is_trunk = path == files.trunk  # Its name holds its origin.
        if not is_trunk and (change := files.origin.change_since(stored["origin"], stored_at)):
            raise CannotResume(change)
    except CannotResume as problem:
        _set_aside(path, problem)
        return state
    try:
        state.load_state_dict(stored)
    except CannotResume as problem:
        _set_aside(path, problem)
        return _initial_state(build(state.experiment.settings))
    progress(state.step)
    return state


def _set_aside(path: Path, problem: CannotResume) -> None:
    warnings.warn(f"cannot resume from {path}: {problem}. Starting anew.", RunWarning, 1)
    (kept,) = free_paths([path.with_name(f"{path.name}.{problem.suffix}")])
    path.rename(kept)


def _keep_freed_memory() -> None:
    """Stop glibc from handing each step's buffers back to the system, only to fault them in again.

    It keeps up to twice the largest mapped block freed so far, if that was below 32 MB.
    """
    np.empty(30_000_000, np.uint8)
