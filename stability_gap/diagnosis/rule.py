"""From the arms' curves to shares of the gap, and from those to its cause.

docs/diagnosing.md states the rule. Intervals come from the data orders, which pair the arms.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import special

from stability_gap.metrics.curves import Values
from stability_gap.runs.diagnoses import Estimate

Answer = Literal["yes", "no", "unclear"]
# By precedence. Shorter steps also cure most of the causes before `overshoot`. The head comes after
# it, since it says only where the damage is.
_ARMS_BY_CAUSE = {
    "restart": ("restart_only", "no_restart"),
    "batch_norm": ("rate_0", "old_statistics"),
    "second_moment": ("refreshed",),
    "momentum": ("no_momentum", "emptied"),
    "replay_noise": ("more_old",),
    "overshoot": ("ladder_3", "ladder_10"),
    "head": ("old_head",),
}
# An arm ends on the mean of its last evaluations. They must be a small part of a short arm too, or
# that level is one from its middle, and matching progress there hides the depth that came later.
_MOST_LAST = 5
_LAST_SHARE = 1 / 6


@dataclass(frozen=True)
class ArmCurves:
    """An arm's test scores [orders, evaluations] from the switch on, with higher as better."""

    old: Values
    new: Values
    is_accuracy: bool = False

    @property
    def ceiling(self) -> float:
        """The drop at which training has diverged. Any deeper one counts as this."""
        if self.is_accuracy:
            return self.old[0, 0]
        return 100 * max(abs(self.old[0, 0]), abs(self.new[0, 0]), 1)

    @property
    def drops(self) -> Values:
        return self.drop_to(self.old)

    @property
    def signed_depths(self) -> Values:
        """The metric `depth`, which is negative for an old score that only rises."""
        return self.drops[:, 1:].max(axis=1)

    @property
    def depths(self) -> Values:
        return self.signed_depths.clip(min=0)

    @property
    def gains(self) -> Values:
        """What the new task has gained since the switch."""
        return np.nan_to_num(self.new - self.new[:, :1], nan=-self.ceiling)

    @property
    def final_gains(self) -> Values:
        steps = self.gains.shape[1] - 1
        count = min(math.ceil(_LAST_SHARE * steps), _MOST_LAST)
        return self.gains[:, -count:].mean(axis=1)

    def depths_until(self, gains: Values) -> Values:
        """Return each order's depth until the new task has passed its entry of `gains` for good."""
        is_behind = self.gains <= gains[:, None]
        is_behind_now_or_later = np.logical_or.accumulate(is_behind[:, ::-1], axis=1)[:, ::-1]
        return np.where(is_behind_now_or_later[:, :-1], self.drops[:, 1:], 0).max(axis=1, initial=0)

    def drop_to(self, old_scores: Values) -> Values:
        drops = self.old[:, :1] - old_scores
        return np.nan_to_num(drops, nan=self.ceiling).clip(max=self.ceiling)


def estimate(values: Values) -> Estimate:
    """Return the mean of one value per data order, with Student's 95% interval."""
    mean = float(values.mean())
    quantile = special.stdtrit(len(values) - 1, 0.975)
    margin = float(quantile * values.std(ddof=1) / np.sqrt(len(values)))
    return Estimate(mean=mean, low=mean - margin, high=mean + margin)


def share_of(parts: Values, wholes: Values) -> Estimate:
    """Return the ratio of two means, at most 1, with the interval of the paired residuals."""
    whole = wholes.mean() or np.inf
    ratio = parts.mean() / whole
    found = estimate(ratio + (parts - ratio * wholes) / whole)
    return Estimate(
        mean=min(found["mean"], 1.0), low=min(found["low"], 1.0), high=min(found["high"], 1.0)
    )


def removed_depths(plain: ArmCurves, arm: ArmCurves, tolerance: float) -> Values | None:
    """Return the depth that an arm removes at matched progress, or None if it learns too little.

    A slow arm may have a shallow gap only because it has not got far. So both drops count only up
    to the level on the new task that the slower of the two ends on.
    """
    gain = plain.final_gains.mean()
    if gain <= tolerance:  # There is no progress to match.
        return plain.depths - arm.depths
    if arm.final_gains.mean() < gain / 2:
        return None
    slower = np.minimum(plain.final_gains, arm.final_gains).clip(min=gain / 2)
    levels = slower + gain / 10  # So that jitter around the final level cuts no curve short.
    return plain.depths_until(levels) - arm.depths_until(levels)


def has_gap(gaps: Values, tolerance: float, example: float = 0.0) -> Answer:
    """Say whether the depths beyond the control's are a gap. "No" must rule out the `tolerance`.

    `example` is the weight of one test example. All orders share the test set, so they may agree
    only because a single example lies at a boundary.
    """
    gap = estimate(gaps)
    # One wild order widens the interval. Five that all agree have a chance of 1 in 32.
    all_agree = len(gaps) >= 5 and gaps.min() > tolerance
    is_clear = all_agree or (gap["low"] > 0 and gap["mean"] > tolerance / 3)
    if is_clear and gap["mean"] > 1.5 * example:
        return "yes"
    return "no" if gap["high"] < tolerance else "unclear"


def explains(share: Estimate | None) -> Answer:
    """Say whether a share is most of the gap. One whose interval leaves that open is unclear."""
    if share is None or share["mean"] < 0.25:
        return "no"
    if share["mean"] >= 0.5:
        return "yes" if share["low"] >= 0.25 else "unclear"
    return "no" if share["high"] <= 0.75 else "unclear"


def counts(share: Estimate | None) -> bool:
    """Say whether a share is a clear and sizeable part of the gap."""
    return share is not None and share["mean"] >= 0.25 and share["low"] > 0


def deciding_arms(shares: Mapping[str, Estimate | None]) -> dict[str, str]:
    """Return the arm that decides on each tested cause, in the order of their precedence."""

    def size(name: str) -> float:
        share = shares[name]
        return -np.inf if share is None else share["mean"]

    arms = {}
    for cause, names in _ARMS_BY_CAUSE.items():
        if tested := sorted((name for name in names if name in shares), key=size, reverse=True):
            # Statistics that lag behind long steps can be estimated again too, so both must agree.
            arms[cause] = tested[-1] if cause == "batch_norm" else tested[0]
    return arms


def name_cause(shares: Mapping[str, Estimate | None], follows_path: bool) -> tuple[str, str | None]:
    """Return the main cause or "undecided", and the arm that this rests on, if it is one.

    Args:
        shares: By the arms' names. None is an arm that learns too little to count.
        follows_path: Whether the new gradient leads, and the shortest steps still fall gradually.
    """
    arms = deciding_arms(shares)
    for cause, name in arms.items():
        answer = explains(shares[name])
        if answer != "no":
            return cause if answer == "yes" else "undecided", name
    if follows_path and all(explains(share) == "no" for share in shares.values()):
        return "path", arms["overshoot"]
    return "undecided", None


def other_causes(shares: Mapping[str, Estimate | None], main: str) -> list[str]:
    """Return the causes besides `main` that count."""
    others = [cause for cause, name in deciding_arms(shares).items() if counts(shares[name])]
    # Only the finest rung shows what shorter steps leave.
    if (ladder := shares.get("ladder_10")) and main == "overshoot" and ladder["high"] < 0.75:
        others.append("path")
    return [cause for cause in others if cause != main]
