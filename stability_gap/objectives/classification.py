"""Classification: trained by cross-entropy, and scored by accuracy."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from stability_gap.metrics.scores import ACCURACY
from stability_gap.objectives.base import Labelled, Objective


def mask_logits(logits: Tensor, outputs: Tensor | None) -> Tensor:
    """Set the classes that `outputs` does not allow to minus infinity."""
    return logits if outputs is None else logits.masked_fill(~outputs, -torch.inf)


class Classification(Objective):
    """Choose one class per example, among those that the batch's `outputs` allow."""

    score = ACCURACY

    def loss_from_logits(self, logits: Tensor, batch: Labelled) -> Tensor:
        return cross_entropy(mask_logits(logits, batch.outputs), batch.labels, reduction="none")

    def evaluate(self, model: nn.Module, batch: Labelled) -> tuple[Tensor, Tensor]:
        """Return 100 for each right answer, as accuracy is in percent, and the batch's size."""
        predictions = mask_logits(self.logits(model, batch), batch.outputs).argmax(-1)
        correct = (predictions == batch.labels).sum()
        return 100 * correct, torch.full_like(correct, len(batch.labels))
