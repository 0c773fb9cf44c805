"""`stability-gap aggregate DIR...`: mean ± standard error per configuration."""

import argparse
import sys

from stability_gap.analysis.summary import summarise_runs
from stability_gap.cli.flags import filters, metric_key, metric_names, runs_parser, task_numbers
from stability_gap.cli.terminal import command_line, warn
from stability_gap.metrics.definitions import DIRECTION
from stability_gap.reporting.formats import FORMATS, render

EXAMPLES = """\
stability-gap aggregate outputs
stability-gap aggregate outputs --metrics ACC,depth --format latex
stability-gap aggregate outputs --where optimizer=sgd --best
"""


def _parser() -> argparse.ArgumentParser:
    description = "Recompute the metrics of stored runs and pool those that differ only in seed."
    parser = runs_parser("aggregate", description, EXAMPLES)
    add = parser.add_argument
    add("--format", choices=FORMATS, default="text")
    add("--noise-floor", action="store_true", help="show it in Markdown and LaTeX too")
    add("--best", action="store_true", help="keep the best setting of each optimizer")
    text = "the metric that --best ranks by (default: ACC, the final value)"
    add("--by", type=metric_key, choices=DIRECTION, help=text)
    add("--include-diverged", action="store_true", help="average diverged runs in")
    add("--strict", action="store_true", help="exit with 1 on any problem other than a note")
    return parser


def main(argv: list[str] | None = None) -> None:
    options = _parser().parse_intermixed_args(argv)
    with command_line():
        metrics, where = metric_names(options.metrics), filters(options.where)
        best, tasks = options.by or ("ACC" if options.best else None), task_numbers(options.task)
        summary = summarise_runs(
            options.folders, options.variant, where, best, options.include_diverged, tasks
        )
        floors = options.noise_floor or options.format == "text"
        print(render(summary, options.format, options.variant, metrics, floors), end="")
        warn(summary.problems)
        if options.strict and any(problem.kind != "note" for problem in summary.problems):
            sys.exit(1)


if __name__ == "__main__":
    main()
