"""The shortest command line that composes a stored config again."""

import re
import shlex
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from stability_gap.config.fields import defaults
from stability_gap.config.identity import IMPLIED, RECORDED_ONLY, show, without_score
from stability_gap.config.schema import Settings
from stability_gap.config.values import LIST_GROUPS, canonical, flatten

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the checkout's top-level conf/ inside the package.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_GROUPS = ("optimizer", "model", "adapter", "scenario", "method", "data")


@cache
def _load_yaml(path: Path) -> Any:
    return OmegaConf.to_container(OmegaConf.load(path))


def typed(value: Any) -> str:
    """Spell a value in the grammar of Hydra's overrides."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{typed(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(typed, value))}]"
    if not isinstance(value, str):
        return show(value)
    if re.fullmatch(r"(?!(?i:null|true|false|inf|nan)$)[A-Za-z_/][\w./-]*", value, re.ASCII):
        return value
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return "'" + re.sub(r"(\\*)('|\Z)", lambda m: 2 * m[1] + "\\'" * len(m[2]), text) + "'"


def _overrides_between(wanted: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    """Return the overrides that turn the config `given` into `wanted`."""
    new = flatten(wanted, spell=lambda value: value)
    old = flatten(given)
    new = {key: IMPLIED[key] for key in old if key in IMPLIED} | new
    removed = [f"~{key}" for key in old if key not in new and key not in RECORDED_ONLY]
    words = []
    for key, value in new.items():
        parent, is_factor, pattern = key.partition("lr_factors.")
        if is_factor:  # A pattern is no key in Hydra's grammar.
            words.append(f"++{parent}lr_factors={typed({pattern: value})}")
        elif key not in old or old[key] != canonical(value):
            words.append(f"{'' if key in old else '++'}{key}={typed(value)}")
    return removed + words


def _listed_options(config: Mapping[str, Any], group: str) -> dict[str, Any]:
    """Return the default settings of the built-in mitigations or probes that `config` lists."""
    options: dict[str, Any] = {}
    for name in config.get(group) or ():
        if (path := CONF / group / f"{name}.yaml") in (CONF / group).iterdir():
            options |= _load_yaml(path)
    return options


def _option(group: str, name: str) -> dict[str, Any]:
    """Return the settings of a group's option. A global file sets keys outside its group too."""
    content = _load_yaml(CONF / group / f"{name}.yaml")
    return content if group in content else {group: content}


def _nearest_option(config: Mapping[str, Any], group: str, default: str | None) -> str:
    def distance(name: str) -> tuple[int, bool]:
        overrides = _overrides_between({group: config[group]}, {group: _option(group, name)[group]})
        return len(overrides), name != default

    return min(sorted(path.stem for path in (CONF / group).glob("*.yaml")), key=distance)


def overrides_for(config: Mapping[str, Any]) -> list[str]:
    """Return the overrides that compose `config`, except for its output folder and threads."""
    entries = _load_yaml(CONF / "config.yaml")["defaults"]
    usual = {k: v for entry in entries if isinstance(entry, dict) for k, v in entry.items()}
    chosen = {g: _nearest_option(config, g, usual[g]) for g in _GROUPS if config.get(g)}
    lists = {group: _listed_options(config, group) for group in LIST_GROUPS}
    given = defaults(Settings) | lists
    for group, name in chosen.items():
        for key, values in _option(group, name).items():
            if key != "defaults":
                given[key] = given.get(key, {}) | values
    words = []
    for group, name in chosen.items():
        if name != usual[group] or group == "optimizer":
            words.append(f"{group}={name}")
        words += _overrides_between({group: config[group]}, {group: given[group]})
    words += [f"{group}={typed(list(ours))}" for group, ours in lists.items() if ours]
    skipped = (*_GROUPS, "output_dir", "threads", "overwrite")
    wanted, given = (
        {"device": "cpu"} | {key: value for key, value in part.items() if key not in skipped}
        for part in (without_score(config), given)
    )
    return words + _overrides_between(wanted, given)


def command_for(record: Mapping[str, Any]) -> str:
    """Return the shell command that makes the run with this run.json again."""
    if "source" in record["config"]:
        return str(record.get("command") or "")
    words = overrides_for(record["config"])
    if (threads := record["training_threads"]) != 1:  # They decide how sums round.
        words.append(f"threads={threads}")
    return shlex.join(["python", "-m", "stability_gap.train", *words])
