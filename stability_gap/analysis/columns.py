"""Name the columns of settings, so that none is lost under one of ours."""

from collections.abc import Collection, Mapping, Sequence

from stability_gap.analysis.collect import Problem, note
from stability_gap.analysis.filters import SETTING_PREFIX
from stability_gap.metrics.definitions import LEVELS


def metric_key(name: str) -> str:
    """Accept a metric under its heading in a loss's table too, such as `final` for ACC."""
    return {shown: key for key, shown in LEVELS.items()}.get(name, name)


def setting_columns(keys: Sequence[str], ours: Collection[str]) -> dict[str, str]:
    """Map each setting to its column: its own name, or `settings.NAME` if that is one of `ours`."""
    columns = {key: key for key in keys}
    for key in keys:
        if key in ours:
            name = SETTING_PREFIX + key
            while name in columns.values():
                name = SETTING_PREFIX + name
            columns[key] = name
    return columns


def renaming_notes(columns: Mapping[str, str]) -> list[Problem]:
    """Say which settings `setting_columns` has renamed."""
    return [
        note(f"the setting '{key}' is in the column '{column}', since '{key}' is one of ours")
        for key, column in columns.items()
        if column != key
    ]
