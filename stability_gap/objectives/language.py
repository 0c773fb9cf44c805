"""Causal language modelling: trained and scored by the cross-entropy of each next token."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from stability_gap.metrics.scores import LOSS
from stability_gap.objectives.base import Labelled, Objective

IGNORED = -100  # The label of a token that is left out of the loss.


class LanguageModelling(Objective):
    """Predict each token from those before it.

    As in Hugging Face's models, the labels [examples, tokens] repeat the input's tokens, and the
    logits at one position are scored on the label of the next.
    """

    score = LOSS
    values_per_pass = 1024  # Each token has a logit per word of the vocabulary.

    def loss_from_logits(self, logits: Tensor, batch: Labelled) -> Tensor:
        """Return each example's mean loss per token."""
        sums, counts = _token_losses(logits, batch.labels)
        return sums / counts.clamp(min=1)

    def evaluate(self, model: nn.Module, batch: Labelled) -> tuple[Tensor, Tensor]:
        """Return the sum of the tokens' losses, and their number."""
        sums, counts = _token_losses(self.logits(model, batch), batch.labels)
        return sums.sum(), counts.sum()


def _token_losses(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each example's summed loss, and its number of predicted tokens."""
    following = pad(labels[:, 1:], (0, 1), value=IGNORED)  # Cutting the logits would copy them.
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    losses = cross_entropy(
        logits.flatten(0, 1), following.flatten(), ignore_index=IGNORED, reduction="none"
    )
    return losses.view_as(following).sum(1), (following != IGNORED).sum(1)
