"""The weights that are evaluated, where they are not those in training."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from stability_gap.models.copying import copy_model, eval_copy
from stability_gap.optimizers.updater import Updater
from stability_gap.utils.isolation import preserve_rng_state, tensors


class EvaluatedWeights:
    """Keep `model`, the network that the curves describe.

    Args:
        trained: The model in training. It is `model` too, unless the next two call for a copy.
        average: The decay of an exponential average over all updates so far, corrected for its
            start as Adam's moments are. It covers batch norm's statistics too.
        schedule_free: Whether an optimizer of the run is evaluated elsewhere than it trains.
        is_static: Says whether nothing but the values of the model's tensors can have changed,
            so that a copy can be brought up to date instead of made anew.
        readout: Changes the weights of each copy that is measured, as a mitigation may.
    """

    def __init__(
        self,
        trained: nn.Module,
        average: float | None = None,
        schedule_free: bool = False,
        is_static: Callable[[], bool] = lambda: True,
        readout: Callable[[nn.Module], None] | None = None,
    ) -> None:
        self._readout = readout
        self.trained, self.is_static, self._average = trained, is_static, average
        self._point = eval_copy(trained) if schedule_free else trained
        self.model = copy_model(trained) if average else self._point

    @torch.no_grad()
    def follow(self, updater: Updater, step: int, inputs: Tensor) -> None:
        """Take in an update, which was made on `inputs`."""
        if self._point is not self.trained:
            with updater.evaluation_point():
                self._point = eval_copy(self.trained, self._point if self.is_static() else None)
            if updater.is_schedule_free:
                _estimate_batch_norm(self._point, inputs)
        if not self._average:
            self.model = self._point
            return
        if not self.is_static():
            self.model = _with_tensors_of(self.model, copy_model(self._point))
        share = (1 - self._average) / (1 - self._average**step)
        for mean, new in zip(tensors(self.model), tensors(self._point), strict=True):
            if mean.is_floating_point():
                mean.lerp_(new, share)
            else:
                mean.copy_(new)

    def copy(self, spare: nn.Module | None = None) -> nn.Module:
        """Return a copy to measure. `spare` is an earlier one, if only the tensors have changed."""
        copy = eval_copy(self.model, spare)
        if self._readout:
            self._readout(copy)
        return copy

    def final(self) -> nn.Module:
        """Return the network that the curves end on."""
        return self.copy() if self._readout else self.model

    def keep(self) -> None:
        """Keep `model` as it is now, whatever happens to the one in training."""
        self.model = copy_model(self.model)

    def resume(self, updater: Updater) -> None:
        """Take in the trained weights of a checkpoint, which may not hold the evaluated ones."""
        if self._point is not self.trained and not self._average:
            with updater.evaluation_point():
                self.model = self._point = eval_copy(self.trained)


def _with_tensors_of(source: nn.Module, target: nn.Module) -> nn.Module:
    """Give `target` those tensors of `source` that it has under the same name and shape."""
    known = dict([*source.named_parameters(), *source.named_buffers()])
    for name, tensor in [*target.named_parameters(), *target.named_buffers()]:
        if name in known and known[name].shape == tensor.shape:
            tensor.copy_(known[name])
    return target


def _estimate_batch_norm(model: nn.Module, inputs: Tensor) -> None:
    """Batch norm's statistics belong to the weights in training, so others need their own."""
    norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    if not norms:
        return
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.train().momentum = 1.0
    with preserve_rng_state([inputs.device]):
        model(inputs)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.eval().momentum = momentum
