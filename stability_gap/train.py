"""`stability-gap train`: compose settings with Hydra, then make one run or a sweep."""

import argparse
import sys

from stability_gap.cli.single import run_single
from stability_gap.cli.sweep import run_sweep
from stability_gap.cli.terminal import PROGRAM, VERSION, command_line
from stability_gap.config.composer import Composer, answer_hydra_flags, argument_parser
from stability_gap.errors import InputError
from stability_gap.metrics.verdicts import check_tolerance

_HYDRA_FLAGS = ("help", "hydra_help", "cfg", "info", "shell_completion")


def _own_flags() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--details", action="store_true")
    parser.add_argument("--tolerance", type=float)
    return parser


def _parser() -> argparse.ArgumentParser:
    """Return Hydra's parser with our flags. conf/config.yaml has the text of `--help`."""
    parents = [argument_parser(), _own_flags()]
    parser = argparse.ArgumentParser(
        f"{PROGRAM} train", parents=parents, add_help=False, conflict_handler="resolve"
    )
    parser.add_argument("--version", action="version", version=VERSION)
    return parser


def main(argv: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if argv is None else argv
    options = _parser().parse_intermixed_args(arguments)
    with command_line():
        check_tolerance(options.tolerance)
        if any(getattr(options, flag) for flag in _HYDRA_FLAGS):
            _answer_hydra_flags(arguments, options)
            return
        composer = _composer(options)
        if not composer.is_sweep:
            run_single(composer.single(), options.details, options.tolerance, _settings(options))
        elif options.tolerance is not None:
            raise InputError("--tolerance is for the verdict of one run. A sweep prints none.")
        elif not run_sweep(composer):
            sys.exit(1)


def _composer(options: argparse.Namespace) -> Composer:
    return Composer(
        options.overrides,
        options.multirun,
        options.config_dir,
        options.config_path,
        options.config_name,
    )


def _settings(options: argparse.Namespace) -> list[str] | None:
    """Return the words that give `diagnose` the same settings, or None if it has no such flags."""
    if options.config_path or options.config_name:
        return None
    return [
        *(["--config-dir", options.config_dir] if options.config_dir else []),
        *options.overrides,
    ]


def _answer_hydra_flags(arguments: list[str], options: argparse.Namespace) -> None:
    _, words = _own_flags().parse_known_args(arguments)
    if options.cfg:  # Hydra wants a plus before a key that no config file has.
        spelt = dict(zip(options.overrides, _composer(options).overrides, strict=True))
        words = [spelt.get(word, word) for word in words]
    answer_hydra_flags(words)


if __name__ == "__main__":
    main()
