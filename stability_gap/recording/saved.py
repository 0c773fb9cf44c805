"""A recording's state inside a user's checkpoint. docs/format.md describes it."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, cast

from stability_gap.errors import InputError
from stability_gap.evaluation.testset import Fingerprint, TestSet, are_alike
from stability_gap.runs.migrations import migrate_recording_state

STATE_VERSION = 2


class State(TypedDict):
    """Plain values, so that JSON and `torch.load(weights_only=True)` both take them."""

    format_version: int
    run: str  # The name of the run's folder.
    eval: dict[str, Any]  # How it was evaluated, as in its config.
    trainer: dict[str, Any]  # The trainer's settings that are part of the run's name.
    tests: list[Fingerprint]
    names: list[str | None]
    keys: list[str | None]  # Of each task's score among those that `evaluate` returns.
    step: int
    starts: list[int]
    skipped_updates: list[int]  # By task, how many a gradient scaler skipped.
    end: int | None  # Of the current task, if announced.
    rows: dict[Any, list[float | None]]  # By step, which JSON turns into text.
    skipped: dict[Any, list[float | None]]  # The same for steps that count if the task ends soon.
    diverged_at: int | None
    wall_time_s: float
    evaluation_time_s: float


def read_state(state: Any) -> State:
    """Return a saved state in today's format, or raise `InputError`."""
    version = state.get("format_version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > STATE_VERSION:
        raise InputError(f"The saved recording has format {version}. Upgrade stability-gap.")
    if version == 1:
        state = migrate_recording_state(state)
    if version is None or not State.__required_keys__ <= state.keys():
        raise InputError("This is not the state of a recording, or it is damaged.")
    return cast(State, state)


def mismatch(
    state: State,
    evaluation: Mapping[str, Any],
    tests: Sequence[TestSet],
) -> str | None:
    """Say why a recording with these settings and tests cannot go on from `state`."""
    if state["eval"] != evaluation:
        return f"it was evaluated with {state['eval']}, not {evaluation}"
    if len(state["tests"]) != len(tests):
        return f"it had begun {len(state['tests'])} tasks, not {len(tests)}"
    if state["keys"] != (keys := [test.key for test in tests]):
        return f"its scores from evaluate were {state['keys']}, not {keys}"
    for task, (saved, given) in enumerate(zip(state["tests"], tests, strict=True), 1):
        if not are_alike(saved, given.fingerprint):
            return f"task {task} had other test data"
    return None
