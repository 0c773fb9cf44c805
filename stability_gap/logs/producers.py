"""What is known about the tools that write logs: above all, how each counts its steps.

Our step k is the model after k updates. Each adapter here says which of a tool's values are logged
one step early. Hugging Face's `Trainer`, TensorBoard and plain tables count as we do.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stability_gap.errors import InputError
from stability_gap.logs.series import (
    Choices,
    Layout,
    Log,
    Tasks,
    Unsettled,
    all_steps,
    listing,
    points_frame,
)
from stability_gap.logs.tables import plain
from stability_gap.logs.timeline import ends_evenly, equally_long
from stability_gap.metrics.scores import SCORES

Mask = NDArray[np.bool_]
Early = dict[str, Mask]  # For each task, which of its values are logged one step early.


def candidates(log: Log) -> list[str]:
    """Return the names of a log's series, without those that a tool logs for single batches."""
    return [
        name
        for name in log.series
        if not _AVALANCHE_BATCHES.match(name)
        and not _is_lightning_batch_twin(name, log)
        and not _CALLBACK_KEY.match(name)
    ]


def count_updates(log: Log, tasks: Tasks, choices: Choices) -> tuple[Tasks, Layout, int]:
    """Recognise the tool, and correct its steps. --offset replaces the correction.

    Returns the tasks with true steps, the layout, and what was added to the steps that lagged.
    """
    layout = log.layout
    if all(map(_AVALANCHE_PHASE.search, tasks)):
        layout = Layout.AVALANCHE
    elif _lightning_wrote(log, tasks):
        layout = Layout.LIGHTNING
    elif layout == Layout.WANDB and not choices.step_column:
        _check_wandb_step(log, tasks, choices)
    if plain(log.step_column or "") in ("epoch", "epochs"):
        choices.notes.append("its steps are epochs, so times are in epochs")

    if choices.offset is not None:
        return _shifted(tasks, choices.offset), layout, choices.offset
    if callback_wrote(list(tasks)):
        return tasks, layout, 0
    if log.counts_tasks:
        offset = _task_matrix_offset(log, tasks, choices)
        return _shifted(tasks, offset), layout, offset
    early: Early = {}
    if layout == Layout.LIGHTNING:
        early = _lightning_early(log, tasks, choices)
    elif layout == Layout.AVALANCHE:
        early = _avalanche_early(log, tasks, choices)
    if not any(mask.any() for mask in early.values()):
        if _may_be_early(layout, tasks, choices):
            choices.notes.append(
                "its steps are taken as they are; if the value after update k is logged as step "
                "k - 1, give --offset 1"
            )
        return tasks, layout, 0
    choices.notes.append(
        f"{layout} logs the value after update k as step k - 1, so 1 is added to those steps; "
        "--offset replaces that"
    )
    counted = {
        name: points.assign(step=points["step"] + early[name]) for name, points in tasks.items()
    }
    return counted, layout, 1


def _shifted(tasks: Tasks, offset: int) -> Tasks:
    return {name: points.assign(step=points["step"] + offset) for name, points in tasks.items()}


def _task_matrix_offset(log: Log, tasks: Tasks, choices: Choices) -> int:
    """Return 1 for a task matrix that numbers the trained tasks from 0."""
    count = len(tasks) if choices.switches is None else len(choices.later_switches) + 1
    steps = all_steps(tasks)
    if log.layout == Layout.AVALANCHE or (steps[0] == 0 and steps[-1] == count - 1):
        return 1
    if steps[0] == 0:
        choices.notes.append("its row 0 counts as before any training; --offset 1 changes that")
    return 0


def _may_be_early(layout: Layout, tasks: Tasks, choices: Choices) -> bool:
    """Whether the steps could be one early: they go v − 1, 2v − 1, ..., or the tool can lag."""
    if layout in (Layout.OURS, Layout.TRAINER_STATE):
        return False
    if layout in (Layout.LIGHTNING, Layout.AVALANCHE):
        return True
    steps = all_steps(tasks)
    return len(steps) > 1 and 2 * steps[0] + 1 == steps[1] and not ends_evenly(tasks, choices)


def _is_dense(tasks: Tasks) -> bool:
    """Whether most evaluations are one step apart."""
    steps = all_steps(tasks)
    return len(steps) > 1 and bool(np.median(np.diff(steps)) == 1)


# Our `GapCallback` passes its curves on to a logger as `gap/<score>/<task>`. Their steps count
# updates under every logger. Hugging Face puts "train/" before a key on its way there.

_CALLBACK_PREFIX = r"(?:train/)?gap/"
_CALLBACK_KEY = re.compile(rf"{_CALLBACK_PREFIX}([^/]+)/.")


def callback_tasks(log: Log, choices: Choices) -> dict[str, str | None]:
    """Return the callback's keys for the measured score, each with the name of its task."""
    key = re.compile(rf"{_CALLBACK_PREFIX}{re.escape(choices.measured.name)}/(.+)", re.IGNORECASE)
    found = filter(None, map(key.fullmatch, log.series))
    return {match[0]: None if re.fullmatch(r"task_\d+", match[1]) else match[1] for match in found}


def callback_score_flags(names: Iterable[str]) -> list[list[str]]:
    """Return the flags that measure each score which the callback's keys among `names` state."""
    scores = dict.fromkeys(match[1] for match in map(_CALLBACK_KEY.match, names) if match)
    readings = []
    for score in scores:
        directions = [[]] if score in SCORES else [["--higher-is-better"], ["--lower-is-better"]]
        readings += [["--score", score, *direction] for direction in directions]
    return readings


def callback_wrote(names: Sequence[str]) -> bool:
    """Whether the tasks of these names are the callback's. Raises `InputError` if only some are."""
    are_keys = [bool(_CALLBACK_KEY.match(name)) for name in names]
    if any(are_keys) and not all(are_keys):
        raise InputError(
            "--columns mixes GapCallback's curves with others, whose steps and units may differ. "
            "Choose only one kind."
        )
    return any(are_keys)


# Lightning's `Trainer` logs the validation after update k as step k − 1, with an `epoch`.
# `validate()` and `test()` outside of `fit()` log the true number of updates.


def with_first_loader_whole(log: Log) -> Log:
    """Join `val_acc` to `val_acc/dataloader_idx_0`: a loader has no number while it is alone."""
    series = dict(log.series)
    for name, points in log.series.items():
        alone = name.removesuffix("/dataloader_idx_0")
        if alone == name or not log.has(alone) or alone in log.faults:
            continue
        # If they overlap, the plain name is something else, such as a mean over the loaders.
        if series[alone]["record"].max() < points["record"].min():
            series[name] = pd.concat([series.pop(alone), points], ignore_index=True)
    return replace(log, series=series)


def _is_lightning_batch_twin(name: str, log: Log) -> bool:
    """`on_step=True` logs `val_acc_step` for each batch, beside `val_acc_epoch`."""
    twin = re.sub(r"_step(?=$|/dataloader_idx_)", "_epoch", name)
    return twin != name and twin in log.series


def _has_lightning_mark(log: Log) -> bool:
    folder = log.path if log.path.is_dir() else log.path.resolve().parent
    return plain(log.step_column or "") == "step" and (
        any("/dataloader_idx_" in name or name == "hp_metric" for name in log.series)
        or (folder / "hparams.yaml").exists()
        or (folder.name.startswith("version_") and log.path.name == "metrics.csv")
    )


def _epochs(log: Log) -> pd.DataFrame:
    return log.series.get("epoch", points_frame([], [], [])).dropna()


def _have_epochs(log: Log, tasks: Tasks) -> bool:
    records = _epochs(log)["record"]
    return all(points["record"].isin(records).all() for points in tasks.values())


def _is_lightnings_wandb(log: Log) -> bool:
    return plain(log.step_column or "") == "trainerglobalstep"


def _lightning_wrote(log: Log, tasks: Tasks) -> bool:
    """Whether the `Trainer` logged the tasks. A user's own loop may use the same loggers."""
    return _is_lightnings_wandb(log) or (_has_lightning_mark(log) and _have_epochs(log, tasks))


def check_not_per_batch(log: Log, tasks: Tasks, choices: Choices) -> None:
    """Refuse what Lightning logs under `on_step=True` in validation: its steps count batches.

    Such values have no epoch and a row each, and each loader counts them 0, 1, 2, ...
    """
    is_lightning = _has_lightning_mark(log) or (_is_lightnings_wandb(log) and log.has("epoch"))
    if not is_lightning or choices.offset is not None or callback_wrote(list(tasks)):
        return
    steps = [points["step"].unique() for points in tasks.values()]
    count_from_0 = all(len(own) > 1 and own.max() == len(own) - 1 for own in steps)
    records = pd.concat([points["record"] for points in tasks.values()])
    share_rows = log.layout != Layout.TENSORBOARD and not records.is_unique
    if count_from_0 and not share_rows and not _have_epochs(log, tasks):
        raise InputError(
            f"{listing(tasks)} have no epoch, as under Lightning's on_step=True in validation, "
            "whose steps count validation batches. Log them with on_step=False. If your own code "
            "logged them at the number of updates, give --offset 0."
        )


def _lightning_early(log: Log, tasks: Tasks, choices: Choices) -> Early:
    epochs = _epochs(log).groupby("record")["value"].last()
    dense = _is_dense(tasks)
    during_fit = {name: _during_fit(points, epochs, dense) for name, points in tasks.items()}
    if dense and len({bool(mask[-1]) for mask in during_fit.values()}) > 1:
        for mask in during_fit.values():  # Only some tasks repeat their value: there was an update.
            mask[-1] = True
    fitted = {name: tasks[name][mask] for name, mask in during_fit.items() if mask.any()}
    return {} if not fitted or _fit_without_offset(log, fitted, choices) else during_fit


def _during_fit(points: pd.DataFrame, epochs: pd.Series, dense: bool) -> Mask:
    """Return which values were logged by a validation inside `fit()`."""
    steps = points["step"].to_numpy()
    values = points["value"].to_numpy()
    # Of several values at one step, only the last has seen the next update.
    inside = np.r_[steps[1:] != steps[:-1], True]
    # A call after `fit` is one step and one epoch after its last validation, and repeats it.
    epoch = epochs.reindex(points["record"], fill_value=0).to_numpy()
    after_fit = np.r_[False, (np.diff(steps) == 1) & (np.diff(epoch) > 0)]
    if not dense:
        return inside & ~after_fit & (steps > 0)
    if len(steps) > 2 and after_fit[-1] and not after_fit[-2]:
        inside[-1] = values[-1] != values[-2]
    return inside


def _fit_without_offset(log: Log, tasks: Tasks, choices: Choices) -> bool:
    """Whether the steps and --switches fit as they are, so that no update is missing."""
    steps = all_steps(tasks)
    if choices.later_switches:
        switches = np.array(choices.later_switches)
        logged_at = np.isin(switches, steps).all()
        logged_before = np.isin(switches - 1, steps).all()
        if logged_at != logged_before:
            return bool(logged_at)
        if equally_long((switches + 1).tolist(), steps[-1] + 1):  # They are the log's own steps.
            return True
    if ends_evenly(tasks, choices):
        return True
    lacks_first_value = steps[0] == 1 and (_epochs(log)["step"] == 0).any()
    if lacks_first_value or ends_evenly(tasks, choices, missing=1):
        return False
    # Validation every v updates is logged at v − 1, 2v − 1, ..., and not at v, 2v, ...
    return bool(len(steps) > 1 and 2 * steps[0] == steps[1])


# Avalanche's clock counts an update only after the plugins have seen it. So what is logged after
# an iteration is one step early, and what is logged around an epoch or an experience is not.

_AVALANCHE_PHASE = re.compile(r"[/_](train|eval)_phase[/_]")
_AVALANCHE_BATCHES = re.compile(r"(Top\d+_(Running)?Acc|(Running)?Loss)_(MB|Epoch)[/_]")


def _avalanche_early(log: Log, tasks: Tasks, choices: Choices) -> Early:
    steps = all_steps(tasks)
    if steps[0] != 0 or len(steps) < 2 or any(map(_AVALANCHE_BATCHES.match, tasks)):
        return {}
    dense = _is_dense(tasks)
    repeated = np.concatenate([p["step"][p["step"].diff() == 0] for p in tasks.values()])
    if len(repeated):  # Periodic evaluation, which adds one before and one after each experience.
        if not (dense or _changes_within_a_step(log, tasks)):
            return {}
        boundaries = np.union1d(repeated, steps[-1:])
        return {name: _after_iteration(points, boundaries) for name, points in tasks.items()}
    if dense and "TrainingExperience" in log.series:  # W&B, which keeps one value of each step.
        return {name: _after_iteration(points, steps[-1:]) for name, points in tasks.items()}
    tracked = all("train_phase" in name for name in tasks)  # By a plugin, during training.
    if (dense or tracked) and not ends_evenly(tasks, choices):
        return {name: np.ones(len(points), bool) for name, points in tasks.items()}
    return {}


def _changes_within_a_step(log: Log, tasks: Tasks) -> bool:
    """Whether one step has two results, so that an update lay between them. A loss shows it too."""
    losses = [
        points.dropna() for name, points in log.series.items() if name.startswith("Loss_Exp/")
    ]
    changes = (points[["step", "value"]].diff() for points in [*tasks.values(), *losses])
    return any(((change["step"] == 0) & (change["value"].abs() > 0)).any() for change in changes)


def _after_iteration(points: pd.DataFrame, boundaries: NDArray[np.int64]) -> Mask:
    """At a boundary between experiences, only a value that training goes on from is early."""
    steps = points["step"].to_numpy()
    values = points["value"].to_numpy()
    last_of_step = np.r_[steps[1:] != steps[:-1], True]
    inside = ~np.isin(steps, boundaries)
    early = last_of_step & (inside | np.r_[inside[1:], False])
    if len(steps) > 1 and steps[-1] == steps[-2] + 1 and values[-1] != values[-2]:
        early[-1] = True  # The run was stopped before its final evaluation.
    return early


# The own step of Weights & Biases counts the calls of `wandb.log`, unless they pass `step=`.


def _check_wandb_step(log: Log, tasks: Tasks, choices: Choices) -> None:
    """Refuse W&B's own step where the log shows that it counts calls, or say that it may."""
    if log.step_column not in ("_step", "Step"):
        return
    steps = [np.unique(points["step"]) for points in tasks.values()]
    overlap = len(steps) > 1 and max(own[0] for own in steps) < min(own[-1] for own in steps)
    if overlap and sum(map(len, steps)) == len(all_steps(tasks)):
        raise InputError(
            f"no two tasks share a '{log.step_column}', so it counts the calls of wandb.log and "
            "not updates. Name the column of updates with --step-column."
        )
    others = (name for name in log.series if name not in tasks and not re.search("^_|epoch", name))
    for name in others:
        if _is_slower_counter(log.series[name].dropna(), max(map(len, steps))):
            raise Unsettled(
                f"'{log.step_column}' may count the calls of wandb.log, and '{name}' the updates. "
                "Name the column of updates:",
                [["--step-column", column] for column in (name, log.step_column)],
            )
    choices.notes.append(
        f"W&B's '{log.step_column}' counts the calls of wandb.log, unless they passed step=; if "
        "there was not one call per update, name the true steps with --step-column"
    )


def _is_slower_counter(points: pd.DataFrame, evaluations: int) -> bool:
    """Whether a series counts up with each evaluation, and clearly slower than W&B's step."""
    counts = points["value"]
    if counts.nunique() < max(evaluations, 10) or (counts % 1 != 0).any():
        return False
    return counts.is_monotonic_increasing and 1.5 * np.ptp(counts) < np.ptp(points["step"])
