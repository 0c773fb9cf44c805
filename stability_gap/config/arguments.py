"""Let an argument of a `_target_` be set without Hydra's plus, although no config file has it.

Listing all arguments in the files instead would change the identity of every stored run.
"""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hydra.errors import ConfigCompositionException
from omegaconf import DictConfig

from stability_gap.config.fields import declared
from stability_gap.config.identity import flatten
from stability_gap.config.overrides import LIST_GROUPS
from stability_gap.config.schema import ScenarioConfig, Settings
from stability_gap.config.targets import TargetConfig, resolve

_GROUPS = (name for name, key in declared(Settings).items() if key.is_group)
_WITH_TARGETS = tuple(f"{name}." for name in (*_GROUPS, "hooks", "branch.optimizer"))


def unknown_key(error: Exception) -> str | None:
    """Return the key that Hydra has refused because no file has it, or None for another error."""
    found = re.search(r"Could not override '([^']*)'", str(error))
    return found[1] if found else None


def load_with_arguments(
    load: Callable[[list[str]], DictConfig], overrides: Sequence[str]
) -> tuple[DictConfig, list[str], list[str]]:
    """Compose a config, and add the keys below a `_target_` that it lacks.

    Returns:
        The config, the overrides with a plus where Hydra needs one, and the keys that got it.
        Whether these are arguments is for `is_argument` to say.
    """
    words = list(overrides)
    added: list[str] = []
    while True:
        try:
            return load(words), words, added
        except ConfigCompositionException as error:
            key = unknown_key(error)
            if key is None or key in added or not key.startswith(_WITH_TARGETS):
                raise
            added.append(key)
            words = [f"++{word}" if word.startswith(f"{key}=") else word for word in words]


def is_argument(config: Mapping[str, Any], key: str) -> bool:
    parent, _, name = key.rpartition(".")
    if name != "_target_":
        return key in arguments(config, parent)
    # A new hook, mitigation or probe, or an argument that is an object.
    return parent.rpartition(".")[0] in ("hooks", *LIST_GROUPS) or is_argument(config, parent)


def arguments(config: Mapping[str, Any], parent: str) -> list[str]:
    """Return the keys below `parent` that its `_target_` takes by name, or that we read ourselves.

    A `**kwargs` does not count, since it would swallow a misspelt key.
    """
    target = flatten(config).get(f"{parent}._target_")
    names = ["_recursive_", *(declared(ScenarioConfig) if parent == "scenario" else ())]
    if parent == "branch.optimizer" and target is None:  # It goes on with the first optimizer.
        target = config["optimizer"].get("_target_")
        names += config["optimizer"]
    if not isinstance(target, str):
        return []
    parameters = inspect.signature(resolve(TargetConfig(parent, target, {}))).parameters.values()
    names += [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return [f"{parent}.{name}" for name in names]
