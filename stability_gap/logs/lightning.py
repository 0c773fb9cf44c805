"""Lightning's `Trainer`, which logs the validation after update k as step k − 1.

`validate()` and `test()` outside of `fit()` log the true number of updates.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from stability_gap.errors import InputError
from stability_gap.logs.series import Choices, Log, Points, Series, Tasks, all_steps, concatenate
from stability_gap.logs.timing import ends_evenly, equally_long
from stability_gap.logs.words import plain

_FIRST_LOADER = "/dataloader_idx_0"


def with_first_loader_whole(log: Log) -> Log:
    """Join `val_acc` to `val_acc/dataloader_idx_0`: a loader has no number while it is alone."""
    series = {one.name: one for one in log.series}
    if len(series) < len(log.series):
        return log
    for name, numbered in list(series.items()):
        if name.endswith(_FIRST_LOADER) and (alone := series.get(name[: -len(_FIRST_LOADER)])):
            series[name] = Series(name, partial(_join, alone, numbered))
    return replace(log, series=list(series.values()))


def _join(alone: Series, numbered: Series) -> Points:
    first, later = alone.read(), numbered.read()
    if len(first.steps) and len(later.steps) and first.records[-1] < later.records[0]:
        return concatenate([first, later])
    return later  # The plain name is something else, such as a mean over the loaders.


def wrote(log: Log, tasks: Tasks) -> bool:
    """Whether the log has a mark of Lightning, and the epoch that the `Trainer` adds to a value."""
    if plain(log.step_column or "") == "trainerglobalstep":  # Its WandbLogger's name.
        return True
    folder = log.path if log.path.is_dir() else log.path.resolve().parent
    marked = (
        any("/dataloader_idx_" in one.name or one.name == "hp_metric" for one in log.series)
        or (folder / "hparams.yaml").exists()
        or (folder.name.startswith("version_") and log.path.name == "metrics.csv")
    )
    if not marked or plain(log.step_column or "") != "step":
        return False
    records = _epochs(log).records
    return all(np.isin(points.records, records).all() for points in tasks.values())


def _epochs(log: Log) -> Points:
    """Return the logged epochs, which may be none."""
    if series := log.find("epoch"):
        with suppress(InputError):
            return series.read()
    return Points(np.empty(0, np.int64), np.empty(0), np.empty(0, np.int64))


def lags(log: Log, tasks: Tasks, choices: Choices) -> dict[str, NDArray[np.bool_]] | None:
    """Return which of each task's points are one step early, or None if the steps are true."""
    logged = _epochs(log)
    epochs = dict(zip(logged.records.tolist(), logged.values.tolist(), strict=True))
    steps = all_steps(tasks)
    dense = len(steps) > 1 and np.median(np.diff(steps)) == 1
    inside = {name: _during_fit(points, epochs, bool(dense)) for name, points in tasks.items()}
    if dense and not all(mask[-1] == inside[next(iter(tasks))][-1] for mask in inside.values()):
        for mask in inside.values():  # Only some tasks repeat their value, so there was an update.
            mask[-1] = True
    fitted = {name: tasks[name].take(mask) for name, mask in inside.items() if mask.any()}
    return None if not fitted or _count_updates(log, fitted, choices) else inside


def _during_fit(points: Points, epochs: dict[int, float], dense: bool) -> NDArray[np.bool_]:
    steps = points.steps
    # Of several values at one step, only the last has seen the next update.
    inside = np.r_[steps[1:] != steps[:-1], True]
    # A call after `fit` is one step and one epoch after its last validation, and repeats it.
    epoch = np.array([epochs.get(record, 0) for record in points.records.tolist()])
    after_fit = np.r_[False, (np.diff(steps) == 1) & (np.diff(epoch) > 0)]
    if not dense:
        return inside & ~after_fit & (steps > 0)
    if len(steps) > 2 and after_fit[-1] and not after_fit[-2]:
        inside[-1] = points.values[-1] != points.values[-2]
    return inside


def _count_updates(log: Log, tasks: Tasks, choices: Choices) -> bool:
    """Whether the steps and --switches fit as they are, so that no update is missing."""
    steps = all_steps(tasks)
    if choices.later_switches:
        switches = np.array(choices.later_switches)
        on, before = np.isin(switches, steps).all(), np.isin(switches - 1, steps).all()
        if on != before:
            return bool(on)
        if equally_long((switches + 1).tolist(), steps[-1] + 1):  # They are the log's own steps.
            return True
    if ends_evenly(tasks, choices):
        return True
    lacks_first_value = steps[0] == 1 and 0 in _epochs(log).steps
    if lacks_first_value or ends_evenly(tasks, choices, missing=1):
        return False
    # Validation every v updates is logged at v − 1, 2v − 1, ..., and not at v, 2v, ...
    return bool(len(steps) > 1 and 2 * steps[0] == steps[1])
