"""`stability-gap train`: compose settings with Hydra, then make one run or a sweep."""

import sys

from stability_gap.cli.single import run_single
from stability_gap.cli.sweep import run_sweep
from stability_gap.cli.terminal import command_line
from stability_gap.config.composer import Composer, answer_hydra_flags, argument_parser

_HYDRA_FLAGS = ("help", "hydra_help", "cfg", "info", "shell_completion")


def main(argv: list[str] | None = None) -> None:
    options = argument_parser().parse_intermixed_args(argv)
    if any(getattr(options, flag) for flag in _HYDRA_FLAGS):
        answer_hydra_flags()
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
            run_single(composer.single())
        elif not run_sweep(composer):
            sys.exit(1)


if __name__ == "__main__":
    main()
