"""The parser that each command starts from."""

import argparse
import textwrap

from stability_gap import __version__

PROGRAM = "stability-gap"
VERSION = f"{PROGRAM} {__version__}"


def command_parser(command: str, description: str, examples: str) -> argparse.ArgumentParser:
    """Return a parser whose `--help` ends with `examples`, which are laid out as written."""
    parser = argparse.ArgumentParser(
        prog=f"{PROGRAM} {command}".rstrip(),
        description=description,
        epilog=f"examples:\n{textwrap.indent(examples, '  ')}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=VERSION)
    return parser
