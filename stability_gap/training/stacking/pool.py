"""Training sets that stay on the device, and are indexed there without a word from the host."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stability_gap.data.examples import Examples, as_inputs
from stability_gap.methods.base import Batch


class Pool:
    """Rows count through the tasks laid end to end, as in `Method.batches`."""

    def __init__(self, tasks: Sequence[Examples]) -> None:
        device = tasks[0].labels.device
        self._shape = tasks[0].shape
        self._shared = all(task.pixels is tasks[0].pixels for task in tasks)
        self._pixels = tasks[0].pixels if self._shared else torch.cat([t.pixels for t in tasks])
        self.labels = torch.cat([task.labels for task in tasks])
        self._starts = torch.from_numpy(np.cumsum([0, *map(len, tasks)])).to(device)
        unmoved = torch.arange(self._pixels.shape[1], device=device)
        self._sources = torch.stack([unmoved if t.source is None else t.source for t in tasks])
        outputs = [task.outputs for task in tasks if task.outputs is not None]
        self._outputs = torch.stack(outputs) if outputs else None

    def batch(self, rows: Tensor) -> Batch:
        """Make a batch whose first two axes are those of `rows` [seeds, examples]."""
        task = torch.bucketize(rows, self._starts, right=True) - 1
        stored = rows - self._starts[task] if self._shared else rows
        source = self._sources[task]
        images = self._pixels[stored].gather(2, source.clamp(min=0)) * (source >= 0)
        outputs = None if self._outputs is None else self._outputs[task]
        return Batch(as_inputs(images).unflatten(2, self._shape), self.labels[rows], outputs)
