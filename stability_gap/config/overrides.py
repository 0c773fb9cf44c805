"""The shortest command line that composes a stored config again."""

import re
import shlex
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from stability_gap.config.fields import defaults
from stability_gap.config.identity import IMPLIED, RECORDED_ONLY, canonical, flatten, show
from stability_gap.config.schema import Settings

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the checkout's top-level conf/ inside the package.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_GROUPS = ("optimizer", "model", "scenario", "method", "data")
LIST_GROUPS = ("mitigation", "probe")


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
    return removed + [
        f"{'' if key in old else '++'}{key}={typed(value)}"
        for key, value in new.items()
        if key not in old or old[key] != canonical(value)
    ]


def _listed_options(config: Mapping[str, Any], group: str) -> dict[str, Any]:
    """Return the default settings of the built-in mitigations or probes that `config` lists."""
    options: dict[str, Any] = {}
    for name in config.get(group) or ():
        if (path := CONF / group / f"{name}.yaml") in (CONF / group).iterdir():
            options |= _load_yaml(path)
    return options


def overrides_for(config: Mapping[str, Any]) -> list[str]:
    """Return the overrides that compose `config`, except for its output folder and threads."""
    entries = _load_yaml(CONF / "config.yaml")["defaults"]
    chosen = {k: v for entry in entries if isinstance(entry, dict) for k, v in entry.items()}
    words = []
    for group in (group for group in _GROUPS if group in config):
        options = {
            path.stem: _overrides_between({group: config[group]}, {group: _load_yaml(path)})
            for path in sorted((CONF / group).glob("*.yaml"))
        }
        best = min(options, key=lambda name: (len(options[name]), name != chosen[group]))
        if best != chosen[group] or group == "optimizer":
            words.append(f"{group}={best}")
        words += options[best]
    lists = {group: _listed_options(config, group) for group in LIST_GROUPS}
    words += [f"{group}={typed(list(ours))}" for group, ours in lists.items() if ours]
    skipped = (*_GROUPS, "output_dir", "threads", "overwrite")
    wanted, given = (
        {"device": "cpu"} | {key: value for key, value in part.items() if key not in skipped}
        for part in (config, defaults(Settings) | lists)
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
