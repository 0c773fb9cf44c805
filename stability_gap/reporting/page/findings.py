"""What the verdicts on many windows come to, in words."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from stability_gap.analysis.pooling import estimate
from stability_gap.metrics.verdicts import ALPHA, FALLS
from stability_gap.reporting.page.experiments import Configuration, Experiment
from stability_gap.reporting.table_columns import decimals_of

# Each kind of verdict, in a few words.
KINDS = {
    "recovered": "recovered gap",
    "partly recovered": "partly recovered gap",
    "forgetting": "lasting forgetting",
    "no gap": "no clear gap",
    "too few": "too few evaluations",
    "broken": "curve breaks off",
}
_GAPS = ("recovered", "partly recovered")


@dataclass(frozen=True)
class Finding:
    headline: str
    text: str


def count_kinds(configuration: Configuration) -> Counter[str]:
    """Count the verdicts on all windows of a configuration's runs."""
    runs = configuration.counted_runs
    return Counter(verdict["kind"] for run in runs for verdict in run.value.verdicts)


def tally(kinds: Counter[str]) -> str:
    """Spell out counted verdicts, as in "recovered gap in 8, no clear gap in 2"."""
    return ", ".join(f"{KINDS[kind]} in {number}" for kind, number in kinds.most_common())


def finding_of(experiment: Experiment) -> Finding:
    if experiment.is_overlay:
        return Finding(
            "These experiments measure different things.",
            "Their curves are drawn together here, but never pooled or ranked. "
            "Choose one experiment for its verdict and its tables.",
        )
    counts = [count_kinds(configuration) for configuration in experiment.configurations]
    total = sum(counts, Counter[str]())
    if not any(group.runs for group in experiment.groups):
        return Finding("Every run diverged.", "Choose a seed to see its curves up to then.")
    if not total:
        return Finding(
            "There is no gap to measure.",
            "No old task was measured while a later one trained.",
        )
    if total.keys() == {"too few"} and not experiment.defined(["depth"]):
        return Finding(
            "These runs were evaluated too sparsely to show a gap.",
            "Their curves do not tell what happens between one task switch and the next. To see a "
            "gap, evaluate at every step around a switch, as with eval.every=1 or "
            "eval.schedule=near_switch.",
        )
    judged = [kinds for kinds in counts if kinds]
    sentences = [_falls(experiment, total), _depths(experiment)]
    if without := len(counts) - len(judged):
        sentences.append(
            f"This leaves out {without} of the {len(counts)} configurations, "
            "in which every run diverged or no old task was measured."
        )
    return Finding(_headline(judged, total), " ".join(filter(None, sentences)))


def _count(kinds: Counter[str], among: Iterable[str]) -> int:
    return sum(kinds[kind] for kind in among)


def _headline(counts: list[Counter[str]], total: Counter[str]) -> str:
    """Go by configurations, each of which has what more than half of its windows have."""
    falling = [kinds for kinds in counts if _count(kinds, FALLS) > kinds.total() / 2]
    gaps = sum(_count(kinds, _GAPS) >= kinds["forgetting"] for kinds in falling)
    forgetting = len(falling) - gaps
    among = f" in {gaps or forgetting} of {len(counts)} configurations" if len(counts) > 1 else ""
    if gaps and forgetting:
        return f"A stability gap{among}, and lasting forgetting in {forgetting}."
    if gaps:
        return f"A stability gap{among}."
    if forgetting:
        return f"Lasting forgetting{among}, with no clear recovery."
    if _count(total, ("too few", "broken")) > total.total() / 2:
        return "Too few evaluations to tell whether there is a gap."
    if _count(total, FALLS):
        return "No clear gap after most task switches."
    return "No gap beyond the curves' ordinary jitter."


def _falls(experiment: Experiment, total: Counter[str]) -> str:
    score = experiment.score
    falls = Counter({kind: total[kind] for kind in FALLS if total[kind]})
    text = (
        f"While a later task trained, an old task's {score.name} "
        f"{'fell' if score.higher_is_better else 'rose'} by more than its jitter in "
        f"{falls.total()} of {total.total()} cases"
    )
    text += f" ({tally(falls)})." if falls else "."
    if unjudged := _count(total, ("too few", "broken")):
        text += f" In {unjudged}, the evaluations are too few to tell."
    if 0 < falls.total() <= total.total() / 2:
        text += f" Chance alone gives up to about {ALPHA:.0%}."
    return text


def _depths(experiment: Experiment) -> str:
    """Name the least and the greatest depth among sound runs, each with its final value."""
    sound = [
        configuration
        for configuration in experiment.configurations
        if not configuration.group.faults
        and not math.isnan(estimate(configuration.group, "depth").mean)
    ]
    if not sound:
        return ""
    least, greatest = (_depth(experiment, sound[end]) for end in (0, -1))
    if len(sound) == 1:
        return f"The mean depth is {least}."
    return f"The mean depth ranges from {least} to {greatest}."


def _depth(experiment: Experiment, configuration: Configuration) -> str:
    score = experiment.score
    digits = decimals_of(experiment.groups, "depth")
    depth, final = (estimate(configuration.group, metric).mean for metric in ("depth", "ACC"))
    amount = f"{depth:z.{digits}f} {score.difference_unit}".rstrip()
    if math.isnan(final):
        return f"{amount} ({configuration.name})"
    level = f"{final:z.{digits}f} {score.unit}".rstrip().replace(" %", "%")
    return f"{amount} ({configuration.name}; final {score.name} {level})"
