"""Keep passwords, tokens and keys out of stored runs, which people share.

`without_secrets` removes them for good. A `Mask` replaces them by placeholders and can put them
back, which checkpoints and the jobs of a sweep need.
"""

import copy
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from stability_gap.config.identity import identity

HIDDEN = "(hidden)"

# How the name of a secret ends, as in `hub_token`, `apiKey` or `--db-password`.
_SECRET_NAME = (
    r"(?:(?<!bos_)(?<!eos_)(?<!pad_)(?<!unk_)(?<!sep_)(?<!cls_)(?<!mask_)token"
    r"|secrets?|pass(?:word|wd|phrase)|(?<![a-z])(?:pwd|pat|auth|sig)|credentials?|cookie"
    r"|authorization|signature"
    r"|(?:api|access|account|auth|client|hf|license|openai|private|secret|wandb)[-_.]?key(?:_id)?"
    r"|(?<![\w-])key)"
)
_NAME = re.compile(_SECRET_NAME + "$", re.IGNORECASE)
_IN_TEXT = re.compile(
    "|".join(
        [
            rf"(?P<name>(?i:{_SECRET_NAME})=|Bearer )[^\s&'\"]+",
            r"(?<=://)[^/@\s]+(?=@)",  # The user and password of a URL.
            # What providers put at the start of their tokens.
            r"(?<![A-Za-z0-9])(?:hf_|gh[pousr]_|AKIA|ASIA)[A-Za-z0-9]{16,}",
            r"(?<![A-Za-z0-9])(?:sk-|github_pat_|glpat-|xox[a-z]-|AIza|wandb_v1_|eyJ)[\w.-]{20,}",
        ]
    )
)


def without_secrets(value: Any, name: str = "") -> Any:
    """Return a copy of JSON-like data in which whatever may be a secret is `HIDDEN`.

    That is any text under the `name` of a secret, and any part of a text that looks like one.
    Numbers stay, so that a setting such as `first_token=3` still tells runs apart.
    """
    is_secret = bool(_NAME.search(name))
    if isinstance(value, Mapping):
        return {
            key: without_secrets(item, name if is_secret else str(key))
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [without_secrets(item, name) for item in value]
    if not isinstance(value, str) or not value:
        return value
    if is_secret:
        return HIDDEN
    return _IN_TEXT.sub(lambda match: (match["name"] or "") + HIDDEN, value)


@dataclass(frozen=True)
class Mask:
    """The secrets of some configs, by their placeholders, which are plain text to Hydra."""

    secrets: dict[str, str]

    @classmethod
    def of(cls, *configs: Mapping[str, Any]) -> Self:
        """Collect every text that `without_secrets` would change in these configs."""
        found = {
            text for config in configs for text in _hidden_texts(config, without_secrets(config))
        }
        longest_first = sorted(found, key=lambda text: (-len(text), text))  # One may hold another.
        return cls({f"HIDDEN_{number}_": text for number, text in enumerate(longest_first)})

    def hide(self, data: Any) -> Any:
        """Return `data` with a placeholder wherever one of its texts contains a secret."""
        return self._replace(data, {text: name for name, text in self.secrets.items()})

    def reveal(self, data: Any) -> Any:
        """Undo `hide`."""
        return self._replace(data, self.secrets)

    def _replace(self, data: Any, replacements: dict[str, str]) -> Any:
        if not replacements:
            return data
        pattern = re.compile("|".join(map(re.escape, replacements)))
        return _map_texts(data, lambda text: pattern.sub(lambda m: replacements[m[0]], text))


def hidden_digest(config: Mapping[str, Any]) -> str | None:
    """Return a digest that tells apart runs whose settings differ only in hidden values.

    A setting such as `model.token=cls` looks like a secret too. The digest gives away no more than
    the one in the folder's name. It is None if nothing is hidden.
    """
    settings = identity(config)
    if "source" in config or settings == identity(without_secrets(config)):
        return None
    return hashlib.sha256(json.dumps(settings | {"seed": None}).encode()).hexdigest()[:12]


def _hidden_texts(value: Any, shown: Any) -> Iterator[str]:
    """Yield the texts of `value` that differ in `shown`, its copy without secrets."""
    if isinstance(value, Mapping):
        for key in value:
            yield from _hidden_texts(value[key], shown[key])
    elif isinstance(value, list | tuple):
        for pair in zip(value, shown, strict=True):
            yield from _hidden_texts(*pair)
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
