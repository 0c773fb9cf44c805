"""What the verdicts on many runs come to, in words."""

import math
from collections import Counter
from dataclasses import dataclass

from stability_gap.analysis.default_metrics import finals
from stability_gap.analysis.pooling import estimate
from stability_gap.metrics.verdicts import ALPHA, conclude
from stability_gap.reporting.meanings import format_bound, format_change, meaning
from stability_gap.reporting.page.experiments import Configuration, Experiment
from stability_gap.reporting.summary_table import decimals_of
from stability_gap.reporting.verdicts import FINDING_WORDS, paired_words

# Each kind of verdict, in a few words.
KINDS = {
    "recovered": "recovered gap",
    "partly recovered": "partly recovered gap",
    "forgetting": "lasting forgetting",
    "no gap": "no gap",
    "undecided": "undecided",
    "too few": "too few evaluations",
    "broken": "curve breaks off",
}


@dataclass(frozen=True)
class Finding:
    headline: str
    text: str


def count_kinds(configuration: Configuration) -> Counter[str]:
    """Count the verdicts on all windows of a configuration's runs."""
    runs = configuration.counted_runs
    return Counter(verdict.kind for run in runs for verdict in run.value.verdicts)


def _count_findings(configuration: Configuration) -> Counter[str]:
    """Count what a configuration's runs come to, each in the words of the terminal."""
    findings = (conclude(run.value.verdicts) for run in configuration.counted_runs)
    return Counter(FINDING_WORDS[finding] for finding in findings if finding)


def tally(kinds: Counter[str]) -> str:
    """Spell out counted verdicts, as in "recovered gap in 8, no gap in 2"."""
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
    findings = [_count_findings(configuration) for configuration in experiment.configurations]
    judged = [counted for counted in findings if counted]
    sentences = [
        _sentence_on_runs(experiment, sum(judged, Counter[str]())),
        _sentence_on_controls(experiment),
        _sentence_on_depths(experiment),
    ]
    if without := len(findings) - len(judged):
        sentences.append(
            f"This leaves out {without} of the {len(findings)} configurations, "
            "in which every run diverged or no old task was measured."
        )
    return Finding(_headline(judged), " ".join(filter(None, sentences)))


def _headline(configurations: list[Counter[str]]) -> str:
    """Give each configuration the finding of more than half of its runs, and count those."""
    counts: Counter[str] = Counter()
    for findings in configurations:
        ((words, runs),) = findings.most_common(1)
        counts[words if runs > findings.total() / 2 else "verdicts that differ between seeds"] += 1
    (first, number), *others = counts.most_common()
    text = first[0].upper() + first[1:]
    if len(configurations) > 1:
        text += f" in {number} of {len(configurations)} configurations"
    return text + "".join(f"; {words} in {count}" for words, count in others) + "."


def _sentence_on_runs(experiment: Experiment, findings: Counter[str]) -> str:
    """Count the runs by their finding, with the depth that "no gap" rules out."""
    parts = []
    for words, count in findings.most_common():
        bound = f" deeper than {_ruled_out(experiment)}" if words == FINDING_WORDS["no gap"] else ""
        parts.append(f"{words}{bound} in {count}")
    return (
        f"The verdicts on {findings.total()} {'run' if findings.total() == 1 else 'runs'}: "
        f"{'; '.join(parts)}. The rule aims at false gaps in at most {ALPHA:.0%} of runs."
    )


def _sentence_on_controls(experiment: Experiment) -> str:
    runs = (run for each in experiment.configurations for run in each.counted_runs)
    findings = Counter(filter(None, (conclude(run.value.paired_verdicts) for run in runs)))
    parts = [f"{FINDING_WORDS[finding]} in {count}" for finding, count in findings.most_common()]
    return f"Against their controls: {paired_words('; '.join(parts))}." if parts else ""


def _ruled_out(experiment: Experiment) -> str:
    runs = (run for each in experiment.configurations for run in each.counted_runs)
    clear = [run.value.verdicts for run in runs if conclude(run.value.verdicts) == "no gap"]
    bound = max(verdict.threshold for verdicts in clear for verdict in verdicts)
    return format_bound(bound, experiment.score, decimals_of(experiment.groups, "depth"))


def _sentence_on_depths(experiment: Experiment) -> str:
    """Name the least and the greatest depth among sound runs, each with its final value."""
    sound = [
        configuration
        for configuration in experiment.configurations
        if not configuration.group.faults
        and not math.isnan(estimate(configuration.group, "depth").mean)
    ]
    if not sound:
        return ""
    least, greatest = (_describe_depth(experiment, sound[end]) for end in (0, -1))
    if len(sound) == 1:
        return f"The mean depth is {least}."
    return f"The mean depth ranges from {least} to {greatest}."


def _describe_depth(experiment: Experiment, configuration: Configuration) -> str:
    score = experiment.score
    digits = decimals_of(experiment.groups, "depth")
    group = configuration.group
    parts = [configuration.name]
    for metric in finals([group]):
        level = f"{estimate(group, metric).mean:z.{digits}f} {score.unit}".replace(" %", "%")
        parts.append(f"{meaning(metric, score, experiment.summary.chosen_tasks)}: {level.rstrip()}")
    return f"{format_change(estimate(group, 'depth').mean, score, digits)} ({'; '.join(parts)})"
