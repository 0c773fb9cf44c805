"""`stability-gap report DIR...`: a folder of runs as one offline HTML page."""

from pathlib import Path

from stability_gap.cli.flags import filters, metric_names, runs_parser, task_numbers
from stability_gap.cli.terminal import command_line, warn
from stability_gap.errors import InputError
from stability_gap.metrics.verdicts import check_tolerance
from stability_gap.reporting.page.build import build_page
from stability_gap.utils.files import check_outputs, write_outputs

EXAMPLES = """\
stability-gap report outputs
stability-gap report outputs --baseline optimizer=sgd --out optimizers.html
"""


def main(argv: list[str] | None = None) -> None:
    description = "Write one offline HTML page on stored runs."
    parser = runs_parser("report", description, EXAMPLES, comparing=True)
    parser.add_argument("--out", type=Path, default=Path("report.html"), metavar="FILE")
    parser.add_argument("--title", default="Stability gap report")
    text = 'the most that "no gap" may miss (default: 3 points, or 5%% of any other score)'
    parser.add_argument("--tolerance", type=float, metavar="SIZE", help=text)
    text = "the runs to show as the others' controls. Trained controls need no flag"
    parser.add_argument("--control", action="append", default=[], metavar="KEY=VALUE", help=text)
    options = parser.parse_intermixed_args(argv)
    with command_line():
        if options.out.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"--out must name an .html file, not {options.out}.")
        check_tolerance(options.tolerance)
        check_outputs([options.out])
        page, problems = build_page(
            options.folders,
            options.title,
            options.variant,
            filters(options.where),
            metric_names(options.metrics),
            filters(options.baseline),
            task_numbers(options.task),
            options.tolerance,
            filters(options.control),
        )
        write_outputs({options.out: page.encode(errors="backslashreplace")})
        print(f"The report is in {options.out}")
        warn(problems)


if __name__ == "__main__":
    main()
