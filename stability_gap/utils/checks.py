"""Checks of single settings, with messages that name the key."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from stability_gap.errors import ConfigError, InputError, suggest


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def check_int(key: str, value: Any, least: int, most: int = 2**63 - 1) -> int:
    if not is_number(value) or not math.isfinite(value) or value != int(value):
        raise ConfigError(f"{key} must be a whole number, not {value!r}.")
    if value < least:
        raise InputError(f"{key} must be at least {least}, not {value}.")
    if value > most:
        raise InputError(f"{key} must be at most {most}, not {value}.")
    return int(value)


def check_float(
    key: str, value: Any, low: float, high: float = math.inf, ends: bool = True
) -> float:
    """Return a finite number, which may equal `low` or `high` only with `ends`."""
    if not is_number(value):
        raise ConfigError(f"{key} must be a number, not {value!r}.")
    if not math.isfinite(value) or not (low <= value <= high if ends else low < value < high):
        above = f"{'at least' if ends else 'above'} {low:g}"
        below = "" if math.isinf(high) else f" and {'at most' if ends else 'below'} {high:g}"
        raise InputError(f"{key} must be {above}{below}, not {value}.")
    return float(value)


def check_choice(key: str, value: Any, *choices: str) -> str:
    if value not in choices:
        raise ConfigError(f"{key} cannot be {value!r}. {suggest(str(value), choices)}")
    return value


def check_bool(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{key} must be true or false, not {value!r}.")
    return value


def check_numbers(key: str, value: Any, example: str) -> list[Any]:
    if not isinstance(value, list) or not all(map(is_number, value)):
        raise ConfigError(
            f"{key} must be a list of numbers, not {value!r}. Write it in brackets: "
            f"'{key}={example}'."
        )
    return value


def check_mapping(key: str, value: Any) -> dict[str, Any]:
    """Return a copy of a group of settings."""
    if not isinstance(value, Mapping):
        raise ConfigError(f"{key} is a group of settings and cannot be {value!r}.")
    return dict(value)
