"""Call a user's model on a test batch, and line its outputs up with the labels.

The result has one row per example or token. For a text, that takes knowing which labels count, and
whether each belongs to its own token or to the one before.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from stability_gap.errors import InputError
from stability_gap.evaluation.batches import IGNORED, LABEL_KEYS, TOKENS, TestBatch

Forward = Callable[[nn.Module, Any, int], Any]
Predict = Callable[[nn.Module, TestBatch, int], Any]  # Like `Forward`, with the whole batch.
FORWARD_ADVICE = "Pass forward=lambda model, inputs, task: ..., which returns"


def predict(forward: Forward | None, model: nn.Module, batch: TestBatch, task: int) -> Any:
    """Call the user's `forward` if there is one, and else the model."""
    return forward(model, batch.inputs, task) if forward else call(model, batch)


def call(model: nn.Module, batch: TestBatch) -> Any:
    """Pass the inputs as they are, or a dict's entries by name where the model takes them so."""
    inner = unwrapped(model)
    if batch.label_key is None:
        by_name = isinstance(batch.inputs, Mapping) and _is_of_hugging_face(inner)
        return _call_by_name(model, batch.inputs) if by_name else model(batch.inputs)
    parameters = inspect.signature(inner.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    inputs = {
        key: value
        for key, value in batch.inputs.items()
        if key in names or (takes_any and isinstance(value, Tensor))
    }
    if is_causal(inner) and any(p.name == "labels" and p.default is None for p in parameters):
        inputs.pop("labels", None)  # It would only compute a loss that is not used.
    if inputs.keys() - LABEL_KEYS:
        return _call_by_name(model, inputs)
    others = [v for k, v in batch.inputs.items() if k != batch.label_key and isinstance(v, Tensor)]
    if len(others) == 1:
        return model(others[0], **inputs)
    raise InputError(
        f"The model takes {names}, and a test batch has the keys {list(batch.inputs)}. "
        f"{FORWARD_ADVICE} the model's output for that dict."
    )


def _call_by_name(model: nn.Module, inputs: Mapping[str, Any]) -> Any:
    if "position_ids" in inputs and is_causal(unwrapped(model)):
        inputs = {**inputs, "use_cache": False}  # With a cache, packed texts attend to each other.
    return model(**inputs)


def without_virtual_tokens(model: nn.Module, outputs: Tensor, batch: TestBatch) -> Tensor:
    """Drop the outputs for the tokens that PEFT's prompt tuning puts before each text."""
    if outputs.ndim != 3 or batch.labels.ndim != 2:
        return outputs
    surplus = outputs.shape[1] - batch.labels.shape[1]
    tuned = (module for module in model.modules() if "prompt_encoder" in module._modules)
    configs = (getattr(module, "active_peft_config", None) for module in tuned)
    if surplus > 0 and any(getattr(c, "num_virtual_tokens", 0) == surplus for c in configs):
        return outputs[:, surplus:]
    return outputs


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside the wrappers for several devices and for `torch.compile`."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if "_orig_mod" in model._modules else model  # type: ignore[arg-type]


def _is_of_hugging_face(module: nn.Module) -> bool:
    return hasattr(module, "can_generate")


def is_causal(module: Any) -> bool:
    """Say whether a module is one of Hugging Face's models that predict the next token."""
    return _is_of_hugging_face(module) and module.can_generate() and not is_encoder_decoder(module)


def is_encoder_decoder(model: nn.Module) -> bool:
    """Say whether the model is or holds one of Hugging Face's encoder-decoders."""
    configs = (vars(module).get("config") for module in model.modules())
    return any(getattr(config, "is_encoder_decoder", False) for config in configs)


def main_tensor(output: Any) -> Tensor:
    """Return the logits of a model's output, or its loss if it has nothing else."""
    if isinstance(output, Tensor):
        return output
    fields = output if isinstance(output, Mapping) else {}
    for name in ("logits", "loss"):
        if isinstance(found := fields.get(name, getattr(output, name, None)), Tensor):
            return found
    if isinstance(output, tuple | list):
        tensors = [item for item in output if isinstance(item, Tensor)]
        tensors = [tensor for tensor in tensors if tensor.ndim] or tensors
        if len(tensors) == 1:
            return tensors[0]
    raise InputError(
        f"The model gave a {type(output).__name__}, in which its logits cannot be told. "
        f"{FORWARD_ADVICE} them."
    )


@dataclass(frozen=True)
class TokenLayout:
    """What holds for a whole test set. One batch may be too small to show it."""

    mask_key: str | None = None  # Of the mask that has an entry for each label.
    is_shifted: bool = False  # Whether a label is predicted at the position before its own.

    def padding(self, batch: TestBatch) -> Tensor | None:
        return None if self.mask_key is None else batch.get(self.mask_key) == 0

    def labels(self, batch: TestBatch, with_padding: bool = False) -> Tensor:
        """Return what each position predicts, or `IGNORED`."""
        labels = batch.labels
        padding = None if with_padding else self.padding(batch)
        if self.is_shifted:
            labels = functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
            if padding is not None:  # Padding is neither predicted nor does it predict.
                padding = padding | functional.pad(padding[:, 1:], (0, 1))
            if not with_padding and _fits(places := batch.get("position_ids"), batch):
                # Nor does the end of one packed text predict the start of the next.
                labels = labels.masked_fill(functional.pad(places[:, 1:] == 0, (0, 1)), IGNORED)
        return labels if padding is None else labels.masked_fill(padding, IGNORED)


def find_layout(model: nn.Module, batches: Sequence[TestBatch]) -> TokenLayout:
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


def _repeat_the_tokens(model: nn.Module, batches: Sequence[TestBatch], layout: TokenLayout) -> bool:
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


def _fits(values: object, batch: TestBatch) -> bool:
    return isinstance(values, Tensor) and values.shape == batch.labels.shape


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


def line_up(outputs: Tensor, batch: TestBatch, layout: TokenLayout) -> Prediction:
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
