"""The training loop. Step k is the model after k updates."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

from torch import Tensor, nn

from stability_gap.config.schema import Settings
from stability_gap.data.examples import Examples
from stability_gap.methods.base import Batch, Method
from stability_gap.optimizers.updater import Updater
from stability_gap.utils.streams import Stream, generator


@dataclass(frozen=True)
class Update:
    step: int
    batch: Batch
    loss: Tensor


def train(
    model: nn.Module,
    method: Method,
    updater: Updater,
    tasks: list[Examples],
    settings: Settings,
    step: int = 0,
) -> Iterator[Update]:
    """Train on each task in turn, from `step` on, and yield after every update."""
    for old, phase in enumerate(settings.phases(len(tasks))):
        if step >= phase.stop:
            continue
        if old and step == phase.start:
            with updater.evaluation_point():
                method.end_task(model, tasks[:old], generator(settings.seed, Stream.METHOD, old))
            updater.switch(settings.training_of(old + 1))
        order = generator(settings.seed, Stream.DATA_ORDER, old + 1)
        batches, length = method.batches(tasks[: old + 1], phase.batch_size, order), phase.length
        for batch in islice(batches, step - phase.start, length):
            loss = updater.update(
                partial(method.backward, model, batch), step - phase.start, length
            )
            step += 1
            yield Update(step, batch, loss)
