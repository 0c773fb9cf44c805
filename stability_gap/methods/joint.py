"""Incremental joint training: every update draws from all tasks seen so far."""

from collections.abc import Iterator, Sequence

import numpy as np

from stability_gap.data.batches import Source
from stability_gap.methods.base import Batch, Method, by_task


class Joint(Method):
    """Draw each batch from all tasks so far.

    Example:
        stability-gap train method=joint
    """

    first_order_only = True
    rehearses = True

    def pool(self, tasks: Sequence[Source]) -> Sequence[Source]:
        return tasks


class JointIID(Joint):
    """Draw each example from all tasks so far with replacement, instead of in epochs.

    Example:
        stability-gap train method=joint_iid
    """

    first_order_only = True

    def batches(
        self, tasks: Sequence[Source], size: int, rng: np.random.Generator
    ) -> Iterator[Batch]:
        pool = self.pool(tasks)
        sizes = list(map(len, pool))
        while True:
            yield Batch.of(pool, by_task(np.sort(rng.choice(sum(sizes), size)), sizes))
