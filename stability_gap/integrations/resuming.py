"""Which recording a fit goes on with: its checkpoint's, the last fit's, or none."""

import warnings
from collections.abc import Sequence
from typing import Any, TypedDict

from stability_gap.errors import InputError, RunWarning
from stability_gap.evaluation.testset import TestSet
from stability_gap.integrations.plan import Clock, Plan
from stability_gap.recording.saved import State, mismatch, read_state
from stability_gap.recording.settings import RecorderSettings

CHECKPOINT_KEY = "stability_gap"  # Holds each callback's `Saved`, by the name of its run.


class Saved(TypedDict):
    """What a callback keeps in its trainer's checkpoint."""

    first_step: int  # The trainer's step at the recording's step 0.
    skipped_steps: list[int]  # The trainer's steps whose updates a gradient scaler skipped.
    recording: State


def read_saved(saved: Any) -> Saved:
    """Return what a checkpoint holds in today's format, or raise `InputError`."""
    return Saved(
        recording=read_state(saved.get("recording")),
        first_step=saved["first_step"],
        skipped_steps=saved.get("skipped_steps", []),
    )


def clock_of(saved: Saved) -> Clock:
    return Clock(saved["first_step"], tuple(saved["skipped_steps"]))


def ended(state: State) -> State:
    """Return `state` with its task marked as over."""
    return {**state, "end": state["step"]}


def has_ended(state: State) -> bool:
    return state["end"] is not None and state["step"] >= state["end"]


def from_checkpoint(
    saved: Sequence[Saved],
    step: int,
    plan: Plan,
    settings: RecorderSettings,
    tests: Sequence[TestSet],
) -> Saved | None:
    """Return the recording in a checkpoint of the trainer's `step`, if this run goes on with one.

    The run's own recording must fit. That of another run is branched off from if it fits.
    """
    found = [
        (one, _why_not_resumable(one, step, plan, settings, tests))
        for one in map(read_saved, saved)
    ]
    # A checkpoint also holds what the run was before its trainer's settings were changed.
    own = [(one, reason) for one, reason in found if settings.has_made(one["recording"])]
    if own:
        latest, reason = max(own, key=lambda pair: pair[0]["recording"]["step"])
        if reason:
            raise InputError(
                f"The checkpoint's recording cannot go on here: {reason}. For a new recording "
                "from this checkpoint, give the callback another name."
            )
        return latest
    fitting = [one for one, reason in found if not reason]
    if not plan.each_fit and plan.switches is None:  # The switch is meant to be at this checkpoint.
        if fitting and not has_ended(fitting[0]["recording"]):
            _warn(fitting[0], "its name or settings differ, so the baseline is at this checkpoint")
        return None
    if found and not fitting and plan.each_fit:
        _warn(*found[0])
    return fitting[0] if fitting else None


def _warn(saved: Saved, reason: str | None) -> None:
    run = saved["recording"]["run"]
    message = f"The checkpoint's recording, {run}, does not go on here: {reason}."
    warnings.warn(message, RunWarning, stacklevel=3)


def _why_not_resumable(
    saved: Saved, step: int, plan: Plan, settings: RecorderSettings, tests: Sequence[TestSet]
) -> str | None:
    state = saved["recording"]
    reason = mismatch(state, settings.evaluation, tests[: len(state["starts"])])
    return reason or _step_mismatch(saved, step, plan)


def after_fit(earlier: State, loaded: State | None) -> State | None:
    """Choose between what a callback's last fit left and a checkpoint, with a task per fit."""
    task = len(earlier["starts"])
    if not has_ended(earlier):  # That fit broke off.
        if loaded or not any(earlier["starts"]):
            return loaded
        if earlier["step"] == earlier["starts"][-1]:
            return earlier
        raise InputError(
            f"The training of task {task} broke off. Resume it from a checkpoint, or start again "
            "with a new callback."
        )
    if loaded is None or (loaded["step"], loaded["starts"]) == (earlier["step"], earlier["starts"]):
        return earlier
    if len(loaded["starts"]) < task:
        raise InputError(
            f"Task {task} has ended, but the checkpoint is from task {len(loaded['starts'])}. To "
            "go back to it, make a new callback."
        )
    # An earlier checkpoint of the task that has ended, such as its best, starts the next task.
    return ended(loaded) if len(loaded["starts"]) == task else loaded


def _step_mismatch(saved: Saved, step: int, plan: Plan) -> str | None:
    state = saved["recording"]
    if (recorded := clock_of(saved).trainer_step(state["step"])) != step:
        return f"it is from step {recorded}, and the weights are from step {step}"
    if plan.each_fit:
        return None
    starts = plan.starts(clock_of(saved))
    passed = [start for start in starts if start < state["step"]]
    due = [start for start in starts if start <= state["step"]]
    if state["starts"] not in (passed, due):  # A switch at this very step may be yet to come.
        return f"its tasks started at the steps {state['starts']}, not {due}"
    return None
