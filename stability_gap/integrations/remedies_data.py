"""A dataset that mixes old examples into the new ones, and lets the new ones in gradually."""

import sys
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import numpy as np
from torch import distributed
from torch.utils.data import IterableDataset, get_worker_info

from stability_gap.errors import InputError
from stability_gap.utils.checks import check_float, check_int


class ReplayMix(IterableDataset):
    """An endless stream of old and new examples, each dataset in shuffled epochs.

    Give the trainer `max_steps`. Processes and loader workers share the one stream between them.

    Args:
        old: The old examples: a dataset with a length.
        new: The new examples, in the same form.
        old_share: The chance that an example is an old one, after the ramp.
        ramp: Over so many examples, the chance of a new one rises linearly from 0. For a ramp of
            N updates, give N times the examples of one update, in all processes together.
        seed: Fixes the stream.
        start: The examples to skip, when Lightning resumes. Hugging Face's `Trainer` skips them.

    Example:
        train_dataset = ReplayMix(old, new, old_share=0.25, ramp=100 * 32)
    """

    def __init__(
        self,
        old: Any,
        new: Any,
        old_share: float = 0.5,
        ramp: int = 0,
        seed: int = 0,
        start: int = 0,
    ) -> None:
        for name, data in (("old", old), ("new", new)):
            has_rows = hasattr(data, "__len__") and not isinstance(data, IterableDataset)
            if not (has_rows and hasattr(data, "__getitem__") and len(data)):
                raise InputError(f"{name} must be a dataset with a length, and not empty.")
        self.old = old
        self.new = new
        self.old_share = check_float("old_share", old_share, 0, 1)
        self.ramp = check_int("ramp", ramp, 0)
        self.seed = check_int("seed", seed, 0)
        self.start = check_int("start", start, 0)
        self._process = (0, 1)  # Its rank and the number of processes, for a spawned worker.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_process": _process() or self._process}

    def __iter__(self) -> Iterator[Any]:
        rank, processes = _process() or self._process
        worker = get_worker_info()
        first = self.start + rank + (processes * worker.id if worker else 0)
        stride = processes * (worker.num_workers if worker else 1)
        return (data[row] for data, row in islice(self._picks(), first, None, stride))

    def _picks(self) -> Iterator[tuple[Any, int]]:
        """Yield the dataset and the row of each example in the whole stream."""
        choice_rng, old_rng, new_rng = np.random.default_rng(self.seed).spawn(3)
        old_rows = _epochs(len(self.old), old_rng)
        new_rows = _epochs(len(self.new), new_rng)
        for position in count():
            ramp = min(position / self.ramp, 1) if self.ramp else 1
            if choice_rng.random() < ramp * (1 - self.old_share):
                yield self.new, next(new_rows)
            else:
                yield self.old, next(old_rows)


def _epochs(size: int, rng: np.random.Generator) -> Iterator[int]:
    while True:
        yield from map(int, rng.permutation(size))


def _process() -> tuple[int, int] | None:
    """Return the rank and the number of processes, if the dataset has to split itself."""
    accelerate = sys.modules.get("accelerate.state")
    if accelerate and accelerate.is_initialized():  # It splits any stream by itself.
        return None
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None
