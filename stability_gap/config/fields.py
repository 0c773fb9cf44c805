"""Declare a key as a dataclass field, and derive its parsing, default and identity from that."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import Any, TypeVar

from stability_gap.errors import ConfigError, suggest
from stability_gap.utils.checks import check_mapping

Check = Callable[[str, Any], Any]  # Takes a key and its value, and returns the value to use.
Schema = TypeVar("Schema")
REQUIRED: Any = object()


class Identity(Enum):
    """A key's part in a run's identity, and so in the name of its folder."""

    ALWAYS = auto()
    # Left out while it has its default, so that a new key renames, redoes and splits no older run.
    IF_CHANGED = auto()
    NEVER = auto()  # The key says how or where a run is made, and not which run.


@dataclass(frozen=True)
class Key:
    check: Check
    default: Any
    identity: Identity
    schema: type | None = None  # The dataclass that declares the keys below this one.
    is_group: bool = False  # Its values come from a folder of conf/.
    required: bool = False


def setting(
    default: Any, check: Check, identity: Identity = Identity.IF_CHANGED, *, is_group: bool = False
) -> Any:
    """Declare a key. One that is always in the identity cannot be left out of a config."""
    return _field(Key(check, default, identity, None, is_group, identity is Identity.ALWAYS))


def section(schema: type) -> Any:
    """Declare a key whose own keys are the fields of `schema`."""

    def check(key: str, value: Any) -> Any:
        return parse(schema, check_mapping(key, value), f"{key}.")

    return _field(Key(check, defaults(schema), Identity.IF_CHANGED, schema))


def group(check: Check, default: Any = REQUIRED, schema: type | None = None) -> Any:
    """Declare a config group. `schema` declares those of its keys that have rules of their own."""
    return _field(Key(check, default, Identity.IF_CHANGED, schema, True, default is REQUIRED))


def _field(key: Key) -> Any:
    return field(metadata={"key": key})


def declared(schema: type) -> dict[str, Key]:
    return {entry.name: entry.metadata["key"] for entry in fields(schema) if entry.metadata}


def parse(schema: type[Schema], values: Mapping[str, Any], prefix: str = "", **more: Any) -> Schema:
    """Check `values`, and return them as an instance of `schema` with the other fields `more`."""
    keys = declared(schema)
    for name in values:
        if name not in keys:
            hint = suggest(f"{prefix}{name}", (prefix + other for other in keys))
            raise ConfigError(f"There is no setting '{prefix}{name}'. {hint}")
    checked = {}
    for name, key in keys.items():
        if key.required and name not in values:
            raise ConfigError(f"The setting '{prefix}{name}' is missing.")
        checked[name] = key.check(prefix + name, values.get(name, key.default))
    return schema(**checked, **more)


def defaults(schema: type) -> dict[str, Any]:
    """Return the default of each key that no config group fills."""
    return {name: key.default for name, key in declared(schema).items() if not key.is_group}


def walk(schema: type, prefix: str = "") -> Iterator[tuple[str, Key]]:
    """Yield each key that has no declared keys below it, by its dotted name."""
    for name, key in declared(schema).items():
        if key.schema is None or key.is_group:
            yield prefix + name, key
        if key.schema is not None:
            yield from walk(key.schema, f"{prefix}{name}.")
