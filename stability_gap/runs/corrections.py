"""Recognise stored runs that today's code would not make.

A correction changes what a setting computes, but not the run's name. Each run therefore records
the `REVISION` that it was trained under, and one without that key has revision 0.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from stability_gap.config.identity import flatten
from stability_gap.runs.store import Run

REVISION = 2
OUTDATED_SUFFIX = ".outdated"  # Of the folder that an outdated run is moved to.
MODEL_CHECKED = ".model_checked"  # In the folder of a run whose doubt has been settled.
SUPERSEDED = ".superseded"  # In `output_dir`: the runs that a user's earlier code or data made.
# In the folder of a run that was stored without digests of the user's code and data: those that
# its training command found when it first saw the run.
FIRST_SEEN = "first_seen.json"
FIRST_SEEN_VERSION = 1

# By `_target_`: the revision that corrected it, and what was wrong before.
_CORRECTED = {
    "Muon": (1, "Muon trained the head, and no convolution"),
    "GEM": (1, "GEM's projection lacked its authors' ridge"),
    "ERACE": (2, "ER-ACE did not replay the newest task, and so never learnt it"),
}
_UNCHECKED_MODEL = (
    "the tuned path took its model unchecked, and trained another network if that has shared, "
    "patched or hooked layers"
)


def latest_correction(config: Mapping[str, Any]) -> tuple[int, str]:
    """Return the last revision that changed what `config` computes, and why, or `(0, "")`."""
    targets = (str(value) for key, value in flatten(config).items() if key.endswith("._target_"))
    names = (target.rpartition(".")[2] for target in targets if target.startswith("stability_gap."))
    return max((_CORRECTED[name] for name in names if name in _CORRECTED), default=(0, ""))


def outdated_reason(run: Run) -> str | None:
    """Return why the run is known to differ from what its settings compute today, or None."""
    if "source" in run.config:
        return None
    revision, fault = latest_correction(run.config)
    if run.record.get("revision", 0) < revision:
        return fault
    return doubt_reason(run) if OUTDATED_SUFFIX in run.folder.suffixes[-2:] else None


def doubt_reason(run: Run) -> str | None:
    """Return why the run may be outdated, where only the user's own code can tell, or None.

    The training command settles this: it builds the model and looks at its layers.
    """
    target = str(flatten(run.config).get("model._target_", "stability_gap."))
    was_tuned = run.record.get("engine") in ("tuned", "reference") and not run.record.get(
        "fallback"
    )
    if was_tuned and "revision" not in run.record and not target.startswith("stability_gap."):
        return None if (run.folder / MODEL_CHECKED).exists() else _UNCHECKED_MODEL
    return None


def record_with_digests(run: Run) -> dict[str, Any]:
    """Return the run's record, with the digests of `FIRST_SEEN` where it has none of its own."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        content = json.loads((run.folder / FIRST_SEEN).read_text(encoding="utf-8"))
        if content["format_version"] == FIRST_SEEN_VERSION:
            return content["digests"] | run.record
    return run.record


def is_unchecked_log(run: Run) -> bool:
    """Say whether the run is a log that was stored before readers knew each tool's steps."""
    return run.config.get("source") == "log" and "log" not in run.record
