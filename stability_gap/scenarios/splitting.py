"""Split one dataset into tasks: by its classes, or into random parts."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from stability_gap.data.examples import Examples, Task
from stability_gap.errors import InputError
from stability_gap.objectives.classification import Classification
from stability_gap.utils.checks import check_choice, check_int, check_numbers
from stability_gap.utils.streams import Stream, generator


def split(data: Task, tasks: int, incremental: str, order_seed: int | None) -> list[Task]:
    """Split the classes into groups.

    Args:
        data: The whole dataset.
        tasks: The number of groups.
        incremental: Under `class` the model chooses among all classes, and under `task` among the
            task's own, as a network with a head per task does.
        order_seed: Shuffles the classes. None keeps their order.

    Returns:
        A task per group.

    Example:
        stability-gap train scenario=split_class scenario.tasks=5
    """
    has_own_heads = check_choice("scenario.incremental", incremental, "class", "task") == "task"
    if not isinstance(data.train, Examples):
        raise InputError("Only images and vectors with class numbers can be split by class.")
    if tasks * (2 if has_own_heads else 1) > data.classes:
        each = "two classes each, since one leaves no choice" if has_own_heads else "a class each"
        raise InputError(f"{data.classes} classes cannot give {tasks} tasks {each}.")
    order = np.arange(data.classes)
    if order_seed is not None:
        generator(check_int("scenario.order_seed", order_seed, 0), Stream.SCENARIO).shuffle(order)
    device = data.test.labels.device
    split_tasks = []
    for classes in np.array_split(order, tasks):
        is_in_task = torch.from_numpy(np.isin(np.arange(data.classes), classes)).to(device)
        outputs = is_in_task if has_own_heads else None
        train = replace(data.train[is_in_task[data.train.labels]], outputs=outputs)
        test = replace(data.test[is_in_task[data.test.labels]], outputs=outputs)
        split_tasks.append(replace(data, train=train, test=test, name=None))
    return split_tasks


def more_data(data: Task, shares: Sequence[float], order_seed: int) -> list[Task]:
    """Split the training examples at random, so that only their number changes at a switch.

    Args:
        data: The whole dataset. Every task is tested on its whole test set.
        shares: The tasks' sizes, relative to each other. Each class is divided in this way.
        order_seed: Fixes which examples each task gets.

    Returns:
        A task per share.

    Example:
        stability-gap train scenario=more_data 'scenario.shares=[75,25]'
    """
    if not check_numbers("scenario.shares", shares, "[50,50]") or min(shares) <= 0:
        raise InputError(f"scenario.shares needs a number above 0 for each task, not {shares}.")
    rng = generator(check_int("scenario.order_seed", order_seed, 0), Stream.SCENARIO)
    labels = np.zeros(len(data.train))
    if isinstance(data.train.objective, Classification):
        labels = data.train.class_labels().numpy()
    ends = np.cumsum(shares) / sum(shares)
    owners = np.empty(len(labels), int)
    for label in np.unique(labels):
        rows = rng.permutation(np.flatnonzero(labels == label))
        owners[rows] = np.searchsorted(ends, (np.arange(len(rows)) + 0.5) / len(rows))
    parts = (np.flatnonzero(owners == task) for task in range(len(shares)))
    return [replace(data, train=data.train.subset(rows), name=None) for rows in parts]
