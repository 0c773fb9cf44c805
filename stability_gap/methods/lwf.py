"""Learning without forgetting: on the new examples, keep the old outputs of the last switch.

Li and Hoiem, Learning without Forgetting, TPAMI 2018.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn
from torch.nn.functional import kl_div

from stability_gap.data.batches import Source
from stability_gap.methods.base import Batch, Method, classes_of, has_classes, own_head
from stability_gap.utils.checks import check_float
from stability_gap.utils.isolation import copied, evaluating, tensors


class LwF(Method):
    """Distil the old outputs on the new examples: L + λ · Σ_heads KL(old ‖ new).

    That differs from the paper's cross-entropy by a constant, and as there, no T² scales it. Tasks
    without heads of their own share one, over the classes seen so far. A language model distils
    its whole vocabulary at each token.

    Args:
        strength: The factor λ.
        temperature: The temperature T that softens both distributions.

    Example:
        stability-gap train method=lwf method.temperature=2
    """

    first_order_only = True
    joins_late = True

    def __init__(self, strength: float, temperature: float) -> None:
        self.strength = check_float("method.strength", strength, 0)
        self.temperature = check_float("method.temperature", temperature, 0, ends=False)
        self.teacher: list[Tensor] = []  # The weights and buffers at the last switch.
        self.heads: list[list[int]] = []  # The classes of each. Data without classes have none.

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        if not self.teacher:
            return super().loss(model, batch)
        with evaluating(model, list(zip(tensors(model), self.teacher, strict=True))):
            old_logits = batch.objective.logits(model, batch)
        logits = batch.objective.logits(model, batch)
        loss = batch.loss(logits)
        heads: Sequence[list[int] | slice] = [*self.heads] or [slice(None)]
        for head in heads:
            new = self._softened(logits[..., head])
            old = self._softened(old_logits[..., head])
            loss = loss + self.strength * kl_div(new, old, reduction="batchmean", log_target=True)
        return loss

    def _softened(self, logits: Tensor) -> Tensor:
        """Return log-probabilities at the temperature, with a row per example or per token."""
        return (logits.flatten(0, -2) / self.temperature).log_softmax(1)

    def end_task(self, model: nn.Module, tasks: Sequence[Source], rng: np.random.Generator) -> None:
        self.teacher = copied(model)
        if has_classes(tasks):
            shared = classes_of(tasks)
            heads = {tuple(own_head(task) or shared) for task in tasks}
            self.heads = [list(head) for head in sorted(heads, reverse=True)]
