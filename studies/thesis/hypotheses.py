"""The thesis's hypotheses H1 to H4 as tests on the benchmark."""

import math
from dataclasses import astuple, dataclass

from scipy import stats

from stability_gap.analysis.pooling import estimate, mean_and_se, paired
from stability_gap.metrics.definitions import DIRECTION, THESIS_METRICS
from studies.thesis.results import CHOSEN, Setting
from studies.thesis.tables import Groups


@dataclass(frozen=True)
class Claim:
    """That `first` minus `second` has the sign `expected`, with a paired 95% t interval."""

    metric: str
    first: Setting
    second: Setting
    expected: int
    difference: float
    margin: float

    @property
    def finding(self) -> str:
        if not abs(self.difference) > self.margin:
            return "unclear"
        return "yes" if self.difference * self.expected > 0 else "no"


@dataclass(frozen=True)
class Hypothesis:
    name: str
    statement: str
    claims: list[Claim]
    verdict: str


def claim(groups: Groups, metric: str, first: Setting, second: Setting, expected: int) -> Claim:
    mean, se, n = astuple(mean_and_se(paired(groups[first], groups[second], metric)))
    margin = stats.t.ppf(0.975, n - 1) * se if n > 1 else math.nan
    return Claim(metric, first, second, expected, mean, margin)


def _all_of(name: str, statement: str, claims: list[Claim]) -> Hypothesis:
    findings = {claim.finding for claim in claims}
    verdict = "holds in part" if "yes" in findings else "is not supported"
    return Hypothesis(name, statement, claims, "holds" if findings == {"yes"} else verdict)


def hypotheses(groups: Groups) -> list[Hypothesis]:
    def momentum(**signs: int) -> list[Claim]:
        return [
            claim(groups, metric, CHOSEN[name], CHOSEN[name]._replace(extra=0.3), sign)
            for metric, sign in signs.items()
            for name in ("sgd", "nag")
        ]

    def best(metric: str, among: list[str], sign: int) -> Setting:
        settings = (CHOSEN[name] for name in among)
        return max(settings, key=lambda setting: sign * estimate(groups[setting], metric).mean)

    gentle = [
        claim(groups, metric, CHOSEN[name], best(metric, ["sgd", "nag", "adam"], sign), sign)
        for metric, sign in (("GD", -1), ("DS", 1))
        for name in ("adagrad", "rmsprop")
    ]
    others = [name for name in CHOSEN if name != "adam"]
    adam = [
        claim(groups, metric, CHOSEN["adam"], best(metric, others, sign), sign)
        for metric in THESIS_METRICS
        if (sign := DIRECTION.get(metric))
    ]
    wins = sum(claim.finding == "yes" for claim in adam)
    return [
        _all_of("H1", "more momentum deepens and steepens the gap", momentum(GD=1, DS=-1)),
        _all_of("H2", "more momentum makes recovery earlier and quicker", momentum(TBP=-1, RS=1)),
        _all_of("H3", "AdaGrad and RMSprop drop less, and more gradually", gentle),
        Hypothesis(
            "H4",
            "Adam beats the other optimizers on most metrics",
            adam,
            "holds" if wins > len(adam) / 2 else "does not hold",
        ),
    ]
