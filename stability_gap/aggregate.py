"""`python -m stability_gap.aggregate DIR...`: mean ± standard error per configuration."""

import argparse
import sys
from pathlib import Path

from stability_gap.analysis.collect import parse_filter
from stability_gap.analysis.formats import FORMATS, render
from stability_gap.analysis.metrics import DIRECTION, METRICS, VARIANTS
from stability_gap.analysis.pooling import summarise_runs
from stability_gap.analysis.tables import printable
from stability_gap.errors import InputError, command_line, suggest


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m stability_gap.aggregate",
        description="Recompute the metrics of stored runs and pool those that differ only in seed.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="DIR", help="searched for runs at any depth")
    add("--format", choices=FORMATS, default="text")
    add("--variant", choices=VARIANTS, default="thesis", help="which definition of the metrics")
    add("--where", action="append", default=[], metavar="KEY=A,B", help="keep only these runs")
    add("--metrics", metavar="A,B", help=f"'all', or some of {', '.join(METRICS)}")
    add("--best", action="store_true", help="keep the best setting of each optimizer")
    add("--by", choices=DIRECTION, help="the metric that --best ranks by (default: ACC)")
    add("--include-diverged", action="store_true", help="average diverged runs in")
    add("--strict", action="store_true", help="exit with 1 if a run is unusable or diverged")
    return parser


def _metrics(text: str | None) -> list[str] | None:
    if text is None:
        return None
    names = list(METRICS) if text == "all" else [name.strip() for name in text.split(",")]
    for name in names:
        if name not in METRICS:
            raise InputError(f"There is no metric '{name}'. {suggest(name.upper(), METRICS)}")
    return names


def main(argv: list[str] | None = None) -> None:
    options = _parser().parse_intermixed_args(argv)
    with command_line():
        metrics, where = _metrics(options.metrics), dict(map(parse_filter, options.where))
        if len(where) < len(options.where):
            raise InputError("--where names a key twice. List its values once, as in key=a,b.")
        best = options.by or ("ACC" if options.best else None)
        summary = summarise_runs(
            options.folders, options.variant, where, best, options.include_diverged
        )
        print(render(summary, options.format, options.variant, metrics), end="", flush=True)
        for problem in summary.problems:
            print(printable(str(problem)), file=sys.stderr)
        if options.strict and any(problem.kind != "note" for problem in summary.problems):
            sys.exit(1)


if __name__ == "__main__":
    main()
