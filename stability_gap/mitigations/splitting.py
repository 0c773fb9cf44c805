"""Split a batch's loss into the parts of its old and its new examples."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from torch import nn

from stability_gap.methods.base import Batch
from stability_gap.models.normalising import Normalise
from stability_gap.utils.isolation import get_rng_state, set_rng_state

_PER_EXAMPLE = (nn.Sequential, nn.Flatten, nn.Linear, nn.Conv2d, nn.ReLU, nn.MaxPool2d, Normalise)


def treats_examples_apart(model: nn.Module) -> bool:
    """Say whether an example's outputs are known not to depend on the batch that it is in."""
    return all(type(module) in _PER_EXAMPLE for module in model.modules())


def rows_of_parts(batch: Batch, each_old_task: bool) -> list[slice]:
    """Return the rows of the old examples, in one or per task, and last those of the new ones."""
    sizes = batch.sizes if each_old_task else (sum(batch.sizes[:-1]), batch.sizes[-1])
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def share_of(batch: Batch, rows: slice = slice(None)) -> float:
    """Return the weight that these examples have in the loss."""
    if batch.weights is None:
        return len(batch.labels[rows]) / len(batch.labels)
    return float(batch.weights[rows].sum())


def cut_to(batch: Batch, rows: slice) -> Batch:
    """Return these examples alone, with weights that add up to 1."""
    weights = None if batch.weights is None else batch.weights[rows] / (share_of(batch, rows) or 1)
    outputs = None if batch.outputs is None else batch.outputs[rows]
    labels = batch.labels[rows]
    return Batch(batch.inputs[rows], labels, outputs, weights, sizes=(len(labels),))


def focused_on(batch: Batch, rows: slice) -> Batch:
    """Return the whole batch, with all of its weight on these examples."""
    part, weights = cut_to(batch, rows), torch.zeros(len(batch.labels), device=batch.labels.device)
    weights[rows] = 1 / len(part.labels) if part.weights is None else part.weights
    return replace(batch, weights=share_of(batch) * weights)


def rewinder(model: nn.Module) -> Callable[[], None]:
    """Return what brings back the present buffers and random states, for a pass to be repeated."""
    rng = get_rng_state(parameter.device for parameter in model.parameters())
    kept = [buffer.clone() for buffer in model.buffers()]

    @torch.no_grad()
    def rewind() -> None:
        set_rng_state(rng)
        for buffer, values in zip(model.buffers(), kept, strict=True):
            buffer.copy_(values)

    return rewind
