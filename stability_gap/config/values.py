"""The checks that the schema's keys and groups name. Each takes a key and its value."""

import math
from collections.abc import Mapping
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
        return tuple(check_int(f"Each of {key}", steps, 1) for steps in value)
    return check_int(key, value, 1)


def without_nulls(key: str, value: Any) -> dict[str, Any]:
    return {name: item for name, item in check_mapping(key, value).items() if item is not None}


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
