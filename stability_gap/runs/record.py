"""What the maker of a run says about it in `run.json`. docs/format.md describes each key."""

from collections.abc import Mapping
from typing import Any, TypedDict

# The packages that every run uses. Their versions affect only rounding, so they split no runs.
PLATFORM = ("stability-gap", "python", "torch", "torchvision", "numpy", "numba")


class Record(TypedDict, total=False):
    """The writer adds the config, the layout of the curves and the metrics."""

    diverged_at: int | None
    test_sizes: list[int | None]
    test_sha256: list[str | None]
    breaches: list[dict[str, Any]]
    skipped_updates: list[int]
    engine: str
    fallback: str | None
    threads: int
    training_threads: int
    stacked: int
    resumed_at: int | None
    weights_sha256: str
    code_sha256: str
    code_edited_at: float
    data_sha256: str
    tasks_sha256: str
    init_weights_sha256: str
    pretrained_sha256: str
    class_names: list[str]
    hidden_sha256: str
    revision: int
    invocation: str
    command: str
    log: dict[str, Any]
    guard: Mapping[str, Any]
    versions: dict[str, str]
    hardware: dict[str, Any]
    wall_time_s: float
    evaluation_time_s: float


def package_versions(record: Mapping[str, Any]) -> dict[str, str]:
    """Return the versions of the packages that a run used beyond the `PLATFORM`."""
    versions = record.get("versions")
    if not isinstance(versions, Mapping):
        return {}
    return {name: str(versions[name]) for name in sorted(versions) if name not in PLATFORM}
