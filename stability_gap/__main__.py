"""`stability-gap COMMAND ...`: hand the arguments to that command's `main`."""

import argparse
import os
import sys
from importlib import import_module

from stability_gap.cli.terminal import command_parser

# Each command's module and job. Only the chosen one is imported, as training needs torch.
COMMANDS = {
    "train": ("train", "train on a sequence of tasks, and measure the gap"),
    "measure": ("measure", "measure the gap in the logs of another program"),
    "diagnose": ("diagnosis.__main__", "name the cause of a gap, and try the remedy"),
    "aggregate": ("aggregate", "make a table of stored runs: text, LaTeX, CSV and more"),
    "compare": ("compare", "test which settings differ, seed by seed"),
    "plot": ("plot", "draw figures for a paper"),
    "report": ("report", "write one HTML page to explore stored runs"),
    "leaderboard": ("leaderboard.__main__", "rank your remedy against the published ones"),
}
EXAMPLES = """\
stability-gap train optimizer=rmsprop
stability-gap measure my_log.csv --switches 500,1000
stability-gap diagnose optimizer=rmsprop
stability-gap report outputs
stability-gap train --help
"""


def _parser() -> argparse.ArgumentParser:
    description = "Measure, explain and close the stability gap in continual learning."
    parser = command_parser("", description, EXAMPLES)
    commands = parser.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", required=True
    )
    for name, (_, job) in COMMANDS.items():
        commands.add_parser(name, help=job)
    return parser


def main(argv: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if argv is None else argv
    parser = _parser()
    if not arguments:
        parser.print_help()
        return
    command = parser.parse_args(arguments[:1]).command
    if command in ("train", "diagnose", "leaderboard") and not sys.flags.safe_path:
        sys.path.insert(0, os.getcwd())  # As `python -m` does, for a `_target_` of the user's.
    module, _ = COMMANDS[command]
    import_module(f"stability_gap.{module}").main(arguments[1:])


if __name__ == "__main__":
    main()
