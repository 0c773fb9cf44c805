"""`stability-gap train`: compose settings with Hydra, then make one run or a sweep."""

import argparse
import sys

from stability_gap.cli.parser import PROGRAM, VERSION
from stability_gap.cli.single import run_single
from stability_gap.cli.sweep import run_sweep
from stability_gap.cli.terminal import command_line
from stability_gap.config.composer import Composer, answer_hydra_flags, argument_parser

_HYDRA_FLAGS = ("help", "hydra_help", "cfg", "info", "shell_completion")


def _parser() -> argparse.ArgumentParser:
    """Return Hydra's parser with our flags. conf/config.yaml has the text of `--help`."""
    parser = argparse.ArgumentParser(
        f"{PROGRAM} train", parents=[argument_parser()], add_help=False, conflict_handler="resolve"
    )
    parser.add_argument("--version", action="version", version=VERSION)
    parser.add_argument("--details", action="store_true")
    return parser


def main(argv: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if argv is None else argv
    options = _parser().parse_intermixed_args(arguments)
    if any(getattr(options, flag) for flag in _HYDRA_FLAGS):
        answer_hydra_flags([word for word in arguments if word != "--details"])
        return
    with command_line():
        composer = Composer(
            options.overrides,
            options.multirun,
            options.config_dir,
            options.config_path,
            options.config_name,
        )
        if not composer.is_sweep:
            run_single(composer.single(), options.details)
        elif not run_sweep(composer):
            sys.exit(1)


if __name__ == "__main__":
    main()
