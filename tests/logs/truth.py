"""A made-up run whose accuracy is known after every update, and checks against it."""

from pathlib import Path

import numpy as np
import pandas as pd

import stability_gap
from stability_gap.logs.assemble import read_runs
from stability_gap.logs.series import Choices
from stability_gap.metrics.scores import LOSS

TASKS, LENGTH = 3, 12
SWITCHES = (12, 24)
FLAG = ("--switches", "12,24")


def _accuracy(updates, task):
    """Whole percent. No two neighbours are equal, so that a shift by one step shows."""
    phase, since = (updates - 1) // LENGTH, (updates - 1) % LENGTH
    if phase < task:
        return 10 + updates % 3
    if phase == task:
        return min(35 + 12 * since, 80 + since) - task
    return [82, 70, 74, 79, 83, 86, 88, 89, 92, 93, 94, 95][since] - task - phase


TRUTH = np.array(
    [[_accuracy(k, t) for t in range(TASKS)] for k in range(TASKS * LENGTH + 1)], float
)
LOSSES = (100 - TRUTH) / 20
EXPECTED = stability_gap.gap_metrics(TRUTH, SWITCHES)


def frame(names=("task_1", "task_2", "task_3"), seen_only=False):
    """The run as a wide table from step 0. `seen_only` starts each curve at its switch."""
    table = TRUTH.copy()
    if seen_only:
        table[:12, 1] = table[:24, 2] = np.nan
    return pd.DataFrame({"step": range(len(table))} | dict(zip(names, table.T, strict=False)))


def save(content, name="log.csv"):
    """Write a frame or a text into the current folder."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content if isinstance(content, str) else content.to_csv(index=False))
    return name


def is_true(result):
    found = {key: np.nan if result[key] is None else result[key] for key in EXPECTED}
    return np.allclose(list(found.values()), list(EXPECTED.values()), atol=1e-9, equal_nan=True)


def read(*paths, **flags):
    (run,) = read_runs([Path(path) for path in paths], Choices(**flags))
    return run


def true_steps(run):
    """Check that each value sits at the update that it belongs to, and return task 1's steps."""
    curves = run.curves
    known = ~np.isnan(curves.values)
    truth = (LOSSES if curves.score == LOSS else TRUTH)[curves.steps, : curves.tasks]
    np.testing.assert_allclose(
        curves.values[known], truth[known], atol=1e-6 if curves.score == LOSS else 1e-9
    )
    return curves.steps[known[:, 0]].tolist()
