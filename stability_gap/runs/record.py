"""What the maker of a run says about it in `run.json`. docs/format.md describes each key."""

from typing import Any, TypedDict


class Record(TypedDict, total=False):
    """The writer adds the config, the layout of the curves and the metrics."""

    diverged_at: int | None
    test_sizes: list[int | None]
    engine: str
    fallback: str | None
    threads: int
    training_threads: int
    stacked: int
    resumed_at: int | None
    weights_sha256: str
    code_sha256: str
    data_sha256: str
    init_weights_sha256: str
    revision: int
    invocation: str
    command: str
    log: dict[str, Any]
    versions: dict[str, str]
    hardware: dict[str, Any]
    wall_time_s: float
    evaluation_time_s: float
