"""Titles that tell the experiments of one page apart."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stability_gap.analysis.pooling import Group
from stability_gap.analysis.ranking import aspect_of
from stability_gap.analysis.summary import Summary
from stability_gap.config.identity import show


def shared_settings(groups: Sequence[Group[Any]], whole: Summary) -> dict[str, str]:
    """Return the settings and conditions that vary in the `whole`, but not among `groups`."""
    shared = {}
    for key in (*whole.keys, *whole.conditions):
        first, *others = (group.conditions.get(key, group.setting(key)) for group in groups)
        if first is not None and all(other == first for other in others):
            shared[key] = show(first)
    return shared


def by_settings(sets: Sequence[Sequence[Group[Any]]], whole: Summary) -> list[str]:
    """Name each set of like configurations by how it is measured, as in "data=fashion_mnist"."""
    titles = []
    for groups in sets:
        shared = shared_settings(groups, whole)
        measured = [key for key in shared if aspect_of(key) or key in whole.conditions]
        titles.append(" ".join(f"{key}={shared[key]}" for key in measured))
    if all(titles) and len(set(titles)) == len(titles):
        return titles
    return [f"experiment {number} {title}".strip() for number, title in enumerate(titles, 1)]


def by_folder(run_folders: Sequence[Sequence[Path]]) -> list[str] | None:
    """Name each set of runs by the folder that it has to itself, if all sets have one."""
    parents = [[folder.absolute().parent for folder in folders] for folders in run_folders]
    try:
        homes = [Path(os.path.commonpath(own)) for own in parents]
    except ValueError:  # They are on several drives.
        return None
    titles = [home.name for home in homes]
    nested = any(home in other.parents for home in homes for other in homes)
    return None if nested or len(set(titles)) < len(titles) else titles
