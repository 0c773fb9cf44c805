"""The training loop. Step k is the model after k updates."""

from collections.abc import Callable, Sequence
from itertools import islice

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from stability_gap.data.examples import Examples
from stability_gap.methods.joint import joint_batches
from stability_gap.streams import Stream, generator


def train(
    forward: Callable[[Tensor], Tensor],
    optimizer: torch.optim.Optimizer,
    tasks: Sequence[Examples],
    steps_per_task: int,
    batch_size: int,
    seed: int,
    observe: Callable[[int], None],
) -> Tensor:
    """Train on each task in turn and call `observe` at every step. Returns each update's loss."""
    losses = torch.empty(len(tasks) * steps_per_task, device=tasks[0].labels.device)
    step = 0
    observe(step)
    for seen in range(1, len(tasks) + 1):
        order = generator(seed, Stream.DATA_ORDER, seen)
        batches = joint_batches(tasks[:seen], batch_size * seen, order)
        for inputs, labels in islice(batches, steps_per_task):
            optimizer.zero_grad()
            loss = cross_entropy(forward(inputs), labels)
            loss.backward()
            optimizer.step()
            losses[step] = loss.detach()
            step += 1
            observe(step)
    return losses
