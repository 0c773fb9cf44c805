"""Which settings make a run the run it is, and the folder name that follows from them."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from stability_gap.config.fields import REQUIRED, Identity, walk
from stability_gap.config.schema import Settings
from stability_gap.config.values import flatten

_IN_NAME = ("method.name", "data.name", "switch")
RECORDED_ONLY = frozenset(name for name, key in walk(Settings) if key.identity is Identity.NEVER)
# Keys that are left out of the identity while they have these values.
IMPLIED = flatten(
    {
        name: key.default
        for name, key in walk(Settings)
        if key.identity is Identity.IF_CHANGED and key.default is not REQUIRED
    }
)


def implied(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults that a run's identity leaves out. A recording or a log has none."""
    return {} if "source" in settings else IMPLIED


def identity(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flat settings that tell this run from others, without implied defaults."""
    defaults = implied(config)
    ignored = () if "source" in config else RECORDED_ONLY
    return {
        key: value
        for key, value in sorted(flatten(config).items())
        if key not in ignored and not (key in defaults and defaults[key] == value)
    }


def without_score(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a trained run's config as it was composed. Its `eval.score` follows from its data."""
    evaluation = {key: value for key, value in config.get("eval", {}).items() if key != "score"}
    return {**config, "eval": evaluation}


def show(value: Any) -> str:
    """Spell a canonical value as it would be typed in an override."""
    if isinstance(value, tuple):
        return f"[{','.join(map(show, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def folder_name(config: Mapping[str, Any]) -> str:
    """Name a run, as in `sgd_lr0.1_momentum0.9_seed0_3f2a9c1b7d04`. This must never change."""
    settings = identity(config)
    digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:12]
    words = [str(settings.get("name", settings.get("optimizer.name", "run")))]
    words += [
        f"{key}{show(settings[f'optimizer.{key}'])}"
        for key in ("lr", "momentum", "alpha", "betas")
        if f"optimizer.{key}" in settings
    ]
    words += [str(settings[key]) for key in _IN_NAME if key in settings and "source" not in config]
    label = re.sub(r"[^A-Za-z0-9._]+", "-", "_".join(words))[:48].strip("-._")
    return f"{label or 'run'}_seed{show(settings.get('seed'))}_{digest}"
