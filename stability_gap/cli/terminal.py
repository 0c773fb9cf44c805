"""How the commands show errors and warnings."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from stability_gap.errors import InputError, printable


@contextmanager
def command_line() -> Iterator[None]:
    """Turn what a user can put right into one message and an exit status."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, `head` for one, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (InputError, OSError) as error:
        text = "\n".join(map(printable, str(error).split("\n")))
        print(f"error: {text}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        print("\nInterrupted. Finished runs are kept.", file=sys.stderr)
        sys.exit(130)


def warn(messages: Iterable[object]) -> None:
    sys.stdout.flush()
    for message in messages:
        print(printable(str(message)), file=sys.stderr)
