"""The metrics that each output has unless the user lists others. `depth` always comes first."""

from collections.abc import Iterable, Sequence

from stability_gap.analysis.pooling import Group, estimate
from stability_gap.analysis.task_names import has_names
from stability_gap.metrics.definitions import MAIN_METRICS, Metrics
from stability_gap.metrics.scores import ACCURACY

Groups = Sequence[Group[Metrics]]
_OLD_AND_NEW = ("old-ACC", "new-ACC")


def is_defined(groups: Groups, metric: str) -> bool:
    return any(estimate(group, metric).n for group in groups)


def defined(groups: Groups, metrics: Iterable[str]) -> list[str]:
    """Return each of `metrics` that any run has a value of, once."""
    return [metric for metric in dict.fromkeys(metrics) if is_defined(groups, metric)]


def finals(groups: Groups) -> list[str]:
    """Return the metrics of the final score: ACC, or `old-ACC` and `new-ACC`.

    Named tasks, and those of any score but accuracy, may lie on different scales. Their mean can
    improve while an old task gets worse, so they get the two separate metrics.
    """
    apart = has_names(groups) or any(group.score != ACCURACY for group in groups)
    return defined(groups, _OLD_AND_NEW if apart else ["ACC"])


def leading(groups: Groups) -> list[str]:
    """Return the metrics of a narrow table: the depth, and the final score."""
    return defined(groups, ["depth", *finals(groups)])


def tabulated(groups: Groups) -> list[str]:
    """Return the metrics of `aggregate`'s table."""
    return defined(groups, ["depth", "ACC", *_OLD_AND_NEW, *MAIN_METRICS])


def tested(groups: Groups) -> list[str]:
    """Return the metrics that `compare` tests. They are few, as each weakens Holm's correction."""
    apart = finals(groups)
    forgetting = [] if apart == ["ACC"] else ["FORG"]
    return defined(groups, ["depth", "ACC", *apart, *forgetting, "min-ACC", "GD", "TBP"])


def described(groups: Groups) -> list[str]:
    """Return the metrics for which `compare` gives intervals."""
    return defined(groups, [*tested(groups), "rel-depth", "area", "anytime-ACC"])
