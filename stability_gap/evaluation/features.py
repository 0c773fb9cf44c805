"""Evaluate only the head of a classifier whose backbone is frozen."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn

from stability_gap.data.batches import Batch, Rows, Source
from stability_gap.errors import InputError
from stability_gap.models.inspection import head
from stability_gap.objectives import Classification

WITNESSES = 2  # Examples that pass through the whole model at every evaluation.


class FeatureCache:
    """Keep the head's inputs for each test set, for as long as the backbone computes the same.

    Frozen weights do not prove that, since batch norm's statistics move and a hook may change
    anything. So a few examples are run each time, and must give their old features bit for bit.
    """

    def __init__(self) -> None:
        self._kept: dict[int, tuple[bytes, Tensor, list[Batch]]] = {}  # By the test set's id.

    def shortcut(
        self, model: nn.Module, test: Source, pick: Rows, batches: Iterable[Batch]
    ) -> tuple[nn.Module, Iterable[Batch]]:
        """Return the head and its batches if only the head trains, and else what was given."""
        layer = only_trained_head(model) if isinstance(test.objective, Classification) else None
        if layer is None:
            return model, batches
        logits, witness = logits_and_features(model, layer, test.fetch(pick[:WITNESSES], None))
        if witness is None or not torch.equal(layer(witness), logits):
            return model, batches
        kept = self._kept.get(id(test))
        if not (kept and kept[0] == pick.tobytes() and torch.equal(kept[1], witness)):
            features = [
                replace(batch, inputs=logits_and_features(model, layer, batch)[1])
                for batch in batches
            ]
            kept = self._kept[id(test)] = pick.tobytes(), witness, features
        return layer, kept[2]


def only_trained_head(model: nn.Module) -> nn.Linear | None:
    """Return the model's head if all its other parameters are frozen."""
    try:
        layer = head(model)
    except InputError:
        return None
    backbone = set(model.parameters()) - set(layer.parameters())
    is_frozen = backbone and not any(parameter.requires_grad for parameter in backbone)
    return layer if is_frozen else None


def logits_and_features(
    model: nn.Module, layer: nn.Linear, batch: Batch
) -> tuple[Tensor, Tensor | None]:
    """Return the logits, and the head's input if the model calls its head once."""
    inputs: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, given: inputs.extend(given), prepend=True):
        logits = Classification().logits(model, batch)
    # A view, such as a transformer's first token, would keep all the other tokens in memory.
    return logits, inputs[0].clone() if len(inputs) == 1 else None
