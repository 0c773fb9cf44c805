"""What a probe is given, and what it returns."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from stability_gap.data.examples import Task
from stability_gap.methods.base import Batch
from stability_gap.utils.checks import check_int
from stability_gap.utils.streams import Stream, generator

Reading = tuple[str, float, float]  # A series, a place on its axis (mostly the step), a value.
_CHUNK = 512


@dataclass(frozen=True)
class ProbeContext:
    """What a probe is given.

    Attributes:
        model: The model in eval mode, at the weights that the curves describe. For a probe
            `of_update` it has the weights in training from before the update. All that a probe
            does to it is undone, but a probe must not write into its parameters.
        update: For a probe `of_update`, the change of each parameter by its name.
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

    def images(self, task: int, samples: int | None, part: str = "test") -> list[Batch]:
        """Return the same `samples` images of a task's `train` or `test` set, in chunks."""
        examples = getattr(self.tasks[task], part)
        rng = generator(self.seed, Stream.PROBE, task)
        rows = rng.choice(len(examples), min(samples or len(examples), len(examples)), False)
        return [Batch.of([examples], [r]) for r in np.split(rows, range(_CHUNK, len(rows), _CHUNK))]


class Probe:
    """A measurement each `every` steps, on `samples` images. Checkpoints store its attributes."""

    of_update = False  # Whether it measures the update, which costs a copy of the weights.

    def __init__(self, every: int, samples: int | str = "all") -> None:
        self.every = check_int("A probe's every", every, 1)
        self.samples = None if samples == "all" else check_int("A probe's samples", samples, 1)

    def due(self, step: int, bounds: Sequence[int]) -> bool:
        return step % self.every == 0 and (step > 0 or not self.of_update)

    def measure(self, context: ProbeContext) -> Iterator[Reading]:
        raise NotImplementedError


def shares(chunks: Sequence[Batch]) -> Iterator[tuple[Batch, float]]:
    """Pair each chunk with its share of all images."""
    total = sum(len(chunk.labels) for chunk in chunks)
    return ((chunk, len(chunk.labels) / total) for chunk in chunks)


@torch.no_grad()
def hits(model: nn.Module, chunks: Sequence[Batch]) -> Tensor:
    """Mark the images that the model gets right."""
    return torch.cat([c.allowed(model(c.inputs)).argmax(1) == c.labels for c in chunks]).cpu()
