"""Line a model's outputs up with the labels: one row per example or token."""

from dataclasses import dataclass

from torch import Tensor

from stability_gap.recording.batches import IGNORED, Batch
from stability_gap.recording.tokens import TokenLayout


@dataclass(frozen=True)
class Prediction:
    """`outputs` are logits [rows, classes] or class numbers [rows], and `labels` are [rows].

    Anything else keeps its shape: a regression's outputs, a model's own loss, or the numbers of
    generated tokens.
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
        if self.labels.is_floating_point():
            return self.labels.numel()
        return int((self.labels != IGNORED).sum())

    @property
    def is_sequence(self) -> bool:
        """Whether it has several class numbers per example, such as generated tokens."""
        is_whole = not self.outputs.is_floating_point()
        return is_whole and self.labels.ndim > 1 and self.outputs.shape == self.labels.shape

    def without_ignored(self) -> "Prediction":
        """Return the rows that count. Each token of a sequence becomes a row."""
        if self.is_sequence:
            return Prediction(self.outputs.flatten(), self.labels.flatten()).without_ignored()
        if self.labels.ndim > 1 or self.labels.is_floating_point() or not self._has_rows:
            return self
        keep = self.labels != IGNORED
        return self if keep.all() else Prediction(self.outputs[keep], self.labels[keep])

    @property
    def _has_rows(self) -> bool:
        return self.outputs.shape[:1] == self.labels.shape[:1]


def line_up(outputs: Tensor, batch: Batch, layout: TokenLayout) -> Prediction:
    """Pair each label with the output that predicts it. Padding gets the label `IGNORED`."""
    if outputs.ndim == 0:  # The model's own loss, which has left out only what is `IGNORED`.
        return Prediction(outputs, layout.labels(batch, with_padding=True).flatten())
    labels = layout.labels(batch).to(outputs.device)
    if labels.shape[1:] == (1,) and outputs.ndim < 3:  # A column, and not texts of one token.
        labels = labels[:, 0]
    if outputs.squeeze().shape == labels.squeeze().shape:
        outputs = outputs.reshape(labels.shape)  # Or [n, 1] and [n] would broadcast to [n, n].
        if layout.mask_key is None or not outputs.is_floating_point():
            return Prediction(outputs, labels)
        counted = labels != IGNORED
        return Prediction(outputs[counted], labels[counted])
    logits = _classes_last(outputs, labels)
    if logits is None or labels.is_floating_point():
        return Prediction(outputs, batch.labels.to(outputs.device))
    return Prediction(logits.reshape(-1, logits.shape[-1]), labels.flatten())


def _classes_last(outputs: Tensor, labels: Tensor) -> Tensor | None:
    """Return logits with the classes on the last axis, or None if the shapes do not fit."""
    if outputs.ndim != labels.ndim + 1:
        return None
    # Texts have their classes last, and images second. That decides where both would fit.
    orders = [outputs, outputs.movedim(1, -1)]
    if labels.ndim > 2:
        orders.reverse()
    return next((order for order in orders if order.shape[:-1] == labels.shape), None)
