"""Errors that users can act on, and helpers for their messages."""

import difflib
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class InputError(ValueError):
    """A setting or a file cannot be used. The message names the cause.

    Example:
        >>> try:
        ...     stability_gap.run("optimizer.lr=-1")
        ... except stability_gap.InputError as error:
        ...     print(error)
        optimizer.lr must not be negative, but is -1.
    """


class ConfigError(InputError):
    """A key is unknown or holds the wrong kind of value: the command is wrong, not one run."""


class RunWarning(UserWarning):
    """A run was left out of a result, or needs care.

    Example:
        >>> warnings.simplefilter("error", stability_gap.RunWarning)  # Stop at the first.
    """


def suggest(word: str, valid: Iterable[str]) -> str:
    """Return a sentence that names the nearest valid word, or else all of them."""
    names = sorted(valid)
    same_end = (name for name in names if name.rpartition(".")[2] == word.rpartition(".")[2])
    nearest = difflib.get_close_matches(word, names, n=1) or sorted(same_end, key=len)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names)}."


def printable(text: str) -> str:
    """Spell out line breaks and terminal escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def describe(error: BaseException) -> str:
    """Say in one line why a run failed."""
    text = " ".join(str(error).split())
    return text if isinstance(error, InputError | OSError) else f"{type(error).__name__}: {text}"


@contextmanager
def short_warnings() -> Iterator[None]:
    """Show each `RunWarning` once, as one line, without the place in our code that raised it."""
    shown: set[str] = set()
    with warnings.catch_warnings():
        show_others = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
            if not issubclass(category, RunWarning):
                show_others(message, category, *place, **more)
            elif str(message) not in shown:
                shown.add(str(message))
                print(f"warning: {printable(str(message))}", file=sys.stderr)

        warnings.showwarning = show
        warnings.simplefilter("default", RunWarning, append=True)
        yield
