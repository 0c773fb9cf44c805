"""The weights that are evaluated, where they are not those in training."""

import copy

import torch
from torch import Tensor, nn

from stability_gap.optimizers.updater import Updater
from stability_gap.utils.isolation import preserve_rng_state, tensors


class EvaluatedWeights:
    """`model` is the one in training, unless `apart` or `average` call for a copy.

    `average` is the decay of an exponential average over all updates so far, corrected for its
    start as Adam's moments are. It covers batch norm's statistics too.
    """

    def __init__(self, model: nn.Module, average: float | None, apart: bool) -> None:
        self._trained, self._average = model, average
        self._point = copy.deepcopy(model) if apart else model
        self.model = copy.deepcopy(model) if average else self._point

    @torch.no_grad()
    def follow(self, updater: Updater, step: int, inputs: Tensor) -> None:
        """Call after each update, with its images."""
        if self._point is not self._trained:
            with updater.evaluation_point():
                copy_state(self._trained, self._point)
            if updater.is_schedule_free:
                _estimate_statistics(self._point, inputs)
        if self._average:
            share = (1 - self._average) / (1 - self._average**step)
            for mean, new in zip(tensors(self.model), tensors(self._point), strict=True):
                mean.lerp_(new, share) if mean.is_floating_point() else mean.copy_(new)


@torch.no_grad()
def copy_state(source: nn.Module, target: nn.Module) -> None:
    for old, new in zip(tensors(target), tensors(source), strict=True):
        old.copy_(new)


def _estimate_statistics(model: nn.Module, inputs: Tensor) -> None:
    """Batch norm's statistics belong to the weights in training, so others need their own."""
    norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    if norms:
        model.eval()
        for norm in norms:
            norm.train().momentum = 1.0
        with preserve_rng_state([inputs.device]):
            model(inputs)
