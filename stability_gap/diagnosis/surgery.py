"""Experiments on the plain arm's low point that need no training."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stability_gap.diagnosis.arms import OLD_HEAD, OLD_STATISTICS, Arm, Switch, Trial, batch_norms
from stability_gap.errors import InputError
from stability_gap.methods.gradients import trained_by_name
from stability_gap.models.inspection import finding_head, head
from stability_gap.utils.isolation import isolated, swapped, with_copies

_NODES = (5, 20)  # Of the integral from the switch to the low point, if fewer are not enough.
_ACCURACY = 0.02
_MOST_LAYERS = 12  # A model with more is summed up by its blocks.
Values = dict[Tensor, Tensor]  # Other values for a model's tensors.


@dataclass(frozen=True)
class Surgery:
    """What one low point has shown.

    Attributes:
        scores: The old test score after each operation that applies to the model.
        features_train: Whether anything but the head trains.
        loss_rise: That of the old training loss, from the switch to the low point.
        layers: Each layer's part of that rise.
        gradient_ratio: The old gradient's length over the new one's, at the switch.
    """

    scores: dict[Arm, float]
    features_train: bool
    loss_rise: float
    layers: dict[str, float]
    gradient_ratio: float


class LowPoint:
    """Keep the evaluated model as it was at the switch, and at its worst old score so far."""

    def __init__(self, switch: Switch, trial: Trial) -> None:
        self._switch = switch
        self._evaluator = trial.evaluator
        self._model = trial.evaluator.model
        self._start: Values = {}
        self._low: Values = {}
        self._worst = math.inf

    def watch(self, old_score: float) -> None:
        """Call it within each evaluation, from the switch on."""
        if self._switch.score.sign * old_score < self._worst:
            self._worst = self._switch.score.sign * old_score
            self._low = dict(
                with_copies([*trained_by_name(self._model).values(), *self._model.buffers()])
            )
            self._start = self._start or self._low

    def operate(self, order: int) -> Surgery:
        norms = batch_norms(self._model)
        old = self._switch.sample("old", order)
        new = self._switch.sample("new", order)
        scores = {}
        with self._evaluator.measuring():
            with swapped(list(self._start.items())), finding_head(self._model):
                start_loss = self._loss(old)
                ratio = _length(self._gradients(old)) / _length(self._gradients(new))
            own_head = self._own_head()
            with swapped(list(self._low.items())):
                low_loss = self._loss(old)
                layers = self._allocate(old, start_loss, low_loss)
                if norms:
                    scores[OLD_STATISTICS] = self._score_with_statistics_of(old, norms)
                if own_head:
                    with swapped([(weight, self._start[weight]) for weight in own_head]):
                        scores[OLD_HEAD] = self._switch.scores(self._model)[0]
        features_train = len(own_head) < len(trained_by_name(self._model))
        return Surgery(scores, features_train, low_loss - start_loss, layers, float(ratio))

    def _own_head(self) -> list[Tensor]:
        """Return the head's trained weights, unless it shares any or is the whole model."""
        try:
            weights = list(head(self._model).parameters())
        except InputError:
            return []
        uses = [weight for _, weight in self._model.named_parameters(remove_duplicate=False)]
        others = [used for used in uses if not any(used is weight for weight in weights)]
        if not others or len(uses) - len(others) > len(weights):
            return []
        return [weight for weight in weights if weight.requires_grad]

    def _loss(self, batches: Sequence[Any]) -> float:
        return float(np.mean([float(self._switch.loss(self._model, batch)) for batch in batches]))

    @torch.enable_grad()
    def _gradients(self, batches: Sequence[Any]) -> list[Tensor]:
        weights = list(trained_by_name(self._model).values())
        totals = [torch.zeros_like(weight) for weight in weights]
        for batch in batches:
            loss = self._switch.loss(self._model, batch) / len(batches)
            torch._foreach_add_(totals, torch.autograd.grad(loss, weights, materialize_grads=True))
        return totals

    def _score_with_statistics_of(self, batches: Sequence[Any], norms: Sequence[Any]) -> float:
        with isolated(self._model):
            for norm in norms:
                norm.reset_running_stats()
                norm.momentum = None  # A plain mean over the batches.
                norm.training = True
            self._loss(batches)
            for norm in norms:
                norm.training = False
            return self._switch.scores(self._model)[0]

    def _allocate(self, old: Sequence[Any], start_loss: float, low_loss: float) -> dict[str, float]:
        """Split the loss's rise by layer: the integral of g_old · dθ along the straight line.

        That is the loss change allocation of Lan et al. (2019), on a line in place of the steps.
        The buffers have no gradient, so they move first, and their part is measured.
        """
        with swapped(
            [(weight, self._start[weight]) for weight in trained_by_name(self._model).values()]
        ):
            from_buffers = self._loss(old) - start_loss
        known = {"running statistics": from_buffers} if from_buffers else {}
        for nodes in _NODES:
            parts = known | self._integrate(old, nodes)
            rest = low_loss - start_loss - sum(parts.values())
            if abs(rest) <= _ACCURACY * sum(map(abs, parts.values())):
                return parts
        return parts | {"no layer": rest}

    def _integrate(self, old: Sequence[Any], nodes: int) -> dict[str, float]:
        trained = trained_by_name(self._model)
        ends = [(weight, self._start[weight], self._low[weight]) for weight in trained.values()]
        layer_of = _layer_names(trained)
        parts: dict[str, float] = defaultdict(float)
        for node, width in zip(*np.polynomial.legendre.leggauss(nodes), strict=True):
            place = float(node + 1) / 2
            with swapped([(weight, start.lerp(low, place)) for weight, start, low in ends]):
                gradients = self._gradients(old)
            for name, gradient, (_, start, low) in zip(trained, gradients, ends, strict=True):
                parts[layer_of[name]] += float(width) / 2 * float((gradient * (low - start)).sum())
        return parts


def _length(gradients: Sequence[Tensor]) -> Tensor:
    return nn.utils.get_total_norm(gradients)


def _layer_names(weights: Mapping[str, Tensor]) -> dict[str, str]:
    """Name each weight's module, or in a deep model its block, such as `transformer.h.3`."""
    layers = {name: name.rpartition(".")[0] or name for name in weights}
    if len(set(layers.values())) <= _MOST_LAYERS:
        return layers
    blocks = {name: re.match(r".+?\.\d+(?=\.|$)", layer) for name, layer in layers.items()}
    return {name: block[0] if block else layers[name] for name, block in blocks.items()}
