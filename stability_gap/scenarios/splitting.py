"""One task per group of classes."""

from dataclasses import replace

import numpy as np
import torch

from stability_gap.data.examples import Task
from stability_gap.errors import InputError
from stability_gap.utils.checks import check_choice, check_int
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
    headed = check_choice("scenario.incremental", incremental, "class", "task") == "task"
    if tasks * (2 if headed else 1) > data.classes:
        each = "two classes each, since one leaves no choice" if headed else "a class each"
        raise InputError(f"{data.classes} classes cannot give {tasks} tasks {each}.")
    order = np.arange(data.classes)
    if order_seed is not None:
        generator(check_int("scenario.order_seed", order_seed, 0), Stream.SCENARIO).shuffle(order)
    made = []
    for classes in np.array_split(order, tasks):
        own = torch.from_numpy(np.isin(np.arange(data.classes), classes)).to(
            data.test.labels.device
        )
        train, test = (
            replace(part[own[part.labels]], outputs=own if headed else None)
            for part in (data.train, data.test)
        )
        made.append(Task(train, test, data.classes))
    return made
