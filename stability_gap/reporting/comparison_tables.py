"""Tables of intervals and of paired differences."""

import math
from collections.abc import Sequence

from stability_gap.analysis.comparisons import LEVEL, Difference, interval, recovery
from stability_gap.analysis.pooling import Summary, count
from stability_gap.analysis.statistics import Interval
from stability_gap.metrics.definitions import DECIMALS
from stability_gap.reporting.tables import UNDEFINED, Cell, Number, Table


def with_interval(value: Interval, metric: str) -> Number:
    return Number(value.mean, decimals=DECIMALS[metric], ends=(value.low, value.high))


def intervals_table(summary: Summary, metrics: Sequence[str]) -> Table:
    rows: list[list[Cell]] = []
    for group in summary.groups:
        median = recovery(group)
        rows.append(
            [
                group.label(summary.keys),
                Number(len(group.runs), decimals=0),
                *(with_interval(interval(group, metric), metric) for metric in metrics),
                "not reached" if math.isinf(median) else Number(median, decimals=0),
                f"{count(group, 'never_recovered')} of {count(group, 'windows')}",
            ]
        )
    return Table(["configuration", "n", *metrics, "median recovery", "never recovered"], rows)


def differences_table(differences: Sequence[Difference]) -> Table:
    rows: list[list[Cell]] = [
        [
            d.metric,
            d.first,
            d.second,
            Number(d.interval.n, decimals=0),
            with_interval(d.interval, d.metric),
            Number(d.p_holm, decimals=4, least=1e-4),
            UNDEFINED if math.isnan(d.p_holm) else "yes" if d.p_holm < LEVEL else "no",
        ]
        for d in differences
    ]
    return Table(["metric", "first", "second", "n", "first - second", "p (Holm)", "differs"], rows)
