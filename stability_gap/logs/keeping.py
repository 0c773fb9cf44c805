"""Store logged runs, so that the aggregator and the report take them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stability_gap import __version__
from stability_gap.config.identity import folder_name
from stability_gap.errors import InputError
from stability_gap.logs.assemble import LoggedRun
from stability_gap.metrics.noise import Sampling
from stability_gap.runs import store
from stability_gap.runs.record import Record
from stability_gap.runs.writer import RunWriter

_SEED = re.compile(r"[ _.,-]*(?<![a-z])seed[ _=-]*(\d{1,18})", re.IGNORECASE)


def _config(run: LoggedRun, name: str | None, seed: int, sampling: Sampling | None) -> Any:
    config = {"source": "log", "name": name or _SEED.sub("", run.label).strip(" _.,-") or "log"}
    extra: dict[str, Any] = {"seed": seed}
    if len(run.tasks) < run.curves.tasks:
        extra["logged_tasks"] = len(run.tasks)
    if sampling is not None:
        extra["eval"] = {"samples": sampling.samples, "resample": True}
    return config | extra


def _seeds(runs: Sequence[LoggedRun], name: str | None, first: int | None) -> list[int]:
    """Seeds pair runs in comparisons, so one that a label states is kept."""
    stated = [_SEED.findall(run.label) for run in runs]
    if first is None and all(stated):
        return [int(found[-1]) for found in stated]
    return [(first or 0) + (index if name else 0) for index in range(len(runs))]


def keep(
    runs: Sequence[LoggedRun],
    root: Path,
    name: str | None,
    first_seed: int | None,
    sampling: Sampling | None,
    command: str,
) -> list[Path]:
    """Nothing is stored if any run would replace other curves."""
    seeds = _seeds(runs, name, first_seed)
    configs = [_config(run, name, seed, sampling) for run, seed in zip(runs, seeds, strict=True)]
    folders = [root / folder_name(config) for config in configs]
    advice = "Tell them apart with --name or --seed."
    if len(set(folders)) < len(folders):
        raise InputError(f"Two of these runs have one name and seed. {advice}")
    for run, folder in zip(runs, folders, strict=True):
        if (folder / store.RECORD).exists():
            old, new = store.read_run(folder).curves, run.curves
            same = old.switches == new.switches and np.array_equal(old.steps, new.steps)
            if not (same and np.array_equal(old.accuracy, new.accuracy, equal_nan=True)):
                raise InputError(f"{folder} holds other curves of this name and seed. {advice}")
    for run, config, folder in zip(runs, configs, folders, strict=True):
        record = Record(command=command, versions={"stability-gap": __version__})
        if sampling is not None:
            record["test_sizes"] = [sampling.size] * run.curves.tasks
        with RunWriter(folder, config) as writer:
            if not writer.has_run():
                writer.finish(run.curves, record)
    return folders
