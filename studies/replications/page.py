"""The docs page that sets our results beside the published ones. page.md holds its prose."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from stability_gap.reporting.tables import Cell, Number, Table, fill
from studies.replications.comparisons import (
    CIFAR,
    REPLICATIONS,
    Comparison,
    MissingRuns,
    compare,
    published,
)
from studies.thesis.agreement import LIMIT


def _values(comparisons: Sequence[Comparison]) -> Table:
    rows: list[list[Cell]] = [
        [
            c.configuration,
            c.measure,
            *(Number(value.mean, value.se) for value in (c.ours, c.published)),
            f"{c.ours.n} and {c.published.n}",
            Number(c.z, decimals=1, bold=not c.agrees),
        ]
        for c in comparisons
    ]
    return Table(["Configuration", "Measure", "Ours", "Published", "Seeds", "z"], rows)


def _agreement(found: Mapping[str, Sequence[Comparison]]) -> Table:
    works = {REPLICATIONS[name].title: comparisons for name, comparisons in found.items()}
    works["All"] = [c for comparisons in found.values() for c in comparisons]
    rows: list[list[Cell]] = [
        [title, Number(len(own), decimals=0), Number(sum(c.agrees for c in own), decimals=0)]
        for title, own in works.items()
    ]
    return Table(["Work", "Values", f"Within {LIMIT}"], rows)


def cifar_parts(root: Path) -> dict[str, Table | str]:
    """Return the CIFAR table with a sentence about it. Its runs take hours, and may be missing."""
    try:
        found = compare(root, CIFAR)
    except MissingRuns:
        values = published(CIFAR).items()
        rows: list[list[Cell]] = [[*key, Number(value.mean, value.se)] for key, value in values]
        table = Table(["Configuration", "Measure", "Published"], rows)
        return {
            CIFAR: table,
            "cifar_finding": "Our runs are not complete, so these are their values.",
        }
    distances = "; ".join(
        f"{c.ours.mean - c.published.mean:+.1f} for {c.configuration}"
        for c in found
        if c.measure == "depth"
    )
    finding = (
        f"{sum(c.agrees for c in found)} of these {len(found)} values lie within {LIMIT}. "
        f"Our depth minus theirs, in points: {distances}."
    )
    return {CIFAR: _values(found), "cifar_finding": finding}


def render_page(root: Path) -> str:
    found = {name: compare(root, name) for name in REPLICATIONS if name != CIFAR}
    tables = {name: _values(own) for name, own in found.items()} | {"agreement": _agreement(found)}
    return fill(Path(__file__).with_name("page.md"), tables | cifar_parts(root))
