"""Elastic weight consolidation: L + Σ_tasks Σ_i λ/2 · F_i · (θ_i − θ*_i)².

Kirkpatrick et al., Overcoming catastrophic forgetting in neural networks, PNAS 2017.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from stability_gap.data.batches import Source
from stability_gap.methods.base import Batch, Method
from stability_gap.methods.gradients import differentiate, trained
from stability_gap.utils.checks import check_float, check_int
from stability_gap.utils.isolation import evaluating


class EWC(Method):
    """Pull the weights towards those that each old task ended with.

    The tasks' penalties add up to one quadratic, so memory does not grow with their number. A
    task's penalty covers the parameters that were not frozen when it ended.

    Args:
        strength: The factor λ of the penalty.
        samples: The number of examples that estimate the Fisher information F.

    Example:
        stability-gap train method=ewc method.strength=100
    """

    first_order_only = True

    def __init__(self, strength: float, samples: int) -> None:
        self.strength = check_float("method.strength", strength, 0)
        self.samples = check_int("method.samples", samples, 1)
        self.fisher: Tensor | None = None
        self.anchor = torch.zeros(())  # The weights at which the summed penalty is smallest.
        self.least = torch.zeros(())  # The penalty there.
        self.places: list[int] = []  # Which of the model's parameters these vectors cover.

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        loss = super().loss(model, batch)
        if self.fisher is None:
            return loss
        weights = _flatten(list(model.parameters()), self.places)
        penalty = self.fisher @ (weights - self.anchor).square() + self.least
        return loss + self.strength / 2 * penalty

    def end_task(self, model: nn.Module, tasks: Sequence[Source], rng: np.random.Generator) -> None:
        newly_trained = [place for place in trained_places(model) if place not in self.places]
        self.places = self.places + newly_trained
        fisher = _flatten(self._fisher(model, tasks[-1], rng), self.places)
        weights = _flatten(list(model.parameters()), self.places).detach()
        if self.fisher is None:
            self.fisher = fisher
            self.anchor = weights
            return
        added = len(weights) - len(self.anchor)
        old_fisher = pad(self.fisher, (0, added))
        old_anchor = pad(self.anchor, (0, added))
        self.fisher = old_fisher + fisher
        share = torch.where(self.fisher > 0, fisher / self.fisher, 0)
        distance = weights - old_anchor
        self.least = self.least + (old_fisher * share) @ distance.square()
        self.anchor = old_anchor + share * distance

    def _fisher(self, model: nn.Module, task: Source, rng: np.random.Generator) -> list[Tensor]:
        """Average (∂ log p(y|x) / ∂θ)² over single examples, with y drawn from the model.

        A language model draws a y for each token, and gets the mean over the tokens, as its loss
        does. The result has an entry per parameter, which is 0 for a frozen one.
        """
        rows = rng.choice(len(task), min(self.samples, len(task)), replace=False)
        sizes = [parameter.numel() for parameter in trained(model)]
        total = trained(model)[0].new_zeros(sum(sizes))
        with evaluating(model), torch.enable_grad():
            for row in rows.reshape(-1, 1):
                batch = Batch.of([task], [row])
                logs = batch.allowed(batch.objective.logits(model, batch)).log_softmax(-1)
                logs = logs.flatten(0, -2)
                labels = (logs.numpy(force=True) + rng.gumbel(size=logs.shape)).argmax(1)
                drawn = logs[np.arange(len(logs)), labels]
                # The tokens' draws are independent, so in the square only their own terms count.
                gradient, _ = differentiate(drawn.sum() / math.sqrt(len(drawn)), model)
                total.addcmul_(gradient, gradient)
        means = iter((total / len(rows)).split(sizes))
        return [
            next(means) if parameter.requires_grad else total.new_zeros(()).expand_as(parameter)
            for parameter in model.parameters()
        ]


def trained_places(model: nn.Module) -> list[int]:
    """Return the positions in `model.parameters()` of those that are not frozen."""
    return [place for place, parameter in enumerate(model.parameters()) if parameter.requires_grad]


def _flatten(tensors: Sequence[Tensor], places: Sequence[int]) -> Tensor:
    return torch.cat([tensors[place].flatten() for place in places])
