"""Store logged runs, so that the aggregator and the report take them."""

import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stability_gap import __version__
from stability_gap.config.identity import folder_name
from stability_gap.errors import InputError
from stability_gap.logs.assemble import LoggedRun
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.noise import Sampling
from stability_gap.metrics.scores import ACCURACY
from stability_gap.runs import store
from stability_gap.runs.migrations import is_unchecked_log
from stability_gap.runs.record import Record
from stability_gap.runs.writer import RunWriter

_SEED = re.compile(r"[ _.,-]*(?<![a-z])seed[ _=-]*(\d{1,18})", re.IGNORECASE)
_ADVICE = "Tell them apart with --name or --seed."


def _config(
    run: LoggedRun, name: str | None, seed: int, sampling: Sampling | None
) -> dict[str, Any]:
    name = name or _SEED.sub("", run.label).strip(" _.,-") or "log"
    config: dict[str, Any] = {"source": "log", "name": name, "seed": seed}
    if len(run.reading.columns) < run.curves.tasks:
        config["logged_tasks"] = len(run.reading.columns)
    if run.curves.score != ACCURACY:
        config["eval"] = {"score": run.curves.score.to_config()}
    elif sampling is not None:
        config["eval"] = {"samples": sampling.samples, "resample": True}
    return config


def _seeds(runs: Sequence[LoggedRun], name: str | None, first: int | None) -> list[int]:
    """Number the runs. Seeds pair runs in comparisons, so one that a label states is kept."""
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
    """Store the runs, and return their folders. Nothing is stored if one is refused."""
    seeds = _seeds(runs, name, first_seed)
    configs = [_config(run, name, seed, sampling) for run, seed in zip(runs, seeds, strict=True)]
    folders = [root / folder_name(config) for config in configs]
    if len(set(folders)) < len(folders):
        raise InputError(f"Two of these runs have one name and seed. {_ADVICE}")
    for run, folder in zip(runs, folders, strict=True):
        _check_not_taken(folder, run)
    for run, config, folder in zip(runs, configs, folders, strict=True):
        record = Record(
            command=command, versions={"stability-gap": __version__}, log=asdict(run.reading)
        )
        record["diverged_at"] = run.diverged_at
        if sampling is not None:
            record["test_sizes"] = [sampling.size] * run.curves.tasks
        with RunWriter(folder, config) as writer:
            if not writer.has_run() or _is_outdated(store.read_run(folder), run):
                writer.finish(run.curves, record)
    return folders


def _is_outdated(stored: store.Run, run: LoggedRun) -> bool:
    """Whether a stored run of the same values lacks something that is now known of them."""
    has_new_names = any(run.curves.names) and stored.curves.names != run.curves.names
    has_new_divergence = stored.record["diverged_at"] != run.diverged_at
    return is_unchecked_log(stored.record) or has_new_names or has_new_divergence


def _check_not_taken(folder: Path, run: LoggedRun) -> None:
    """Refuse to replace other curves. The same values at uncorrected steps may be replaced."""
    if not (folder / store.RECORD).exists():
        return
    stored = store.read_run(folder)
    old, new = stored.curves, run.curves
    same_steps = old.switches == new.switches and np.array_equal(old.steps, new.steps)
    same_values = np.array_equal(_values(old), _values(new), equal_nan=True)
    if not (same_values and (same_steps or is_unchecked_log(stored.record))):
        raise InputError(f"{folder} holds other curves of this name and seed. {_ADVICE}")


def _values(curves: Curves) -> NDArray[np.float64]:
    """Return the rows that have a value, without their steps."""
    return curves.values[~np.isnan(curves.values).all(axis=1)]
