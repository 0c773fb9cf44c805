"""Every column's heading spelt out, with its unit and what to know when reading it."""

from dataclasses import dataclass

from stability_gap.metrics.definitions import METRICS, SWING_METRICS, heading
from stability_gap.metrics.noise import FLOORED
from stability_gap.metrics.scores import Score
from stability_gap.reporting.meanings import meaning, unit
from stability_gap.reporting.page.findings import KINDS


@dataclass(frozen=True)
class Heading:
    name: str
    unit: str = ""
    remark: str = ""


_REMARKS = {
    "depth": "From an old task's value just before a switch to its worst while the next task "
    "trains. It includes lasting forgetting.",
    "rel-depth": "The depth divided by the value before the switch.",
    "GD": "The thesis's measure, taken where the smoothed curve is worst. Unlike the depth, it can "
    "miss a plunge of a step or two.",
    "DS": "The mean change per step from the switch to the worst point of the smoothed curve.",
    "RS": "The mean gain per step just after that point.",
    "TBP": "Time below performance: from the switch until the value before it is regained. "
    "A case that never regains it counts until the next switch, and makes the mean a lower bound.",
    "area": "How far the curve is worse than both its earlier and its later level, summed over "
    "the steps.",
    "ACC": "At the end of the run, averaged over old and new tasks alike.",
    "old-ACC": "At the end of the run, averaged over all tasks but the last.",
    "new-ACC": "At the end of the run, on the task that trained last.",
    "min-ACC": "Each old task's worst value after its own training, averaged over those tasks.",
    "WC-ACC": "The mean of the last task's final value and each old task's worst.",
    **dict.fromkeys(SWING_METRICS, "Anywhere in any task's curve, so it is not the gap."),
    "FORG": "How much worse an old task ends than after its own training.",
    "anytime-ACC": "On the tasks seen so far. Slow learning shrinks any gap, and shows here.",
}
_COUNTS_AND_TESTS = {
    "n": Heading("runs", remark="Those that count: one per seed, without diverged ones."),
    "never recovered": Heading(
        "never recovered", "cases", "Those that never regain the value before the switch."
    ),
    "median recovery": Heading(
        "median recovery",
        "steps",
        "Kaplan and Meier's median, for which a case that never recovers is censored.",
    ),
    "flags": Heading(
        "flags",
        remark="Why a configuration cannot be the best of a table. A low one is less accurate "
        "than the bar, which the most accurate plain configuration sets.",
    ),
    "first - second": Heading(
        "first - second", "95% interval", "The mean difference over the seeds that both have."
    ),
    "metric": Heading("metric", remark="As under the headings of the table of metrics."),
    "p": Heading("plain p", remark="The p-value of this test alone, which the interval matches."),
    "p (Holm)": Heading("corrected p", remark="After Holm's correction for many tests."),
    "tests": Heading("tests", remark="How many tests the p-value is corrected for, listed or not."),
    "differs": Heading(
        "differs", remark='At the 5% level. "Not shown" is no evidence that the two are equal.'
    ),
}
VERDICTS = {
    name: Heading(name, remark=remark)
    for name, remark in {
        "cases": "In each run, one for each old task while each later task trains, and one for "
        "any task that got worse in its own training.",
        KINDS["recovered"]: "The curve got worse than its jitter explains, and came back.",
        KINDS["partly recovered"]: "It came back in part.",
        KINDS["forgetting"]: "It stayed worse.",
        KINDS["no gap"]: "A gap as large as the tolerance would have shown.",
        KINDS["undecided"]: "No gap showed, but one larger than the tolerance may be hidden.",
        KINDS["too few"]: "The curve has too few values to judge.",
        KINDS["broken"]: "Its values end early, as after a divergence.",
    }.items()
}


def headings_of(score: Score) -> dict[str, Heading]:
    """Return the headings by the short names that the terminal's tables have."""
    metrics = {heading(metric, score): spelt_out(metric, score) for metric in METRICS}
    floors = {
        f"{heading(metric, score)} floor": Heading(
            "noise floor",
            unit(metric, score),
            "What a frozen model would show, through the sampling of test images alone.",
        )
        for metric in FLOORED
    }
    return metrics | floors | _COUNTS_AND_TESTS


def spelt_out(metric: str, score: Score) -> Heading:
    return Heading(meaning(metric, score), unit(metric, score), _REMARKS.get(metric, ""))
