"""A recording's state inside a user's checkpoint. docs/format.md describes it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from stability_gap.errors import InputError

STATE_VERSION = 1


class State(TypedDict):
    """Plain values, so that JSON and `torch.load(weights_only=True)` both take them."""

    format_version: int
    run: str  # The name of the run's folder.
    eval: dict[str, Any]  # How it was evaluated, as in its config.
    tests: list[list[float]]  # Each task's `TestSet.fingerprint`.
    step: int
    starts: list[int]
    end: int | None  # Of the current task, if announced.
    rows: dict[Any, list[float | None]]  # By step, which JSON turns into text.
    skipped: dict[Any, list[float | None]]  # The same for steps that count if the task ends soon.
    diverged_at: int | None
    wall_time_s: float
    evaluation_time_s: float


def check_state(state: Any) -> None:
    """Raise `InputError` unless this release can read `state`."""
    version = state.get("format_version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > STATE_VERSION:
        raise InputError(f"The saved recording has format {version}. Upgrade stability-gap.")
    if version is None or not State.__required_keys__ <= state.keys():
        raise InputError("This is not the state of a recording, or it is damaged.")


def why_unlike(
    state: State, evaluation: Mapping[str, Any], tests: Sequence[list[float]]
) -> str | None:
    """Say why a recording with these settings and fingerprints cannot go on from `state`."""
    if state["eval"] != evaluation:
        return f"it was evaluated with {state['eval']}, not {evaluation}"
    if len(state["tests"]) != len(tests):
        return f"it had begun {len(state['tests'])} tasks, not {len(tests)}"
    for task, (saved, given) in enumerate(zip(state["tests"], tests, strict=True), 1):
        if not all(map(math.isclose, saved, given)):
            return f"task {task} had other test data"
    return None
