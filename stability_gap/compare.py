"""`stability-gap compare DIR...`: intervals, and paired differences that hold."""

from stability_gap.analysis.comparisons import compare
from stability_gap.analysis.summary import summarise_runs
from stability_gap.cli.flags import filters, metric_names, runs_parser, task_numbers
from stability_gap.cli.terminal import command_line, warn
from stability_gap.reporting.comparison_tables import render_comparison
from stability_gap.reporting.tables import FORMATS

EXAMPLES = """\
stability-gap compare outputs
stability-gap compare outputs --baseline optimizer=sgd --metrics ACC,depth
"""


def main(argv: list[str] | None = None) -> None:
    description = "Compare configurations seed by seed."
    parser = runs_parser("compare", description, EXAMPLES, comparing=True)
    parser.add_argument("--format", choices=FORMATS, default="text")
    options = parser.parse_intermixed_args(argv)
    with command_line():
        metrics = metric_names(options.metrics)
        tasks = task_numbers(options.task)
        where = filters(options.where)
        baseline = filters(options.baseline)
        summary = summarise_runs(options.folders, options.variant, where, tasks=tasks)
        differences, notes = compare(summary, metrics, baseline)
        text = render_comparison(
            summary, differences, notes, options.format, options.variant, metrics
        )
        print(text, end="")
        warn(summary.problems + notes)


if __name__ == "__main__":
    main()
