"""Recognise stored runs that today's code would not make.

A correction changes what a setting computes, but not the run's name. Each run therefore records
the `REVISION` that it was trained under.
"""

from collections.abc import Mapping
from typing import Any

from stability_gap.config.values import flatten
from stability_gap.runs.migrations import unchecked_model_reason
from stability_gap.runs.store import Run

REVISION = 2
OUTDATED_SUFFIX = ".outdated"  # Of the folder that an outdated run is moved to.
SUPERSEDED = ".superseded"  # In `output_dir`: the runs that a user's earlier code or data made.

# By `_target_`: the revision that corrected it, and what was wrong before.
_CORRECTED = {
    "Muon": (1, "Muon trained the head, and no convolution"),
    "GEM": (1, "GEM's projection lacked its authors' ridge"),
    "ERACE": (2, "ER-ACE did not replay the newest task, and so never learnt it"),
}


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
    if run.record["revision"] < revision:
        return fault
    if OUTDATED_SUFFIX in run.folder.suffixes[-2:]:  # The training command has moved it here.
        return unchecked_model_reason(run.record, run.folder)
    return None
