"""Keep passwords, tokens and keys out of stored runs, which people share."""

import re
from collections.abc import Mapping
from typing import Any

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
