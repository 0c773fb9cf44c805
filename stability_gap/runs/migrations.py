"""Bring the `run.json` of an earlier format up to today's, in memory. The file stays as it is."""

from typing import Any

from stability_gap.config.masking import hidden_digest
from stability_gap.config.secrets import without_secrets


def migrated(record: dict[str, Any]) -> dict[str, Any]:
    """Return the record as format 3 would hold it. Formats 1 and 2 are laid out alike."""
    if record["format_version"] >= 3:
        return record
    if digest := hidden_digest(record["config"]):
        record = record | {"hidden_sha256": digest}
    record = without_secrets(record)
    if record["config"].get("source") == "recorder":
        record.pop("command", None)  # Any argument of the user's program may be a secret.
    return record | {"task_names": [None] * (len(record["switches"]) + 1)}
