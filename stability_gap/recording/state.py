"""All that a recording has measured so far. docs/format.md describes its saved form."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np

from stability_gap.errors import InputError
from stability_gap.evaluation.testset import Fingerprint, TestSet, are_alike
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.scores import Score
from stability_gap.runs.migrations import migrate_recording_state

STATE_VERSION = 2
Row = list[float | None]  # The first tasks' values. None stands for one that is not finite.


@dataclass
class State:
    """Plain values, so that JSON and `torch.load(weights_only=True)` both take them."""

    run: str  # The name of the run's folder.
    eval: dict[str, Any]  # How the run is evaluated, as in its config.
    trainer: dict[str, Any]  # The trainer's settings that are part of the run's name.
    step: int = 0
    end: int | None = None  # The step at which the current task ends, if that is known.
    # These five have an entry for each task that has started.
    starts: list[int] = field(default_factory=list)
    names: list[str | None] = field(default_factory=list)
    tests: list[Fingerprint] = field(default_factory=list)
    keys: list[str | None] = field(default_factory=list)  # Of its score, if `evaluate` gives it.
    skipped_updates: list[int] = field(default_factory=list)  # By a gradient scaler.
    rows: dict[int, Row] = field(default_factory=dict)  # The curves, by step.
    skipped: dict[int, Row] = field(default_factory=dict)  # Rows that count if the task ends soon.
    diverged_at: int | None = None
    wall_time_s: float = 0.0
    evaluation_time_s: float = 0.0

    def to_dict(self) -> dict[str, Any]:
        """Return the saved form. It shares `rows`, since a callback asks for it at every step."""
        copies = {key: copy.copy(value) for key, value in vars(self).items() if key != "rows"}
        return {"format_version": STATE_VERSION, **copies, "rows": self.rows}

    @classmethod
    def from_dict(cls, saved: Any) -> Self:
        """Read the saved form of this or an earlier release, or raise `InputError`."""
        version = saved.get("format_version") if isinstance(saved, Mapping) else None
        if isinstance(version, int) and version > STATE_VERSION:
            raise InputError(f"The saved recording has format {version}. Upgrade stability-gap.")
        if version == 1:
            saved = migrate_recording_state(saved)
        keys = [attribute.name for attribute in fields(cls)]
        if version is None or not all(key in saved for key in keys):
            raise InputError("This is not the state of a recording, or it is damaged.")
        state = cls(**{key: copy.copy(saved[key]) for key in keys})
        # JSON turns the steps into text, and shared rows may have grown since they were saved.
        rows = {int(step): row[: len(state.starts)] for step, row in state.rows.items()}
        state.rows = {step: row for step, row in rows.items() if step <= state.step}
        state.skipped = {int(step): row for step, row in state.skipped.items()}
        return state

    @property
    def task_has_ended(self) -> bool:
        return self.end is not None and self.step >= self.end

    @property
    def is_evaluated(self) -> bool:
        """Whether this step has a value for every task. `new_every` may leave out the last."""
        return len(self.rows.get(self.step, [])) == len(self.starts)

    def curves(self, score: Score, end: int) -> Curves:
        """Return the curves up to step `end`, without a task that has had no update by then."""
        if not end:
            raise InputError("Nothing was recorded. Call step() after each optimizer step.")
        starts = [start for start in self.starts if start < end]
        steps = sorted({*self.rows, end})
        values = np.full((len(steps), len(starts)), np.nan)
        for index, step in enumerate(steps):
            row = self.rows.get(step, [])[: len(starts)]
            values[index, : len(row)] = np.array(row, float)
        names = tuple(self.names[: len(starts)])
        return Curves(np.array(steps), values, tuple(starts[1:]), score, names)

    def mismatch(self, evaluation: Mapping[str, Any], tests: Sequence[TestSet]) -> str | None:
        """Say why a recording with these settings and tests cannot go on from here, if so."""
        if self.eval != evaluation:
            return f"it was evaluated with {self.eval}, not {evaluation}"
        if len(self.tests) != len(tests):
            return f"it had begun {len(self.tests)} tasks, not {len(tests)}"
        keys = [test.key for test in tests]
        if self.keys != keys:
            return f"its scores from evaluate were {self.keys}, not {keys}"
        for task, (saved, given) in enumerate(zip(self.tests, tests, strict=True), 1):
            if not are_alike(saved, given.fingerprint):
                return f"task {task} had other test data"
        return None
