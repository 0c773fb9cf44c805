"""The checks that the schema's keys and groups name. Each takes a key and its value."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from stability_gap.config.fields import Check
from stability_gap.config.targets import TargetConfig
from stability_gap.errors import ConfigError, InputError
from stability_gap.utils.checks import (
    check_bool,
    check_choice,
    check_float,
    check_int,
    check_mapping,
    check_numbers,
    is_number,
)

MAX_TASKS = 10_000
LIST_GROUPS = ("mitigation", "probe")  # The groups that take several options.


def canonical(value: Any) -> Any:
    """Return one hashable spelling per value: 1.0 is 1, and a list is a tuple."""
    if isinstance(value, list | tuple):
        return tuple(map(canonical, value))
    if isinstance(value, Mapping):
        return tuple(sorted(flatten(value).items()))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def flatten(
    config: Mapping[str, Any], prefix: str = "", spell: Callable[[Any], Any] = canonical
) -> dict[str, Any]:
    """Return the values by the dotted keys that the command line uses."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.", spell)
        else:
            flat[f"{prefix}{key}"] = spell(value)
    return flat


def integer(least: int, most: int = 2**63 - 1) -> Check:
    return partial(check_int, least=least, most=most)


def above(low: float, below: float = math.inf) -> Check:
    return partial(check_float, low=low, high=below, ends=False)


def one_of(*choices: str) -> Check:
    return lambda key, value: check_choice(key, value, *choices)


def optional(check: Check) -> Check:
    return lambda key, value: None if value is None else check(key, value)


def anything(key: str, value: Any) -> Any:
    return value


def path(key: str, value: Any) -> Path:
    if not (isinstance(value, str) or is_number(value)) or value == "":
        raise ConfigError(f"{key} must be a path, not {value!r}.")
    return Path(str(value)).expanduser()


def sample_count(key: str, value: Any) -> int | None:
    return None if value == "all" else check_int(key, value, 1)


def step_counts(key: str, value: Any) -> int | tuple[int, ...]:
    if isinstance(value, list):
        counts = tuple(check_int(f"Each of {key}", steps, 0) for steps in value)
        if not any(counts) or 0 in counts[counts.count(0) :]:
            raise InputError(
                f"Each of {key} must be at least 1. Only the first tasks may have 0 steps, which "
                "says that the model has learnt them in the past."
            )
        return counts
    return check_int(key, value, 1)


def patterns(key: str, value: Any) -> tuple[str, ...]:
    """Take a list of names or patterns. Hydra reads a layer's name such as 1 as a number."""
    items = value if isinstance(value, list) else [value]
    if not all(type(item) in (str, int) for item in items):
        raise ConfigError(
            f"{key} must be a list of names, such as '{key}=[backbone]', not {value!r}. Quote a "
            "name that looks like a number."
        )
    return tuple(map(str, items))


def factors(key: str, value: Any) -> dict[str, float]:
    given = flatten(check_mapping(key, value))
    return {name: check_float(f"{key}.{name}", factor, 0) for name, factor in given.items()}


def target(key: str, value: Any) -> TargetConfig:
    arguments = check_mapping(key, value)
    name = arguments.pop("_target_", None)
    if not isinstance(name, str):
        raise ConfigError(f"{key}._target_ must be the import path of a class or function.")
    for argument, given in arguments.items():
        for number in given if isinstance(given, list) else [given]:
            if is_number(number) and not math.isfinite(number):
                raise InputError(f"{key}.{argument} must be finite, not {given}.")
    return TargetConfig(key, name, arguments)


def targets(key: str, value: Any) -> dict[str, TargetConfig]:
    return {name: target(f"{key}.{name}", v) for name, v in check_mapping(key, value).items()}


def named_target(key: str, value: Any) -> TargetConfig:
    arguments = check_mapping(key, value)
    if not isinstance(arguments.pop("name", None), str):
        raise ConfigError(f"{key}.name must be text: it is the label in tables.")
    return target(key, arguments)


def optimizer(key: str, value: Any) -> TargetConfig:
    arguments = check_mapping(key, value)
    if "betas" in arguments:
        betas = check_numbers(f"{key}.betas", arguments["betas"], "[0.9,0.99]")
        if len(betas) != 2 and str(arguments.get("_target_")).startswith("torch.optim."):
            raise ConfigError(f"{key}.betas needs two numbers: '{key}.betas=[0.9,0.99]'.")
        arguments["betas"] = [float(beta) for beta in betas]  # torch refuses an int beside a float.
    check_bool(f"{key}.nesterov", arguments.get("nesterov", False))
    for name in ("lr", "momentum", "alpha"):
        number = arguments.get(name, 0)
        if not is_number(number):
            raise ConfigError(f"{key}.{name} must be a number, not {number!r}.")
        if number < 0:
            raise InputError(f"{key}.{name} must not be negative, but is {number}.")
    return named_target(key, arguments)


def model(key: str, value: Any) -> TargetConfig:
    arguments = check_mapping(key, value)
    if "hidden" in arguments:
        widths = check_numbers(f"{key}.hidden", arguments["hidden"], "[400,400]")
        arguments["hidden"] = [check_int(f"Each of {key}.hidden", w, 1, 2**30) for w in widths]
    return target(key, arguments)


def scenario_target(key: str, value: Mapping[str, Any]) -> TargetConfig:
    arguments = dict(value)
    if "angles" in arguments and not check_numbers(f"{key}.angles", arguments["angles"], "[0,50]"):
        raise InputError(f"{key}.angles is empty. Give one angle per task, such as [0,50].")
    if str(arguments.get("_target_")).startswith("stability_gap.") and "tasks" in arguments:
        arguments["tasks"] = check_int(f"{key}.tasks", arguments["tasks"], 1, MAX_TASKS)
    return target(key, arguments)
