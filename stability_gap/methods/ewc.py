"""Elastic weight consolidation: L + Σ_tasks Σ_i λ/2 · F_i · (θ_i − θ*_i)².

Kirkpatrick et al., Overcoming catastrophic forgetting in neural networks, PNAS 2017.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from stability_gap.data.examples import Examples
from stability_gap.methods.base import Batch, Method
from stability_gap.methods.gradients import flat_gradient, trained
from stability_gap.utils.checks import check_float, check_int
from stability_gap.utils.isolation import evaluating


class EWC(Method):
    """Pull the weights towards those that each old task ended with.

    The tasks' penalties add up to one quadratic, so memory does not grow with their number.

    Args:
        strength: The factor λ of the penalty.
        samples: The number of images that estimate the Fisher information F.

    Example:
        stability-gap train method=ewc method.strength=100
    """

    first_order_only = True

    def __init__(self, strength: float, samples: int) -> None:
        self.strength = check_float("method.strength", strength, 0)
        self.samples = check_int("method.samples", samples, 1)
        self.fisher: Tensor | None = None
        self.anchor = self.least = torch.zeros(())  # Where the sum is smallest, and that sum.

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        loss = super().loss(model, batch)
        if self.fisher is None:
            return loss
        penalty = self.fisher @ (_flat(model) - self.anchor).square() + self.least
        return loss + self.strength / 2 * penalty

    def end_task(
        self, model: nn.Module, tasks: Sequence[Examples], rng: np.random.Generator
    ) -> None:
        fisher, weights = self._fisher(model, tasks[-1], rng), _flat(model).detach()
        if self.fisher is None:
            self.fisher, self.anchor = fisher, weights
            return
        total = self.fisher + fisher
        share, apart = torch.where(total > 0, fisher / total, 0), weights - self.anchor
        self.least = self.least + (self.fisher * share) @ apart.square()
        self.fisher, self.anchor = total, self.anchor + share * apart

    def _fisher(self, model: nn.Module, task: Examples, rng: np.random.Generator) -> Tensor:
        """Average (∂ log p(y|x) / ∂θ)² over single images, with y drawn from the model."""
        rows = rng.choice(len(task), min(self.samples, len(task)), replace=False)
        total = torch.zeros_like(_flat(model))
        with evaluating(model), torch.enable_grad():
            for row in rows.reshape(-1, 1):
                batch = Batch.of([task], [row])
                logs = batch.allowed(model(batch.inputs))[0].log_softmax(0)
                label = np.argmax(logs.detach().cpu().numpy() + rng.gumbel(size=len(logs)))
                gradient = flat_gradient(logs[int(label)], model)
                total.addcmul_(gradient, gradient)
        return total / len(rows)


def _flat(model: nn.Module) -> Tensor:
    return torch.cat([parameter.flatten() for parameter in trained(model)])
