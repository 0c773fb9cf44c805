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
    """Return what says how well the runs end.

    Named tasks, and those of any score but accuracy, may lie on unlike scales. Their mean can then
    improve while an old task gets worse, so old and new stand apart.
    """
    apart = has_names(groups) or any(group.score != ACCURACY for group in groups)
    return defined(groups, _OLD_AND_NEW if apart else ["ACC"])


def leading(groups: Groups) -> list[str]:
    """Return the few for a narrow table. A depth says little without the level that was reached."""
    return defined(groups, ["depth", *finals(groups)])


def tabulated(groups: Groups) -> list[str]:
    return defined(groups, ["depth", "ACC", *_OLD_AND_NEW, *MAIN_METRICS])


def tested(groups: Groups) -> list[str]:
    """Return those whose differences are tested. Each further one weakens Holm's tests."""
    apart = finals(groups)
    forgetting = [] if apart == ["ACC"] else ["FORG"]
    return defined(groups, ["depth", "ACC", *apart, *forgetting, "min-ACC", "GD", "TBP"])


def described(groups: Groups) -> list[str]:
    """Return those whose means get intervals."""
    return defined(groups, [*tested(groups), "rel-depth", "area", "anytime-ACC"])
