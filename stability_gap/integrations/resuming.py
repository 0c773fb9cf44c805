"""Which recording a fit goes on with: its checkpoint's, the last fit's, or none."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from stability_gap.errors import InputError, RunWarning
from stability_gap.evaluation.testset import TestSet
from stability_gap.integrations.plan import EACH_FIT, Plan
from stability_gap.recording.settings import RecorderSettings
from stability_gap.recording.state import State

CHECKPOINT_KEY = "stability_gap"  # Holds what each callback has saved, by the name of its run.


@dataclass(frozen=True)
class Saved:
    """A callback's recording in a trainer's checkpoint. It began at the trainer's `first_step`."""

    first_step: int
    state: State

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        state = State.from_dict(saved.get("recording"))
        return cls(saved["first_step"], state)


def trainer_steps(state: State) -> int:
    """Return the steps that a trainer has counted, which include those that a scaler skipped."""
    return state.step + sum(state.skipped_updates)


def from_checkpoint(
    saved: Sequence[Saved], step: int, plan: Plan, settings: RecorderSettings, tests: list[TestSet]
) -> Saved | None:
    """Return the recording in a checkpoint of the trainer's `step`, if this run goes on with one.

    The run's own recording must fit. That of another run is branched off from if it fits.
    """

    def obstacle(one: Saved) -> str | None:
        mismatch = one.state.mismatch(settings.evaluation, tests[: len(one.state.starts)])
        return mismatch or _step_mismatch(one, step, plan)

    # A checkpoint also holds what the run was before its trainer's settings were changed.
    if own := [one for one in saved if settings.has_made(one.state)]:
        latest = max(own, key=lambda one: one.state.step)
        if reason := obstacle(latest):
            raise InputError(
                f"The checkpoint's recording cannot go on here: {reason}. For a new recording "
                "from this checkpoint, give the callback another name."
            )
        return latest
    fitting = next((one for one in saved if not obstacle(one)), None)
    if plan.switches is None:  # The switch is meant to be at this checkpoint.
        if fitting and not fitting.state.task_has_ended:
            _warn(fitting, "its name or settings differ, so the baseline is at this checkpoint")
        return None
    if saved and not fitting and plan.switches == EACH_FIT:
        _warn(saved[0], obstacle(saved[0]))
    return fitting


def after_fit(earlier: State, loaded: State | None) -> State | None:
    """Choose between what a callback's last fit left and a checkpoint, with a task per fit."""
    task = len(earlier.starts)
    if not earlier.task_has_ended:  # That fit broke off.
        if loaded or not any(earlier.starts):
            return loaded
        if earlier.step == earlier.starts[-1]:
            return earlier
        raise InputError(
            f"The training of task {task} broke off. Resume it from a checkpoint, or start again "
            "with a new callback."
        )
    if loaded is None or (loaded.step, loaded.starts) == (earlier.step, earlier.starts):
        return earlier
    if len(loaded.starts) < task:
        raise InputError(
            f"Task {task} has ended, but the checkpoint is from task {len(loaded.starts)}. To "
            "go back to it, make a new callback."
        )
    # An earlier checkpoint of the task that has ended, such as its best, starts the next task.
    return replace(loaded, end=loaded.step) if len(loaded.starts) == task else loaded


def _step_mismatch(saved: Saved, step: int, plan: Plan) -> str | None:
    state = saved.state
    recorded = saved.first_step + trainer_steps(state)
    if recorded != step:
        return f"it is from step {recorded}, and the weights are from step {step}"
    if plan.switches == EACH_FIT:
        return None
    offsets = itertools.accumulate(state.skipped_updates, initial=saved.first_step)
    starts = [start + offset for start, offset in zip(state.starts, offsets, strict=False)]
    passed = [start for start in plan.starts(saved.first_step) if start < step]
    due = [start for start in plan.starts(saved.first_step) if start <= step]
    if starts not in (passed, due):  # A switch at this very step may be yet to come.
        return f"its tasks started at the steps {starts}, not {due}"
    return None


def _warn(saved: Saved, reason: str | None) -> None:
    message = f"The checkpoint's recording, {saved.state.run}, does not go on here: {reason}."
    warnings.warn(message, RunWarning, stacklevel=3)
