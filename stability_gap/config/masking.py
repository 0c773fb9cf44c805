"""Take the secrets of a run's settings out of other data, and put them back."""

import copy
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from stability_gap.config.identity import identity
from stability_gap.config.secrets import without_secrets


@dataclass(frozen=True)
class Mask:
    """`secrets` are by their stand-ins, which Hydra's grammar takes as text."""

    secrets: dict[str, str]

    @classmethod
    def of(cls, *configs: Mapping[str, Any]) -> Self:
        found = {text for config in configs for text in _hidden(config, without_secrets(config))}
        longest_first = sorted(found, key=lambda text: (-len(text), text))  # One may hold another.
        return cls({f"HIDDEN_{number}_": text for number, text in enumerate(longest_first)})

    def hide(self, data: Any) -> Any:
        """Return `data` with a stand-in wherever its texts hold a secret."""
        return self._replace(data, {text: name for name, text in self.secrets.items()})

    def reveal(self, data: Any) -> Any:
        return self._replace(data, self.secrets)

    def _replace(self, data: Any, replacements: dict[str, str]) -> Any:
        if not replacements:
            return data
        pattern = re.compile("|".join(map(re.escape, replacements)))
        return _map_texts(data, lambda text: pattern.sub(lambda m: replacements[m[0]], text))


def hidden_digest(config: Mapping[str, Any]) -> str | None:
    """Tell apart the runs whose settings differ only where they are stored as hidden.

    A setting such as `model.token=cls` looks like a secret too. This digest is of the same kind as
    that in a folder's name, and gives away no more.
    """
    settings = identity(config)
    if "source" in config or settings == identity(without_secrets(config)):
        return None
    return hashlib.sha256(json.dumps(settings | {"seed": None}).encode()).hexdigest()[:12]


def _hidden(value: Any, shown: Any) -> Iterator[str]:
    """Yield the texts of `value` that `shown`, which is laid out alike, has otherwise."""
    if isinstance(value, Mapping):
        for key in value:
            yield from _hidden(value[key], shown[key])
    elif isinstance(value, list | tuple):
        for pair in zip(value, shown, strict=True):
            yield from _hidden(*pair)
    elif isinstance(value, str) and value != shown:
        yield value


def _map_texts(data: Any, change: Callable[[str], str]) -> Any:
    if isinstance(data, str):
        return change(data)
    if type(data) in (list, tuple):
        return type(data)(_map_texts(item, change) for item in data)
    if isinstance(data, dict):
        changed = copy.copy(data)  # A model's state dict has attributes too.
        for key, item in data.items():
            changed[key] = _map_texts(item, change)
        return changed
    return data
