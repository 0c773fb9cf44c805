"""Accept three kinds of override that Hydra would refuse or misread.

An argument of a `_target_` needs no plus, although no config file lists it. Listing all arguments
in the files instead would change the identity of every stored run. A branch chooses a group as
`branch.method=replay`, for Hydra's `+method@branch.method=replay`. And a path needs no quotes,
although Hydra's grammar would read some paths as something else.
"""

import inspect
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import ConfigCompositionException, HydraException
from omegaconf import DictConfig

from stability_gap.config.branches import branch_config
from stability_gap.config.fields import declared
from stability_gap.config.schema import OWN_DATA_KEYS, ScenarioConfig, Settings
from stability_gap.config.targets import TargetConfig, resolve
from stability_gap.config.values import LIST_GROUPS, flatten
from stability_gap.errors import InputError

_GROUPS = (name for name, key in declared(Settings).items() if key.is_group)
_WITH_TARGETS = tuple(f"{name}." for name in (*_GROUPS, "hooks"))
_OPEN = (*_WITH_TARGETS, "branch.", "lr_factors")  # Below these, keys are added without a plus.
_BRANCH_GROUP = re.compile(r"\+*branch\.(optimizer|method|scenario|mitigation|probe)=(?!\{|\[\]$)")
PATH_KEYS = ("output_dir", "init_weights", "data.path", "data.root", "model.id")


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
    words = list(map(_in_hydras_words, overrides))
    added: list[str] = []
    while True:
        try:
            return load(words), words, added
        except ConfigCompositionException as error:
            key = unknown_key(error)
            if key is None or key in added or not key.startswith(_OPEN):
                raise
            added.append(key)
            words = [f"++{word}" if word.startswith(f"{key}=") else word for word in words]


def _in_hydras_words(override: str) -> str:
    if found := _BRANCH_GROUP.match(override):
        group = found[1]
        plus = "" if group == "optimizer" else "+"  # Only that one is in the defaults list.
        return f"{plus}{group}@branch.{group}={override[found.end() :]}"
    return override


def is_argument(config: Mapping[str, Any], key: str) -> bool:
    """Say whether a key that was added may stay. The schema checks those outside a `_target_`."""
    if key.startswith("branch."):
        key = key.removeprefix("branch.")
        return key in flatten(config) or is_argument(branch_config(config), key)
    if not key.startswith(_WITH_TARGETS):
        return True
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
    read_by_us = {"scenario": tuple(declared(ScenarioConfig)), "data": OWN_DATA_KEYS}
    names = ["_recursive_", *read_by_us.get(parent, ())]
    if not isinstance(target, str):
        return []
    parameters = inspect.signature(resolve(TargetConfig(parent, target, {}))).parameters.values()
    names += [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return [f"{parent}.{name}" for name in names]


def quote_path(override: str, is_sweep: bool) -> str:
    """Quote a path that Hydra would refuse, or read as a number such as 2025_01_15.

    In a sweep, commas separate several paths. Elsewhere they are refused, since either was meant.
    """
    key, equals, text = override.partition("=")
    if key.lstrip("+") not in PATH_KEYS or not equals or text.startswith(("'", '"')):
        return override
    if "," not in text:
        return override if _reads_as_typed(text) else f"{key}={_quoted(text)}"
    if "${" in text or "'" in text or '"' in text:  # The user is writing Hydra's grammar.
        return override
    if not is_sweep:
        raise InputError(
            f"{key} has several values. To sweep, add --multirun. For one path with a comma, "
            f"write {shlex.quote(f'{key}={_quoted(text)}')}."
        )
    if text.startswith(("choice(", "range(")):
        return override
    paths = (path.strip() for path in text.split(","))
    return f"{key}={','.join(path if _reads_as_typed(path) else _quoted(path) for path in paths)}"


def _reads_as_typed(text: str) -> bool:
    try:
        value = OverridesParser.create().parse_override(f"path={text}").value()
    except HydraException:
        return False
    return value is None or isinstance(value, str) or (type(value) is int and str(value) == text)


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.double).with_quotes()
