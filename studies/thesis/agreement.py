"""How far our means lie from the published ones, in standard errors."""

import math
from dataclasses import dataclass

from stability_gap.analysis.pooling import Estimate, estimate
from studies.thesis.results import Published, Setting
from studies.thesis.tables import Groups

LIMIT = 3


def spread(value: Estimate) -> float:
    """Return the standard deviation between runs."""
    return value.se * math.sqrt(value.n)


def initialisation_spread(varied: Estimate, pinned: Estimate) -> float:
    """Return the part of the spread between runs that pinning the initial weights removes."""
    return math.sqrt(max(0, spread(varied) ** 2 - spread(pinned) ** 2))


@dataclass(frozen=True)
class Comparison:
    setting: Setting
    metric: str
    ours: Estimate
    published: Estimate

    @property
    def difference(self) -> float:
        return self.ours.mean - self.published.mean

    @property
    def plain(self) -> float:
        """The difference, in units of its standard error."""
        return self.difference / math.hypot(self.ours.se, self.published.se)

    @property
    def allowed(self) -> float:
        """The same, allowing for the one initialisation that all published runs of a cell share.

        Its effect does not average out over those runs, so its whole variance counts.
        """
        shared = initialisation_spread(self.ours, self.published)
        return self.difference / math.hypot(self.ours.se, self.published.se, shared)


def compare(groups: Groups, published: Published) -> list[Comparison]:
    return [
        Comparison(setting, metric, estimate(groups[setting], metric), value)
        for setting, values in published.items()
        for metric, value in values.items()
    ]
