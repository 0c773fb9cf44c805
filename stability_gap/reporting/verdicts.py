"""The verdicts on a run and on each of its windows, in plain words."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from stability_gap.metrics.arrays import checked_control, checked_curves
from stability_gap.metrics.curves import Curves, window_name
from stability_gap.metrics.definitions import decimals
from stability_gap.metrics.scores import Score
from stability_gap.metrics.verdicts import FALLS, FEWEST, Finding, Verdict, conclude, judge
from stability_gap.metrics.windows import SPAN
from stability_gap.reporting.meanings import format_bound, format_change
from stability_gap.runs.measuring import control_curves
from stability_gap.runs.store import read_run

MOST_WINDOWS = 10  # Those of five tasks. Beyond that, each switch is told by its worst window.
_AGAINST = " against the control"
KIND_WORDS = {
    "no gap": "no gap",
    "recovered": "a gap that closed",
    "partly recovered": "a gap that closed in part",
    "forgetting": "lasting forgetting, with no clear recovery",
    "undecided": "undecided",
    "too few": "too few evaluations to tell",
    "broken": "no verdict",
}
FINDING_WORDS: dict[Finding, str] = {
    "gap and forgetting": "a stability gap and lasting forgetting",
    "gap": "a stability gap",
    "forgetting": "lasting forgetting",
    "worse": "worse, cause unknown without a control",
    "broken": "undecided, since the curves break off",
    "too few": "too few evaluations to tell",
    "undecided": "undecided",
    "no gap": "no gap",
}


def verdicts(
    values: ArrayLike,
    switches: Sequence[int],
    *,
    steps: ArrayLike | None = None,
    score: str | Score = "accuracy",
    unit: str | None = None,
    variant: str = "equations",
    tolerance: float | None = None,
    control: ArrayLike | None = None,
) -> list[dict[str, Any]]:
    """Say whether each old task has a gap beyond jitter during each later one, and how it ends.

    Args:
        values: The curves, of shape [evaluations, tasks], as for `gap_metrics`.
        switches: The steps at which the second and each later task start.
        steps: The step of each row. By default 0, 1, 2, ...
        score: "accuracy", "loss", "perplexity" or a `Score`.
        unit: "percent" vouches for accuracies that look like a loss or like fractions.
        variant: "equations" or "thesis".
        tolerance: The depth that "no gap" must rule out, in the score's unit. By default 3 points
            of an accuracy, and 5% of the baseline of any other score.
        control: The curves of the same training without the new data, with the rows of `values`
            and a column for each old task. The verdict is then on the paired difference.

    Returns:
        A dict per window, with its `kind`, `depth` and `threshold`, and the verdict in words as
        `text`. docs/verdicts.md defines all keys. The rule aims at false alarms in at most 5% of
        runs, and docs/results/reliability.md has the measured rates.

    Example:
        >>> old = [90] * 21 + [70] + [90] * 19
        >>> (verdict,) = verdicts(np.column_stack([old, [80] * 41]), switches=[20])
        >>> verdict["kind"], verdict["depth"]
        ('recovered', 20.0)
    """
    curves = checked_curves(values, switches, steps, unit, score)
    other = None if control is None else checked_control(control, curves, unit)
    return verdict_records(curves, variant, None, tolerance, other)


def load_verdicts(
    folder: str | os.PathLike[str],
    *,
    control: str | os.PathLike[str] | None = None,
    variant: str = "equations",
    tolerance: float | None = None,
) -> list[dict[str, Any]]:
    """Give the verdicts of one stored run: trained, recorded, or stored from a log.

    Args:
        folder: The run's folder.
        control: The folder of the same training without the new data, with the same steps, score
            and old test sets. The verdict is then on the paired difference.
        variant: "equations" or "thesis".
        tolerance: The depth that "no gap" must rule out, as for `verdicts`.

    Returns:
        A dict per window, as `verdicts` gives.

    Example:
        result = stability_gap.run("optimizer=adam")
        control = stability_gap.run("optimizer=adam", "scenario.control=true")
        print(load_verdicts(result.folder, control=control.folder)[0]["text"])
    """
    run = read_run(Path(folder).expanduser())
    other = None if control is None else control_curves(run, read_run(Path(control).expanduser()))
    return verdict_records(run.curves, variant, run.record["diverged_at"], tolerance, other)


def verdict_records(
    curves: Curves,
    variant: str = "equations",
    diverged_at: int | None = None,
    tolerance: float | None = None,
    control: Curves | None = None,
) -> list[dict[str, Any]]:
    """Return a dict per window, with its facts, its `text` and the whole run's `finding`."""
    judged = judge(curves, variant, diverged_at, tolerance, control)
    finding = conclude(judged)
    return [
        vars(verdict)
        | {
            "task_name": curves.names[verdict.task - 1],
            "during_name": curves.names[verdict.during - 1],
            "finding": finding,
            "text": verdict_text(verdict, curves),
        }
        for verdict in judged
    ]


def paired_words(words: str) -> str:
    """Reword a kind or a finding for a control: a run that stays behind may forget nothing."""
    return words.replace("lasting forgetting", "a lasting shortfall")


def headline(judged: Sequence[Verdict], curves: Curves) -> str:
    """Say in one line what a run's verdicts come to."""
    finding = conclude(judged)
    if finding is None:
        return "Verdict: no old task was evaluated after a switch, so there is no gap to measure."
    words = FINDING_WORDS[finding]
    if finding == "no gap":
        words += f" deeper than {_ruled_out(max(v.threshold for v in judged), curves)}"
    if judged[0].against_control:
        words = paired_words(words)
    if curves.plan.stops_early:
        words += ", up to the run's early stop"
    return f"Verdict{_AGAINST * judged[0].against_control}: {words}."


def describe(judged: Sequence[Verdict], curves: Curves) -> list[str]:
    """Return the verdict on each window or, if there are very many, on each switch's worst."""
    if len(judged) <= MOST_WINDOWS:
        return [verdict_text(verdict, curves) for verdict in judged]
    by_switch = defaultdict(list)
    for verdict in judged:
        by_switch[verdict.during].append(verdict)
    texts = []
    for _, group in sorted(by_switch.items()):
        text = verdict_text(max(group, key=severity), curves)
        if len(group) > 1:
            fallen = sum(verdict.kind in FALLS for verdict in group)
            text += f" It is the worst of {len(group)} tasks ({fallen} beyond jitter)."
        texts.append(text)
    return texts


def severity(verdict: Verdict) -> tuple[int, float]:
    """Order verdicts as a run's findings are ordered, and then by depth."""
    finding = "gap" if verdict.kind in FALLS else conclude([verdict])
    return -list(FINDING_WORDS).index(finding or "no gap"), verdict.depth


def verdict_text(verdict: Verdict, curves: Curves, with_sizes: bool = True) -> str:
    words = FINDING_WORDS["worse"] if verdict.steady else KIND_WORDS[verdict.kind]
    if verdict.kind == "no gap" and with_sizes:
        words += f" deeper than {_ruled_out(verdict.threshold, curves)}"
    name = window_name(curves.names, verdict.task, verdict.during)
    if verdict.against_control:
        name += _AGAINST
        words = paired_words(words)
    change = _change(verdict, curves) if with_sizes or verdict.kind == "broken" else ""
    sentences = [f"{name}: {words}", change, _advice(verdict, curves)]
    return ". ".join(filter(None, sentences)) + "."


def _change(verdict: Verdict, curves: Curves) -> str:
    """Say how far the score fell, and how it ends."""
    if verdict.kind == "broken":
        return "Training diverged or the values break off before that task ends"
    if math.isnan(verdict.depth):
        return ""
    score = curves.score
    fell, lower = ("fell", "lower") if score.higher_is_better else ("rose", "higher")
    subject = f"Its {score.name}"
    chance = "jitter and drift explain"
    if verdict.against_control:
        subject += " less the control's"
        chance = "jitter explains"
    if verdict.depth <= 0:
        return f"{subject} was never {lower} than before"
    text = f"{subject} {fell} by {_amount(verdict.depth, curves)}"
    if verdict.kind in FALLS:
        text += f" ({chance} up to {_amount(verdict.threshold, curves)})"
    if verdict.recovery_step is not None:
        time = verdict.recovery_step - verdict.switch
        return f"{text} and was back {time} steps after the switch; no clear forgetting lasts"
    limits = (verdict.lasting_threshold, verdict.tolerance)
    if verdict.kind in FALLS or any(verdict.lasting > limit for limit in limits):
        lasting = _amount(verdict.lasting, curves)
        length = curves.bounds[verdict.during] - verdict.switch
        text += f" and ends {lasting} {lower} than before the switch, {length} steps after it"
    return text


def _advice(verdict: Verdict, curves: Curves) -> str:
    """Say what the verdict could not see, and what would decide it."""
    is_cut_short = curves.plan.stops_early and verdict.during == curves.tasks
    if is_cut_short and verdict.kind in ("forgetting", "partly recovered"):
        return "The run stops early there, so the score may yet recover"
    if verdict.steady:
        return "A steady drift explains that. A verdict against a control run would tell why"
    if verdict.kind == "undecided":
        return (
            f"A gap of up to {_ruled_out(verdict.threshold, curves)} is possible, and "
            f'"no gap" must rule out {_amount(verdict.tolerance, curves)}. More test examples, '
            "the same at each step, or several seeds would decide it"
        )
    if verdict.spacing is not None and verdict.spacing > SPAN:
        return f"Evaluations {verdict.spacing} steps apart can miss a brief gap"
    if verdict.kind == "too few":
        tasks = "this task" if verdict.against_control else "this task or the one before"
        return f"Jitter needs {FEWEST} evaluations in the last half of {tasks}"
    return ""


def _amount(value: float, curves: Curves) -> str:
    return format_change(value, curves.score, decimals("depth", curves.score, curves.magnitude))


def _ruled_out(value: float, curves: Curves) -> str:
    return format_bound(value, curves.score, decimals("depth", curves.score, curves.magnitude))
