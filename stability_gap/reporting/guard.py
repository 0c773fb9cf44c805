"""What a guard has done, as it is stored under `guard` in `run.json`, and in words."""

import textwrap
from typing import TypedDict

from stability_gap.metrics.definitions import decimals
from stability_gap.metrics.scores import Score
from stability_gap.reporting.brief import WIDTH

# Learning has stalled when less than this share of so many updates in a row is kept.
STALL_SHARE = 0.15
STALL_UPDATES = 50


class GuardRecord(TypedDict):
    """docs/guard.md describes each key."""

    budget: float
    largest_drop: float
    updates: int
    steered: int
    shortened: int
    undone: int
    kept: float
    stalled_at: int | None
    seconds: float


def describe_guard(record: GuardRecord, score: Score) -> str:
    """Say what the guard has kept the probes to, what it has undone, and what that cost."""
    digits = decimals("depth", score)
    drop = f"{record['largest_drop']:.{digits}f}"
    budget = f"{record['budget']:.{digits}f} {score.difference_unit}".strip()
    text = (
        f"The guard kept the probes' drop to {drop}, for a budget of "
        f"{budget}. Of {record['updates']} updates, it undid {record['undone']}, shortened "
        f"{record['shortened']} and steered {record['steered']}. That cost "
        f"{1 - record['kept']:.0%} of the updates' length, and {record['seconds']:.1f} s."
    )
    if record["stalled_at"] is not None:
        text += f" {describe_stall(record['stalled_at'])}"
    elif record["kept"] < STALL_SHARE:  # In fewer updates than show a stall.
        text += f" The budget keeps the new task from being learnt. {_ADVICE}"
    return textwrap.fill(text, WIDTH)


def describe_stall(step: int) -> str:
    return (
        f"The budget keeps the new task from being learnt: of the {STALL_UPDATES} updates up to "
        f"step {step}, the guard kept less than {STALL_SHARE:.0%}. {_ADVICE}"
    )


_ADVICE = "Raise the budget, or replay more old examples."
