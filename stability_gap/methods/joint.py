"""Incremental joint training: every update draws from all tasks seen so far."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from stability_gap.data.examples import Examples, as_inputs


def joint_batches(
    seen: Sequence[Examples], batch_size: int, order: np.random.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Endless shuffled epochs over the union of `seen`, each without its incomplete last batch."""
    starts = np.cumsum([0, *map(len, seen)])
    device = seen[0].labels.device
    while True:
        epoch = order.permutation(starts[-1])
        for batch in epoch[: len(epoch) - len(epoch) % batch_size].reshape(-1, batch_size):
            batch.sort()  # Groups it by task.
            cuts = np.searchsorted(batch, starts)
            parts = [
                (task, torch.from_numpy(batch[cuts[i] : cuts[i + 1]] - starts[i]).to(device))
                for i, task in enumerate(seen)
            ]
            yield (
                as_inputs(torch.cat([task.take(rows) for task, rows in parts])),
                torch.cat([task.labels.index_select(0, rows) for task, rows in parts]),
            )
