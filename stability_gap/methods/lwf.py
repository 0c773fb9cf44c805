"""Learning without forgetting: on the new images, keep the old outputs as they were at the switch.

Li and Hoiem, Learning without Forgetting, TPAMI 2018.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import kl_div

from stability_gap.data.batches import Source
from stability_gap.data.examples import Examples
from stability_gap.errors import InputError
from stability_gap.methods.base import Batch, Method
from stability_gap.utils.checks import check_float
from stability_gap.utils.isolation import copied, evaluating, tensors


class LwF(Method):
    """Distil the old outputs on the new images: L + λ · Σ_heads KL(old ‖ new).

    That differs from the paper's cross-entropy by a constant, and as there, no T² scales it. Tasks
    without heads of their own share one, over the classes seen so far.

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
        self.teacher: list[Tensor] = []
        self.heads: list[Tensor] = []

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        if not self.heads:
            return super().loss(model, batch)
        copies = [(t, kept.clone()) for t, kept in zip(tensors(model), self.teacher, strict=True)]
        with evaluating(model, copies):
            recorded = model(batch.inputs)
        logits = model(batch.inputs)
        loss = batch.loss(logits)
        for head in self.heads:
            new, old = ((x[:, head] / self.temperature).log_softmax(1) for x in (logits, recorded))
            loss = loss + self.strength * kl_div(new, old, reduction="batchmean", log_target=True)
        return loss

    def end_task(self, model: nn.Module, tasks: Sequence[Source], rng: np.random.Generator) -> None:
        images = [task for task in tasks if isinstance(task, Examples)]
        if len(images) < len(tasks):
            raise InputError("method=lwf works only with images that are held in memory.")
        self.teacher = copied(model)
        own = [task.outputs for task in images if task.outputs is not None]
        if own:
            self.heads = [head.nonzero()[:, 0] for head in torch.stack(own).unique(dim=0)]
        else:
            self.heads = [torch.cat([task.labels.unique() for task in images]).unique()]
