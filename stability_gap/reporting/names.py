"""The names of configurations in legends and tables: the user's own, or short default ones."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from stability_gap.analysis.conditions import OUTDATED, score_settings
from stability_gap.analysis.filters import Where, matches, setting_name
from stability_gap.analysis.pooling import Group, differing, varying
from stability_gap.analysis.ranking import aspect_of
from stability_gap.config.identity import show
from stability_gap.errors import InputError, suggest

Names = Mapping[str, Where]  # Each name, and the settings of the configurations that get it.
_TARGET = "._target_"
# The settings whose values are clear without their key.
_BY_VALUE = ("name", "optimizer", "method", "mitigation", "data", "adapter")


def name_groups(groups: Sequence[Group[Any]], names: Names | None = None) -> dict[Group[Any], str]:
    """Name each configuration. Those that `names` picks come first, in its order.

    A name that fits several is followed by what tells them apart.
    """
    named: dict[Group[Any], str] = {}
    for name, where in (names or {}).items():
        picked = [g for g in groups if g not in named and matches(_selectable_settings(g), where)]
        if not picked:
            raise InputError(_unused_name_message(name, where, groups))
        for group, rest in short_names(picked, varying(picked, differing(picked))).items():
            named[group] = f"{name} {rest}".rstrip()
    defaults = short_names(groups, differing(groups))
    return named | {g: defaults[g] or "unnamed" for g in groups if g not in named}


def short_names(groups: Sequence[Group[Any]], keys: Sequence[str]) -> dict[Group[Any], str]:
    """Name configurations by their parts and by what is measured, as far as `keys` has those.

    Other keys, such as a learning rate, are added only where two names would be equal.
    """
    main = [key for key in keys if key != "branch.task"]
    main = [key for key in main if "." not in key.removeprefix("branch.") or aspect_of(key)]
    by_name: dict[str, list[Group[Any]]] = {}
    for group in groups:
        by_name.setdefault(spell_settings(group, main, groups), []).append(group)
    names = {}
    for alike in by_name.values():
        details = [key for key in varying(alike, keys) if key not in main]
        for group in alike:
            apart = [f"{key}={show(group.conditions[key])}" for key in group.apart]
            outdated = [f"{OUTDATED}=true"] if group.outdated else []
            words = [spell_settings(group, [*main, *details], groups), *apart, *outdated]
            names[group] = " ".join(filter(None, words))
    return names


def spell_settings(group: Group[Any], keys: Sequence[str], among: Sequence[Group[Any]]) -> str:
    """Write the settings `keys` in short, as in "sgd curriculum lr=0.1".

    A class is written without its module, unless another of `among` has a class of that name.
    """
    words = []
    for key in keys:
        value = group.setting(key)
        if value is not None and key.endswith(_TARGET):
            value = _class_name(str(value), {str(other.setting(key)) for other in among})
        if value is not None and (key, value) != ("mitigation", "none"):
            words.append(show(value) if key in _BY_VALUE else f"{_short_key(key)}={show(value)}")
    return " ".join(words)


def _short_key(key: str) -> str:
    return key.removesuffix(_TARGET).replace("optimizer.", "").removeprefix("mitigation.")


def _class_name(path: str, paths: Collection[str]) -> str:
    """Drop the modules from an import path, unless another of `paths` ends alike."""
    name = path.rpartition(".")[2]
    return name if sum(other.rpartition(".")[2] == name for other in paths) == 1 else path


def _selectable_settings(group: Group[Any]) -> dict[str, Any]:
    """Return the settings and conditions that a name, like a filter, can select by."""
    return (
        {"score": group.score.name} | score_settings(group.score) | group.conditions | group.known
    )


def _unused_name_message(name: str, where: Where, groups: Sequence[Group[Any]]) -> str:
    known = {key: None for group in groups for key in _selectable_settings(group)}
    for key in where:
        if setting_name(key, known) not in known:
            return f"No run has the setting '{key}' of the name '{name}'. {suggest(key, known)}"
    if any(matches(_selectable_settings(group), where) for group in groups):
        return f"Earlier names have taken all that '{name}' fits. Put the narrower name first."
    keys = [setting_name(key, known) for key in where]
    values = {
        key: sorted({show(_selectable_settings(group).get(key)) for group in groups})
        for key in keys
    }
    found = "; ".join(f"{key} = {', '.join(own)}" for key, own in values.items())
    return f"The name '{name}' fits no configuration. They have {found}."
