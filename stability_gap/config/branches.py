"""The keys below `branch`, and the config that they give from the branch's switch on."""

from collections.abc import Mapping
from typing import Any

from stability_gap.config.values import LIST_GROUPS, flatten
from stability_gap.errors import ConfigError

# Every config has these keys, and null means "as before" in them. Elsewhere null is a value.
UNCHANGED: dict[str, Any] = {
    "optimizer": {"lr": None},
    "switch": None,
    "schedule": {"warmup": None, "decay": None},
    "clip": None,
}
_OWN_KEYS = ("task", "steps", "seed")
_COLLECTIONS = (*LIST_GROUPS, "hooks", "lr_factors")  # A branch empties these by `[]`.
# The keys that no branch can change, by the reason.
_FIXED = {
    "it decides the model": ("model", "adapter", "normalise", "init_seed", "init_weights"),
    "the trunk has trained on these data": ("data",),
    "the curves would jump to other test examples": ("eval.samples", "eval.resample", "eval.split"),
    "it says how or where the whole run is made": (
        *("output_dir", "overwrite", "save_weights", "checkpoint_every", "device", "threads"),
        *("accelerate", "stack", "eval.engine", "branch"),
    ),
}


def given_keys(config: Mapping[str, Any]) -> list[str]:
    """Return the dotted keys below `branch` that have been set."""
    may_be_null = (*_OWN_KEYS, *flatten(UNCHANGED))
    flat = flatten(config.get("branch", {}))
    return [key for key, value in flat.items() if value is not None or key not in may_be_null]


def check_changes(config: Mapping[str, Any]) -> None:
    """Refuse the keys that a branch cannot change."""
    for key in given_keys(config):
        for reason, fixed in _FIXED.items():
            if key != "data.augment" and any(f"{key}.".startswith(f"{name}.") for name in fixed):
                raise ConfigError(f"A branch cannot change {key}: {reason}. Set {key} instead.")


def branch_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config with its branch's changes applied, and without the branch."""
    changes = _without_unchanged(config["branch"], dict.fromkeys(_OWN_KEYS) | UNCHANGED)
    changed = {key: value for key, value in config.items() if key != "branch"}
    for key, change in changes.items():
        if key in _OWN_KEYS:
            continue
        if key in _COLLECTIONS and change == {}:  # A run's identity has no empty mappings.
            raise ConfigError(f"To remove the trunk's {key}, write 'branch.{key}=[]'.")
        if key in _COLLECTIONS and change == []:
            changed[key] = {}
        elif key in LIST_GROUPS and _names_new_parts(change):  # As choosing the group would.
            changed[key] = {
                name: _merged(config.get(key, {}).get(name), change[name]) for name in change
            }
        else:
            changed[key] = _merged(config.get(key), change)
    return changed


def _without_unchanged(changes: Any, placeholders: Any) -> Any:
    if not (isinstance(changes, Mapping) and isinstance(placeholders, Mapping)):
        return changes
    return {
        key: _without_unchanged(value, placeholders.get(key))
        for key, value in changes.items()
        if value is not None or key not in placeholders
    }


def _names_new_parts(changes: Any) -> bool:
    parts = changes.values() if isinstance(changes, Mapping) else ()
    return any(isinstance(part, Mapping) and "_target_" in part for part in parts)


def _merged(before: Any, changes: Any) -> Any:
    """Apply `changes` key by key. A part with a `_target_` keeps no argument of the old one."""
    if not (isinstance(before, Mapping) and isinstance(changes, Mapping)):
        return changes
    if "_target_" in changes:
        before = {"name": before["name"]} if "name" in before else {}
    return {**before, **{key: _merged(before.get(key), value) for key, value in changes.items()}}
