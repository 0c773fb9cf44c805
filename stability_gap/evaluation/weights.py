"""The weights that a run of our trainer is evaluated at, where they are not those in training."""

from typing import Any

import torch
from torch import Tensor, nn

from stability_gap.models.inspection import training_batch_norms
from stability_gap.optimizers.updater import Updater
from stability_gap.utils.isolation import Weights, eval_mode, isolated, swapped


class EvaluatedWeights:
    """Follow a schedule-free optimizer's evaluation point, and an average of the weights.

    Args:
        model: The model in training.
        average: The decay of an exponential average over all updates so far, corrected for its
            start as Adam's moments are. It covers batch norm's statistics too.
    """

    def __init__(self, model: nn.Module, average: float | None = None) -> None:
        self._model = model
        self._decay = average
        self._values = _copy_tensors(model) if average else {}  # By the names of the tensors.

    def current(self) -> Weights:
        """Pair the model's tensors with their evaluated values. One that is new keeps its own."""
        if not self._values:
            return ()
        return [
            (tensor, self._values[name])
            for name, tensor in _named_tensors(self._model).items()
            if self._has_values(name, tensor)
        ]

    @torch.no_grad()
    def follow(self, updater: Updater, step: int, inputs: Any) -> None:
        """Take in an update, which was made on `inputs`."""
        point = self._evaluation_point(updater)
        if point:
            point |= self._batch_norm_statistics(point, inputs)
        if not self._decay:
            self._values = point
            return
        share = (1 - self._decay) / (1 - self._decay**step)
        for name, new in (point or _named_tensors(self._model)).items():
            if self._has_values(name, new) and new.is_floating_point():
                self._values[name].lerp_(new, share)
            else:
                self._values[name] = new.detach().clone()

    def state_dict(self) -> dict[str, Any]:
        """Return the model's state dict at the evaluated weights."""
        with swapped(self.current()):
            return self._model.state_dict()

    def load_state_dict(self, average: dict[str, Any] | None, updater: Updater) -> None:
        """Go on from a checkpoint that the model and `updater` have loaded, and its `average`."""
        if average is None:
            self._values = self._evaluation_point(updater)
            return
        with swapped(self.current()):
            self._model.load_state_dict(average)

    def _has_values(self, name: str, tensor: Tensor) -> bool:
        return name in self._values and self._values[name].shape == tensor.shape

    def _evaluation_point(self, updater: Updater) -> dict[str, Tensor]:
        """Return the weights of a schedule-free optimizer's eval mode, and none for another."""
        if not updater.is_schedule_free:
            return {}
        with updater.evaluation_point():
            return _copy_tensors(self._model)

    def _batch_norm_statistics(self, point: dict[str, Tensor], inputs: Any) -> dict[str, Tensor]:
        """Estimate the buffers at `point`, since the model's belong to the weights in training."""
        model = self._model
        norms = list(training_batch_norms(model).values())  # A frozen one keeps its statistics.
        if not norms:
            return {}
        weights = [(tensor, point[name]) for name, tensor in _named_tensors(model).items()]
        with isolated(model, weights), eval_mode(model):
            for norm in norms:
                norm.train()
                norm.momentum = 1.0
            model(inputs)
            return {name: buffer.detach() for name, buffer in model.named_buffers()}


def _named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict([*model.named_parameters(), *model.named_buffers()])


def _copy_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.detach().clone() for name, tensor in _named_tensors(model).items()}
