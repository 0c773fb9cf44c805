"""Turn the settings that a user gives the recorder into plain values for `run.json`."""

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from stability_gap.errors import InputError

_RESERVED = ("source", "name", "seed", "eval", "bounds")


def plain_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy that holds only JSON's types, or raise `InputError`."""
    for key in _RESERVED:
        if key in settings:
            raise InputError(f"settings cannot hold '{key}', which the recorder sets itself.")
    try:
        return json.loads(json.dumps(dict(settings), allow_nan=False, default=_convert))
    except (TypeError, ValueError) as error:
        raise InputError(f"settings must hold finite numbers, text and lists: {error}") from error


def _convert(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"{type(value).__name__} is none of these")
