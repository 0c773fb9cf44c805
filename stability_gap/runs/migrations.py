"""Everything that is known about the data that earlier releases stored.

`migrate_record` brings an old `run.json` up to today's format as it is read, so that other code
sees that format only. The stored files are never changed.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from stability_gap.config.identity import IMPLIED
from stability_gap.config.secrets import hidden_digest, without_secrets
from stability_gap.config.values import flatten
from stability_gap.utils.files import write_atomically

# Files that the training command puts beside an old run.
FIRST_SEEN = "first_seen.json"  # The digests of the user's code and data, which the run lacks.
MODEL_CHECKED = ".model_checked"  # Empty. It says that the user's model is a plain perceptron.
_FIRST_SEEN_VERSION = 1
_MNIST_TEST_SIZE = 10_000


def migrate_record(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the content of `folder`'s run.json with all that today's release would store."""
    tasks = len(record["switches"]) + 1
    if record["format_version"] < 3:
        record = _hide_secrets(record)
        record["task_names"] = [None] * tasks
    if "source" in record["config"]:  # A recording or a log.
        return record
    defaults: dict[str, Any] = {"revision": 0, "training_threads": 1}
    if "test_sizes" not in record and _is_rotated_mnist(record["config"]):
        defaults["test_sizes"] = [_MNIST_TEST_SIZE] * tasks
    return defaults | _read_first_seen(folder) | record


def _is_rotated_mnist(config: Mapping[str, Any]) -> bool:
    """Recognise the only experiment that existed before runs stored their test sizes."""
    settings = IMPLIED | flatten(config)
    is_mnist = settings["data._target_"] == "stability_gap.data.embedded_mnist"
    return is_mnist and settings.get("scenario._target_") == "stability_gap.scenarios.rotated"


def _hide_secrets(record: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 stored all settings in plain text."""
    if digest := hidden_digest(record["config"]):
        record = record | {"hidden_sha256": digest}
    record = without_secrets(record)
    if record["config"].get("source") == "recorder":
        record.pop("command", None)  # Any argument of the user's program may be a secret.
    return record


def _read_first_seen(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        content = json.loads((folder / FIRST_SEEN).read_text(encoding="utf-8"))
        if content["format_version"] == _FIRST_SEEN_VERSION:
            return dict(content["digests"])
    return {}


def add_missing_digests(record: dict[str, Any], folder: Path, digests: Mapping[str, Any]) -> None:
    """Tie a run that has no digest of the user's code to today's `digests`, so that an edit shows.

    Releases up to 0.5.0 stored no such digest. This updates `record`, and writes `FIRST_SEEN`.
    """
    content = {"format_version": _FIRST_SEEN_VERSION, "digests": digests}
    with suppress(OSError):  # The folder may be read-only.
        write_atomically(folder / FIRST_SEEN, json.dumps(content, indent=1))
    record.update({**digests, **record})


def unchecked_model_reason(record: Mapping[str, Any], folder: Path) -> str | None:
    """Return why an old run of the user's own model may be outdated, or None.

    The record cannot tell. The training command builds the model, looks at its layers, and writes
    `MODEL_CHECKED` if they are plain.
    """
    if record.get("revision") != 0 or (folder / MODEL_CHECKED).exists():
        return None
    target = str(flatten(record["config"]).get("model._target_", "stability_gap."))
    was_tuned = record.get("engine") in ("tuned", "reference") and not record.get("fallback")
    if not was_tuned or target.startswith("stability_gap."):
        return None
    return (
        "the tuned path took its model unchecked, and trained another network if that has shared, "
        "patched or hooked layers"
    )


def is_unchecked_log(record: Mapping[str, Any]) -> bool:
    """Say whether release 0.2.0 stored this log. That release misread the steps of some tools."""
    return record["config"].get("source") == "log" and "log" not in record


def advice_for_tables(record: Mapping[str, Any], folder: Path) -> str | None:
    """Return what to tell a user who aggregates a run that an earlier release may have spoilt."""
    if reason := unchecked_model_reason(record, folder):
        return f"it may be outdated: {reason}. Run its training command again to find out"
    if is_unchecked_log(record):
        return (
            "an earlier release stored it, which misread the steps of Lightning, Avalanche and "
            "task matrices. Store the log again to correct it"
        )
    return None


def advice_for_user_code(record: Mapping[str, Any]) -> str | None:
    """Return what to tell a user whose training command finds an old run of their own code."""
    if record["revision"] > 0:
        return None
    return (
        "Redo it if your code changes the model's hooks or attributes during the run: the "
        "release that made it evaluated a copy without those changes."
    )


def parse_probe_number(text: str) -> float:
    """Read a number in probes.csv, where release 0.2.0 wrote a tensor as `tensor(0.5000)`."""
    tensor = re.fullmatch(r"tensor\(\[*([^],)]+)\]*(,.*)?\)", text)
    return float(tensor[1] if tensor else text)


def migrate_checkpoint(
    state: dict[str, Any], samples: Sequence[int], trained_places: list[int]
) -> dict[str, Any]:
    """Return the state in a checkpoint or trunk of any format, with today's keys.

    Args:
        state: As it was stored. What it cannot know is None.
        samples: How many examples evaluate each task. Formats 1 and 2 count right answers.
        trained_places: The positions of the parameters that are not frozen, which EWC's vectors
            covered in those formats.
    """
    absent: dict[str, Any] = {"hooks": {}, "origin": {}, "frozen": {}}
    absent |= {"model_attributes": [], "optimizer_attributes": {}, "other_attributes": {}}
    absent |= dict.fromkeys(["average", "gradients", "invocation", "structure", "task_start"])
    absent |= dict.fromkeys(["rows", "last_batch", "next_task", "guard_history"])
    state = absent | state
    if "correct" in state:
        state["scores"] = [
            [
                math.nan if count < 0 else 100 * count / size
                for count, size in zip(row, samples, strict=False)
            ]
            for row in state.pop("correct").tolist()
        ]
        state["probes"] = state.pop("panel")
        state["rng"] = state.pop("chance")
        if "least" in state["method"] and state["method"].get("fisher") is not None:
            state["method"]["places"] = trained_places
    return state


def migrate_leaderboard_file(content: dict[str, Any]) -> dict[str, Any]:
    """Bring trials.json or costs.json up to format 2.

    Format 1 has each trial's scores in the variant `thesis` alone, and no digests.
    """
    if content["format_version"] == 1:
        for trial in content.get("trials", ()):
            trial["scores"] = {"thesis": trial["scores"]}
            trial["origin"] = {}
    return content


def migrate_recording_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a recording's state of format 1, from a user's checkpoint, in format 2."""
    tasks = len(state.get("starts", ()))
    added = {"names": [None] * tasks, "keys": [None] * tasks, "skipped_updates": [0] * tasks}
    return {**state, **added, "trainer": {}, "format_version": 2}
