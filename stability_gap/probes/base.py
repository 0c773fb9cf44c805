"""What a probe is given, and what it returns."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor, nn

from stability_gap.data.batches import Batch
from stability_gap.data.examples import Task
from stability_gap.models.inspection import examples_per_pass
from stability_gap.utils.checks import check_int
from stability_gap.utils.streams import Stream, generator

Reading = tuple[str, float, float]  # A series, a place on its axis (mostly the step), a value.
Share = tuple[Batch, float]  # A batch, and its share of all the examples.
_BATCH = 512


@dataclass(frozen=True)
class ProbeContext:
    """What a probe is given.

    Attributes:
        model: The model in eval mode, at the weights that the curves describe. For a probe
            `of_update` it has the weights in training from before the update. All that a probe
            does to it is undone, but a probe must not write into its parameters.
        update: For a probe `of_update`, the change of each trained parameter by its name.
        gradient_norm: For a probe `of_update`, the length of the gradient before clipping.
    """

    step: int
    seed: int
    bounds: Sequence[int]
    tasks: Sequence[Task]
    model: nn.Module
    update: Mapping[str, Tensor] = field(default_factory=dict)
    gradient_norm: Tensor | None = None

    @property
    def started(self) -> int:
        """How many tasks have started, one that starts at this step among them."""
        return min(bisect_right(self.bounds, self.step), len(self.tasks))

    @property
    def trained(self) -> int:
        """The task, counted from 0, that made the update."""
        return bisect_left(self.bounds, self.step) - 1

    def batches(self, task: int, samples: int | None, part: str = "test") -> Iterator[Share]:
        """Yield the same `samples` examples of a task's `train` or `test` set, a few at a time."""
        source = getattr(self.tasks[task], part)
        rng = generator(self.seed, Stream.PROBE, task)
        count = min(samples or len(source), len(source))
        picked = rng.choice(len(source), count, replace=False)
        size = examples_per_pass(self.model, source, _BATCH)
        for rows in np.split(picked, range(size, count, size)):
            yield Batch.of([source], [rows]), len(rows) / count


class Probe:
    """A measurement each `every` steps, on `samples` examples. Checkpoints hold its attributes."""

    of_update = False  # Whether it measures the update, which costs a copy of the weights.

    def __init__(self, every: int, samples: int | str = "all") -> None:
        self.every = check_int("A probe's every", every, 1)
        self.samples = None if samples == "all" else check_int("A probe's samples", samples, 1)

    def due(self, step: int, bounds: Sequence[int]) -> bool:
        return step % self.every == 0 and (step > 0 or not self.of_update)

    def measure(self, context: ProbeContext) -> Iterator[Reading]:
        raise NotImplementedError
