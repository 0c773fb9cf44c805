"""Train only the head of a frozen backbone, on features that are computed once per example."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from stability_gap.config.schema import Settings
from stability_gap.data.batches import Batch, Rows, Source, concatenate
from stability_gap.data.examples import KEPT_BYTES, Examples
from stability_gap.evaluation.features import logits_and_features, only_trained_head
from stability_gap.models.pretrained import is_pretrained
from stability_gap.objectives import Classification
from stability_gap.utils.isolation import eval_mode, evaluating, isolated

# Every pass has this many examples. Rounding depends on the size of a pass, and an example's
# features must not depend on what else was missing, or a resumed run would round otherwise.
PASS_SIZE = 8


class HeadTraining(nn.Module):
    """Stands for the model in training, and takes the batches of `sources`, which hold features.

    It has all of the model's parameters, so a method's state means the same with and without it.
    """

    def __init__(self, model: nn.Module, layer: nn.Linear, sources: Sequence[Source]) -> None:
        super().__init__()
        self.model = model
        self.layer = layer
        distinct = {id(source): _Features(source, model, layer) for source in sources}
        self.sources = [distinct[id(source)] for source in sources]

    def forward(self, features: Tensor) -> Tensor:
        return self.layer(features)


def head_training(
    settings: Settings, model: nn.Module, sources: Sequence[Source]
) -> HeadTraining | None:
    """Return the shortcut if an example's features are the same at every update, and else None."""
    reads_images = settings.data.augment or settings.mitigation or settings.runs_user_code
    if reads_images or settings.precision != "fp32" or not is_pretrained(settings.model):
        return None
    layer = only_trained_head(model) if all(map(_is_fixed, sources)) else None
    if layer is None or not layer.weight.is_cpu:
        return None
    batch = sources[0].fetch(np.arange(2) % len(sources[0]), None)
    with isolated(model), torch.no_grad():
        rng_state = torch.get_rng_state()
        logits, features = logits_and_features(model, layer, batch)
        is_random = not torch.equal(torch.get_rng_state(), rng_state)
        if is_random or features is None or not torch.equal(layer(features), logits):
            return None
        with eval_mode(model):  # Batch norm that still trains gives other outputs here.
            is_alike = torch.allclose(Classification().logits(model, batch), logits, 1e-5, 1e-6)
    return HeadTraining(model, layer, sources) if is_alike else None


def _is_fixed(source: Source) -> bool:
    """Say whether a source gives images and draws nothing, as a dataset that augments would."""
    rng = np.random.default_rng(0)
    state = rng.bit_generator.state
    source.fetch(np.arange(1), rng)
    return isinstance(source, Examples) and rng.bit_generator.state == state


class _Features(Source):
    """The inputs of the head for another source's examples. The first `KEPT_BYTES` are kept."""

    def __init__(self, images: Source, model: nn.Module, layer: nn.Linear) -> None:
        self.shape = (layer.in_features,)
        self._images = images
        self._model = model
        self._layer = layer
        self._kept: dict[int, Batch] = {}  # Of one example each, by its row.

    def __len__(self) -> int:
        return len(self._images)

    def digest(self) -> str:
        return self._images.digest()

    def class_labels(self) -> Tensor:
        return self._images.class_labels()

    def fetch(self, rows: Rows, rng: np.random.Generator | None) -> Batch:
        if not len(rows):
            return self.fetch(np.arange(1), None).select(slice(0))
        missing = [row for row in dict.fromkeys(rows.tolist()) if row not in self._kept]
        fresh: dict[int, Batch] = {}
        for start in range(0, len(missing), PASS_SIZE):
            fresh |= self._compute(missing[start : start + PASS_SIZE])
        if (len(self._kept) + len(fresh)) * 4 * self.shape[0] <= KEPT_BYTES:
            self._kept |= fresh
        return concatenate([fresh.get(row) or self._kept[row] for row in rows.tolist()])

    def _compute(self, rows: list[int]) -> dict[int, Batch]:
        batch = self._images.fetch(np.resize(rows, PASS_SIZE), None)
        with evaluating(self._model):
            _, features = logits_and_features(self._model, self._layer, batch)
        batch = replace(batch, inputs=features)
        return {row: batch.select(slice(place, place + 1)) for place, row in enumerate(rows)}
