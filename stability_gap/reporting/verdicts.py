"""Each window's verdict in plain words."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from numpy.typing import ArrayLike

from stability_gap.metrics.arrays import checked_curves
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.definitions import decimals
from stability_gap.metrics.scores import Score
from stability_gap.metrics.verdicts import FALLS, Verdict, judge
from stability_gap.metrics.windows import SPAN

MOST_WINDOWS = 10  # Those of five tasks. Beyond that, each switch is told by its worst window.
KIND_WORDS = {
    "no gap": "no gap",
    "recovered": "a gap that closed",
    "partly recovered": "a gap that closed in part",
    "forgetting": "lasting forgetting, with no clear recovery",
    "too few": "too few evaluations to tell",
    "broken": "no verdict",
}


def verdicts(
    values: ArrayLike,
    switches: Sequence[int],
    *,
    steps: ArrayLike | None = None,
    score: str | Score = "accuracy",
    unit: str | None = None,
    variant: str = "equations",
) -> list[dict[str, Any]]:
    """Say whether each old task has a gap beyond jitter during each later one, and how it ends.

    Args:
        values: The curves, of shape [evaluations, tasks], as for `gap_metrics`.
        switches: The steps at which the second and each later task start.
        steps: The step of each row. By default 0, 1, 2, ...
        score: "accuracy", "loss", "perplexity" or a `Score`.
        unit: "percent" vouches for accuracies that look like a loss or like fractions.
        variant: "equations" or "thesis".

    Returns:
        A dict per window: `task`, `during`, `switch`, `kind`, `depth`, `threshold`,
        `recovery_step`, `lasting`, `lasting_threshold`, `spacing`, and the verdict in words as
        `text`. docs/verdicts.md defines them.

    Example:
        >>> old = [90] * 21 + [70] + [90] * 19
        >>> (verdict,) = verdicts(np.column_stack([old, [80] * 41]), switches=[20])
        >>> verdict["kind"], verdict["depth"]
        ('recovered', 20.0)
    """
    return verdict_records(checked_curves(values, switches, steps, unit, score), variant)


def verdict_records(
    curves: Curves, variant: str = "equations", diverged_at: int | None = None
) -> list[dict[str, Any]]:
    """Return a dict per window, with its facts and its `text`."""
    return [
        asdict(verdict) | {"text": verdict_text(verdict, curves)}
        for verdict in judge(curves, variant, diverged_at)
    ]


def describe(curves: Curves, diverged_at: int | None = None) -> list[str]:
    """Return the verdict on each window or, if there are very many, on each switch's worst."""
    judged = judge(curves, diverged_at=diverged_at)
    if len(judged) <= MOST_WINDOWS:
        return [verdict_text(verdict, curves) for verdict in judged]
    texts = []
    for during in sorted({verdict.during for verdict in judged}):
        group = [verdict for verdict in judged if verdict.during == during]
        text = verdict_text(max(group, key=severity), curves)
        if len(group) > 1:
            fallen = sum(verdict.kind in FALLS for verdict in group)
            text += f" It is the worst of {len(group)} old tasks ({fallen} beyond jitter)."
        texts.append(text)
    return texts


def severity(verdict: Verdict) -> tuple[bool, bool, bool, float]:
    kind = verdict.kind
    return kind == "broken", kind in FALLS, kind == "too few", verdict.depth


def verdict_text(verdict: Verdict, curves: Curves) -> str:
    return f"Task {verdict.task} during task {verdict.during}: {_finding(verdict, curves)}"


def _finding(verdict: Verdict, curves: Curves) -> str:
    if verdict.kind == "broken":
        why = "Training diverged or the values break off before that task ends."
        return f"{KIND_WORDS['broken']}. {why}"

    score, digits = curves.score, decimals("depth", curves.score, curves.magnitude)

    def amount(value: float) -> str:
        return f"{value:z.{digits}f} {score.difference_unit}".rstrip()

    fell, lower = ("fell", "lower") if score.higher_is_better else ("rose", "higher")
    change = f"Its {score.name} {fell} by {amount(verdict.depth)}"
    if math.isnan(verdict.threshold):
        unknown = "too few evaluations to tell whether there is a gap."
        return f"{unknown} {change}, and its jitter is unknown." if verdict.depth > 0 else unknown
    change += f" (jitter and drift explain up to {verdict.threshold:.{digits}f})"
    if verdict.kind not in FALLS and verdict.depth <= 0:
        change = f"Its {score.name} was never {lower} than before"
    if verdict.recovery_step is not None:
        time = verdict.recovery_step - verdict.switch
        change += f" and was back {time} steps after the switch; no clear forgetting lasts"
    elif verdict.lasting > verdict.lasting_threshold:
        change += f" and ends {amount(verdict.lasting)} {lower} than before the switch"
    if verdict.spacing is not None and verdict.spacing > SPAN:
        change += f". Evaluations {verdict.spacing} steps apart can miss a brief gap"
    return f"{KIND_WORDS[verdict.kind]}. {change}."
