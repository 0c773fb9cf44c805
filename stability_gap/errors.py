"""Errors that users can act on, and helpers for their messages."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A setting or a file cannot be used. The message names the cause."""


class ConfigError(InputError):
    """A key is unknown or holds the wrong kind of value: the command is wrong, not one run."""


class RunWarning(UserWarning):
    """A run was left out of a result, or needs care."""


def suggest(word: str, valid: Iterable[str]) -> str:
    """A sentence that names the nearest valid word, or else all of them."""
    names = sorted(valid)
    same_end = (name for name in names if name.rpartition(".")[2] == word.rpartition(".")[2])
    nearest = difflib.get_close_matches(word, names, n=1) or sorted(same_end, key=len)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names)}."


def printable(text: str) -> str:
    """Line breaks and terminal escapes, spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def describe(error: BaseException) -> str:
    """One line on why a run failed."""
    text = " ".join(str(error).split())
    return text if isinstance(error, InputError | OSError) else f"{type(error).__name__}: {text}"
