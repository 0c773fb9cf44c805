"""Examples whose pixels are moved by a kernel, several times as fast as by `torch.gather`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from stability_gap.accel.failsafe import Failsafe
from stability_gap.accel.kernels.pixels import take_moved
from stability_gap.data.examples import Examples, Task


@dataclass(frozen=True, eq=False)
class CompiledExamples(Examples):
    failsafe: Failsafe = field(kw_only=True)

    def take(self, rows: Tensor) -> Tensor:
        if self.failsafe.active and self.source is not None and self.pixels.dtype == torch.uint8:
            with self.failsafe.catching():
                arrays = (part.contiguous().numpy() for part in (self.pixels, rows, self.source))
                return torch.from_numpy(take_moved(*arrays)).view(-1, *self.shape)
        return super().take(rows)


def with_compiled_take(tasks: Sequence[Task], failsafe: Failsafe) -> list[Task]:
    """Convert each task. Shared examples stay shared, and a user's own subclass stays as it is."""
    converted = {
        part: CompiledExamples(**vars(part), failsafe=failsafe) if type(part) is Examples else part
        for task in tasks
        for part in (task.train, task.test)
    }
    return [replace(task, train=converted[task.train], test=converted[task.test]) for task in tasks]
