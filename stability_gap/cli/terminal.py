"""What all commands share: their parser, and how they show errors and warnings."""

import argparse
import io
import os
import sys
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from stability_gap import __version__
from stability_gap.config.targets import user_traceback
from stability_gap.errors import InputError, printable, short_warnings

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


@contextmanager
def command_line() -> Iterator[None]:
    """Turn what a user can put right into one message and an exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe's encoding may lack μ or ±.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with short_warnings():
            yield
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, `head` for one, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (InputError, OSError) as error:
        text = f"{user_traceback(error) or ''}error: {error}"
        warn(text.split("\n"))
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        print("\nInterrupted. Finished runs are kept.", file=sys.stderr)
        sys.exit(130)


def warn(messages: Iterable[object]) -> None:
    sys.stdout.flush()
    for message in messages:
        print(printable(str(message)), file=sys.stderr)
