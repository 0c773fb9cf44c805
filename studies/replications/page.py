"""The docs page that sets our results beside the published ones. page.md holds its prose."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from stability_gap.reporting.tables import Cell, Number, Table, fill
from studies.replications.comparisons import REPLICATIONS, Comparison, compare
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


def render_page(root: Path) -> str:
    found = {name: compare(root, name) for name in REPLICATIONS}
    tables = {name: _values(own) for name, own in found.items()} | {"agreement": _agreement(found)}
    return fill(Path(__file__).with_name("page.md"), tables)
