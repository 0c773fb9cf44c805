"""Which labels of a text count, and whether each belongs to its own token or to the one before."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional

from stability_gap.errors import InputError
from stability_gap.recording.batches import IGNORED, TOKENS, Batch
from stability_gap.recording.calling import is_causal, is_encoder_decoder


@dataclass(frozen=True)
class TokenLayout:
    """What holds for a whole test set. One batch may be too small to show it."""

    mask_key: str | None = None  # Of the mask that has an entry for each label.
    is_shifted: bool = False  # Whether a label is predicted at the position before its own.

    def padding(self, batch: Batch) -> Tensor | None:
        return None if self.mask_key is None else batch.get(self.mask_key) == 0

    def labels(self, batch: Batch, with_padding: bool = False) -> Tensor:
        """Return what each position predicts, or `IGNORED`."""
        labels, padding = batch.labels, None if with_padding else self.padding(batch)
        if self.is_shifted:
            labels = functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
            if padding is not None:  # Padding is neither predicted nor does it predict.
                padding = padding | functional.pad(padding[:, 1:], (0, 1))
            if not with_padding and _fits(places := batch.get("position_ids"), batch):
                # Nor does the end of one packed text predict the start of the next.
                labels = labels.masked_fill(functional.pad(places[:, 1:] == 0, (0, 1)), IGNORED)
        return labels if padding is None else labels.masked_fill(padding, IGNORED)


def find_layout(model: nn.Module, batches: Sequence[Batch]) -> TokenLayout:
    """Recognise the layout of a test set, or raise `InputError` if it lacks labels."""
    layout = TokenLayout()
    if all(batch.labels.ndim == 2 for batch in batches):
        has_decoder = is_encoder_decoder(model) or batches[0].get("decoder_input_ids") is not None
        key = "decoder_attention_mask" if has_decoder else "attention_mask"
        if all(_fits(batch.get(key), batch) for batch in batches):
            layout = TokenLayout(key)
        is_masked = any("MaskedLM" in type(module).__name__ for module in model.modules())
        if not (has_decoder or is_masked or batches[0].labels.is_floating_point()):
            layout = TokenLayout(layout.mask_key, _repeat_the_tokens(model, batches, layout))
    if batches[0].label_key == TOKENS and not layout.is_shifted:
        raise InputError(
            "The test batches have no labels. Only a causal language model can do without."
        )
    return layout


def _repeat_the_tokens(model: nn.Module, batches: Sequence[Batch], layout: TokenLayout) -> bool:
    """Say whether the labels are the text itself, and so still have to be moved by one."""
    causal = any(map(is_causal, model.modules()))
    counted = own = following = 0
    for batch in batches:
        tokens = batch.inputs if causal and isinstance(batch.inputs, Tensor) else batch.get(TOKENS)
        if not _fits(tokens, batch):
            return causal and batch.get("inputs_embeds") is not None
        labels = layout.labels(batch)
        counted += int((labels != IGNORED).sum())
        own += int((labels == tokens.to(labels.device)).sum())
        following += int((labels[:, :-1] == tokens[:, 1:].to(labels.device)).sum())
    return own == counted or (causal and 2 * own > counted and own > following)


def _fits(values: object, batch: Batch) -> bool:
    return isinstance(values, Tensor) and values.shape == batch.labels.shape
