"""`stability-gap aggregate DIR...`: mean ± standard error per configuration."""

import argparse
import sys

from stability_gap.analysis.summary import summarise_runs
from stability_gap.cli import flags
from stability_gap.cli.terminal import command_line, warn
from stability_gap.reporting.summary_table import render_records, render_tables
from stability_gap.reporting.tables import FORMATS, TABLE_FORMATS

EXAMPLES = """\
stability-gap aggregate outputs
stability-gap aggregate outputs --metrics ACC,depth --format latex
stability-gap aggregate outputs --where optimizer=sgd --best
stability-gap aggregate outputs --columns configuration,ACC=Accuracy --name SGD optimizer=sgd
"""


def _parser() -> argparse.ArgumentParser:
    description = "Recompute the metrics of stored runs and pool those that differ only in seed."
    parser = flags.runs_parser("aggregate", description, EXAMPLES)
    add = parser.add_argument
    flags.add_layout_flags(parser)
    add("--format", choices=FORMATS, default="text")
    add("--noise-floor", action="store_true", help="show it in Markdown and LaTeX too")
    flags.add_best_flags(parser)
    add("--include-diverged", action="store_true", help="average diverged runs in")
    add("--strict", action="store_true", help="exit with 1 on any problem other than a note")
    return parser


def main(argv: list[str] | None = None) -> None:
    options = _parser().parse_intermixed_args(argv)
    with command_line():
        metrics = flags.metric_names(options.metrics)
        where = flags.filters(options.where)
        best = flags.best_metric(options)
        tasks = flags.task_numbers(options.task)
        columns = flags.chosen_columns(options)
        names = flags.chosen_names(options)
        summary = summarise_runs(
            options.folders, options.variant, where, best, options.include_diverged, tasks
        )
        floors = options.noise_floor or options.format == "text"
        if options.format in TABLE_FORMATS or columns or names:
            text, notes = render_tables(
                summary, options.format, columns, names or None, metrics, floors
            )
        else:
            text = render_records(summary, options.format, options.variant, metrics)
            notes = []
        print(text, end="")
        warn(summary.problems + notes)
        if options.strict and any(problem.kind != "note" for problem in summary.problems):
            sys.exit(1)


if __name__ == "__main__":
    main()
