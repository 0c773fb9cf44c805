"""Line a model's outputs up with the labels: one row per example or token."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stability_gap.errors import InputError
from stability_gap.recording.batches import IGNORED, TOKENS, Batch
from stability_gap.recording.calling import is_encoder_decoder, main_tensor, unwrapped


@dataclass(frozen=True)
class Prediction:
    """`outputs` are logits [rows, classes] or class numbers [rows], and `labels` are [rows].

    Anything else, such as a regression's outputs or a model's own loss, keeps its shape.
    """

    outputs: Tensor
    labels: Tensor

    @property
    def has_logits(self) -> bool:
        return self.labels.ndim == 1 and self.outputs.ndim == 2 and self._has_rows

    @property
    def has_classes(self) -> bool:
        is_whole = not self.outputs.is_floating_point()
        return is_whole and self.labels.ndim == self.outputs.ndim == 1 and self._has_rows

    @property
    def count(self) -> int:
        """The number of labels that are not ignored."""
        return int((self.labels != IGNORED).sum())

    def without_ignored(self) -> "Prediction":
        if self.labels.ndim > 1 or self.labels.is_floating_point() or not self._has_rows:
            return self
        keep = self.labels != IGNORED
        return self if keep.all() else Prediction(self.outputs[keep], self.labels[keep])

    @property
    def _has_rows(self) -> bool:
        return self.outputs.shape[:1] == self.labels.shape[:1]


def line_up(model: nn.Module, batch: Batch, output: Any) -> Prediction:
    """Pair each label with the output that predicts it. Padding gets the label `IGNORED`."""
    outputs = main_tensor(output)
    labels = batch.labels.to(outputs.device)
    if labels.shape[1:] == (1,) and outputs.ndim < 3:  # A column, and not texts of one token.
        labels = labels[:, 0]
    if outputs.squeeze().shape == labels.squeeze().shape and outputs.ndim:
        outputs = outputs.reshape(labels.shape)  # Or [n, 1] and [n] would broadcast to [n, n].
    is_loss = outputs.ndim == 0  # The model has left out what it leaves out.
    is_classes = outputs.shape == labels.shape and not outputs.is_floating_point()
    logits = _classes_last(outputs, labels)
    if labels.is_floating_point() or not (is_loss or is_classes or logits is not None):
        return Prediction(outputs, labels)
    shifted = labels.ndim == 2 and _predicts_next_token(model, batch, output)
    if batch.label_key == TOKENS and not shifted:
        raise InputError(
            "The test batches have no labels. Only a causal language model can do without."
        )
    padding = None if is_loss else _padding(model, batch, labels)
    if padding is not None:
        labels = labels.masked_fill(padding, IGNORED)
    if shifted:
        labels = functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
        if padding is not None:  # After padding on the left, nothing predicts the first token.
            labels = labels.masked_fill(padding, IGNORED)
    if logits is not None:
        outputs = logits.reshape(-1, logits.shape[-1])
    return Prediction(outputs.flatten() if is_classes else outputs, labels.flatten())


def _classes_last(outputs: Tensor, labels: Tensor) -> Tensor | None:
    """Return logits with the classes on the last axis, or None if the shapes do not fit."""
    if outputs.ndim != labels.ndim + 1:
        return None
    # Texts have their classes last, and images second. That decides where both would fit.
    orders = [outputs, outputs.movedim(1, -1)]
    if labels.ndim > 2:
        orders.reverse()
    return next((order for order in orders if order.shape[:-1] == labels.shape), None)


def _predicts_next_token(model: nn.Module, batch: Batch, output: Any) -> bool:
    """Say whether the labels still have to be moved by one, as Hugging Face's causal models do."""
    if is_encoder_decoder(model) or any("MaskedLM" in type(m).__name__ for m in model.modules()):
        return False
    tokens = batch.get(TOKENS)
    if isinstance(batch.inputs, Tensor) and hasattr(unwrapped(model), "can_generate"):
        tokens = batch.inputs
    if isinstance(tokens, Tensor) and tokens.shape == batch.labels.shape:
        tokens = tokens.to(batch.labels.device)
        if _agree(batch.labels, tokens):
            return True
        if _agree(batch.labels[:, :-1], tokens[:, 1:]):
            return False
    return "CausalLM" in type(output).__name__


def _agree(labels: Tensor, tokens: Tensor) -> bool:
    return bool(torch.all((labels == tokens) | (labels == IGNORED)))


def _padding(model: nn.Module, batch: Batch, labels: Tensor) -> Tensor | None:
    has_decoder = is_encoder_decoder(model) or batch.get("decoder_input_ids") is not None
    mask = batch.get("decoder_attention_mask" if has_decoder else "attention_mask")
    if isinstance(mask, Tensor) and mask.shape == labels.shape:
        return mask.to(labels.device) == 0
    return None
