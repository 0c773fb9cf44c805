"""One task per permutation of the pixels."""

import math

import torch

from stability_gap.data.examples import Task
from stability_gap.utils.checks import check_int
from stability_gap.utils.streams import Stream, generator


def permuted(data: Task, tasks: int, order_seed: int) -> list[Task]:
    """Permute the pixels of every task but the first. A pixel's colours move together.

    Args:
        data: The whole dataset.
        tasks: The number of tasks.
        order_seed: Fixes the permutations.

    Returns:
        A task per permutation.

    Example:
        stability-gap train scenario=permuted scenario.tasks=10
    """
    seed = check_int("scenario.order_seed", order_seed, 0)
    size = math.prod(data.train.shape)
    places = torch.arange(size).view(data.train.shape[0] if len(data.train.shape) > 1 else 1, -1)
    orders = (
        generator(seed, Stream.SCENARIO, t).permutation(len(places.T)) for t in range(1, tasks)
    )
    return [data, *(data.moved(places[:, order].flatten()) for order in orders)]
