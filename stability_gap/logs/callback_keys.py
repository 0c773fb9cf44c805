"""The curves that `GapCallback` passes on to a user's logger, as `gap/<score>/<task>`.

Their steps count completed updates under every logger, and their accuracies are in percent.
"""

import re
from collections.abc import Iterable

from stability_gap.errors import InputError
from stability_gap.metrics.scores import Score

_PREFIX = r"(?:train/)?gap/"  # Hugging Face puts "train/" before a key on its way to a logger.


def score_name(name: str) -> str | None:
    """Return the score that a callback's key states, or None for any other name."""
    found = re.match(rf"{_PREFIX}([^/]+)/.", name)
    return found[1] if found else None


def holds(name: str, score: Score) -> bool:
    """Whether the name is a callback's key for this score."""
    return bool(re.match(rf"{_PREFIX}{re.escape(score.name)}/.", name, re.IGNORECASE))


def wrote(names: Iterable[str]) -> bool:
    """Whether the tasks of these names are a callback's. Raises `InputError` if only some are."""
    ours = {score_name(name) is not None for name in names}
    if len(ours) > 1:
        raise InputError(
            "--columns mixes GapCallback's curves with others, whose steps and units may differ. "
            "Choose only one kind."
        )
    return True in ours
