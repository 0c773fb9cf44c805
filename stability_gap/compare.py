"""`python -m stability_gap.compare DIR...`: intervals, and paired differences that hold."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from stability_gap.analysis import comparisons
from stability_gap.analysis.pooling import Summary, count, summarise_runs
from stability_gap.cli.flags import filters, metric_names, runs_parser
from stability_gap.cli.terminal import command_line, warn
from stability_gap.reporting import tables
from stability_gap.reporting.comparison_tables import (
    differences_table,
    intervals_table,
)
from stability_gap.reporting.formats import FOR_READING, FORMATS
from stability_gap.runs.store import without_nan


def _configurations(summary: Summary, metrics: Sequence[str]) -> list[dict[str, Any]]:
    rows = []
    for group in summary.groups:
        row: dict[str, Any] = {"configuration": group.label(summary.keys), "n": len(group.runs)}
        for metric in metrics:
            mean, low, high, _ = comparisons.interval(group, metric)
            row |= {metric: mean, f"{metric}_low": low, f"{metric}_high": high}
        median = comparisons.recovery(group)
        row |= {"median_recovery": median if math.isfinite(median) else None}
        rows.append(row | {what: count(group, what) for what in ("windows", "never_recovered")})
    return rows


def main(argv: list[str] | None = None) -> None:
    parser = runs_parser("compare", "Compare configurations seed by seed.", comparing=True)
    parser.add_argument("--format", choices=FORMATS, default="text")
    options = parser.parse_intermixed_args(argv)
    with command_line():
        metrics = metric_names(options.metrics) or comparisons.COMPARED
        summary = summarise_runs(options.folders, options.variant, filters(options.where))
        differences, notes = comparisons.compare(summary, metrics, filters(options.baseline))
        records = [difference.record() for difference in differences]
        if options.format in FOR_READING:
            shown = [intervals_table(summary, metrics)]
            shown += [differences_table(differences)] if differences else []
            print("\n".join(map(FOR_READING[options.format], shown)), end="")
        elif options.format == "csv":
            print(tables.to_csv(records) if records else "", end="")
        else:
            content = {
                "variant": options.variant,
                "configurations": _configurations(summary, metrics),
                "differences": records,
                "problems": [asdict(problem) for problem in summary.problems + notes],
            }
            print(json.dumps(without_nan(content), indent=1))
        warn(summary.problems + notes)


if __name__ == "__main__":
    main()
