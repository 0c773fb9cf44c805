"""Call what a `_target_` names, with errors that point at the setting."""

import inspect
import pkgutil
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stability_gap.errors import ConfigError, InputError, suggest

_LIBRARIES = ("stability_gap", "torch", "pytorch_optimizer", "schedulefree")  # Those of conf/.
_user_packages: set[str] = set()  # All others that a `_target_` has named.


@dataclass(frozen=True)
class TargetConfig:
    """A class or function by its import path, with its keyword arguments."""

    group: str
    target: str
    arguments: dict[str, Any]

    @property
    def is_builtin(self) -> bool:
        return self.target.startswith("stability_gap.")


def resolve(config: TargetConfig) -> Callable[..., Any]:
    package = config.target.replace(":", ".").partition(".")[0]
    if package not in _LIBRARIES:
        _user_packages.add(package)
    try:
        return pkgutil.resolve_name(config.target)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"Cannot import {config.group}._target_={config.target}: {error}"
        ) from error


def instantiate(config: TargetConfig, *given: Any, call: Callable[..., Any] | None = None) -> Any:
    """Call the target with `given` and its arguments, through `call(target, ...)` if there is one.

    Hydra's own `instantiate` would turn `given` into config nodes, so it makes only the arguments
    that have a `_target_` themselves, and only under `_recursive_: true`.
    """
    target = resolve(config)
    arguments = dict(config.arguments)
    if arguments.pop("_recursive_", False):
        arguments = _instantiate_nested(config.group, arguments)
    try:
        _check_names(config, target, arguments, len(given))
        return call(target, *given, **arguments) if call else target(*given, **arguments)
    except InputError:
        raise
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        raise InputError(f"The {config.group} settings were refused: {error}") from error


def _instantiate_nested(group: str, arguments: dict[str, Any]) -> dict[str, Any]:
    import hydra  # Those who only read stored runs import this module too.

    try:
        return hydra.utils.instantiate(arguments, _convert_="all")
    except hydra.errors.InstantiationException as error:
        raise InputError(f"The {group} settings were refused: {error}") from error


def _check_names(
    config: TargetConfig, target: Callable[..., Any], arguments: dict[str, Any], positional: int
) -> None:
    parameters = inspect.signature(target).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    names = [f"{config.group}.{name}" for name in list(parameters)[positional:]]
    for key in arguments:
        if key not in parameters:
            hint = suggest(f"{config.group}.{key}", names)
            raise ConfigError(f"{config.target} takes no '{key}'. {hint}")


def user_traceback(error: BaseException | None) -> str | None:
    """Return the traceback of an error or its cause, if it passed through a user's own code."""
    while error is not None:
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames}
        if packages & _user_packages:
            return "".join(traceback.format_exception(error))
        error = error.__cause__
    return None
