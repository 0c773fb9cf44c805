"""Every column's heading spelt out, with its unit and what to know when reading it."""

from dataclasses import dataclass

from stability_gap.metrics.definitions import METRICS, heading
from stability_gap.metrics.noise import FLOORED
from stability_gap.metrics.scores import Score
from stability_gap.reporting.meanings import meaning, unit


@dataclass(frozen=True)
class Heading:
    name: str
    unit: str = ""
    remark: str = ""


_REMARKS = {
    "depth": "From an old task's value just before a switch to its worst while the next task "
    "trains. It includes lasting forgetting.",
    "GD": "The depth where the smoothed curve is worst. It can miss a plunge of a step or two.",
    "TBP": "Time below performance: from the switch until the value before it is regained, or "
    "else until the next switch.",
    "area": "How far the curve is worse than both its earlier and its later level, summed over "
    "the steps.",
    "ACC": "At the end of the run, averaged over the tasks.",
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
    "flags": Heading("flags", remark="Why a configuration cannot be the best of a table."),
    "first - second": Heading(
        "first - second", "95% interval", "The mean difference over the seeds that both have."
    ),
    "p": Heading("plain p", remark="The p-value of this test alone, which the interval matches."),
    "p (Holm)": Heading("corrected p", remark="After Holm's correction for many tests."),
    "tests": Heading("tests", remark="How many tests the p-value is corrected for, listed or not."),
    "differs": Heading(
        "differs", remark='At the 5% level. "Not shown" is no evidence that the two are equal.'
    ),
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
