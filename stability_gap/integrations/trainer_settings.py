"""A trainer's settings that affect the training, as they go into a recording's name and config."""

import enum
import inspect
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from stability_gap.config.secrets import without_secrets
from stability_gap.integrations.remedies_data import ReplayMix
from stability_gap.recording.optimizers import innermost

TrainerSettings = dict[str, Any]
_LATER = "from_step_"  # With a step, the key of what a later fit or a resumed one has changed.
_LENGTHS = ("max_steps", "max_epochs", "num_train_epochs")  # Each fit may have its own.
# Words in the name of a setting that differs between seeds or machines, or changes no update.
_IRRELEVANT = re.compile(
    r"(^|_)(seeds?|dirs?|paths?|files?|folder|root|cache|output|run|job|project|tags?|log|logs"
    r"|logging|verbose|report|wandb|hub|save|resume|eval|predict|generation|device|proc"
    r"|workers|(local|global|node)_rank|last_epoch|foreach|fused|capturable|differentiable)(_|$)"
)


def relevant(settings: Mapping[str, Any]) -> TrainerSettings:
    """Return the settings that are plain values, and by their names affect the training."""
    found: TrainerSettings = {}
    for key, value in settings.items():
        value = value.value if isinstance(value, enum.Enum) else value
        if not isinstance(key, str) or _IRRELEVANT.search(key):
            continue
        if isinstance(value, Mapping):
            found[key] = relevant(value)
        elif isinstance(value, list | tuple) and all(map(_is_plain, value)):
            found[key] = list(map(_plain, value))
        elif _is_plain(value):
            found[key] = _plain(value)
    return found


def arguments_of(part: Any) -> TrainerSettings:
    """Return the arguments that a scheduler or a plugin keeps under their own names."""
    names = inspect.signature(type(part).__init__).parameters
    return relevant({name: value for name, value in vars(part).items() if name in names})


def optimizer_settings(optimizer: Any, has_stepped: bool = True) -> TrainerSettings:
    """Return an optimizer's class and arguments, with a list where its groups differ.

    Once it may have stepped, its groups hold scheduled values and counters. Then only their
    `initial_lr` and `weight_decay` are read.
    """
    inner = innermost(optimizer)
    settings: TrainerSettings = {"name": type(inner).__name__}
    for key, default in getattr(inner, "defaults", {}).items():
        is_read = not has_stepped or key == "weight_decay"
        values = []
        for group in inner.param_groups:
            value = group.get(f"initial_{key}", group.get(key) if is_read else default)
            value = value.tolist() if hasattr(value, "tolist") else value
            if value not in values:
                values.append(value)
        settings[key] = values[0] if len(values) == 1 else values
    return relevant(settings)


def remedy_settings(callbacks: Iterable[Any], train_dataset: Any) -> TrainerSettings | None:
    """Return the settings of what `add_remedies` has given a trainer, and of a `ReplayMix`."""
    settings: TrainerSettings = {}
    for callback in callbacks:
        settings |= getattr(callback, "recorded_settings", {})
    if isinstance(train_dataset, ReplayMix):
        settings["ReplayMix"] = {"old_share": train_dataset.old_share, "ramp": train_dataset.ramp}
    return relevant(settings) or None


def with_changes(earlier: TrainerSettings, now: TrainerSettings, step: int) -> TrainerSettings:
    """Return the settings of a recording that goes on at `step`, under the settings `now`."""
    in_force = dict(earlier)
    later = (key for key in earlier if key.startswith(_LATER))
    for key in sorted(later, key=lambda key: int(key.removeprefix(_LATER))):
        in_force |= earlier[key]
    changes = {
        key: value
        for key, value in without_secrets(now).items()
        if in_force.get(key, value) != value and not key.startswith((*_LENGTHS, _LATER))
    }
    key = f"{_LATER}{step}"
    return earlier | {key: earlier.get(key, {}) | changes} if changes else earlier


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str)


def _plain(value: Any) -> Any:
    """Return a value as JSON holds it. A checkpoint must not hold NumPy's floats either."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    return value
