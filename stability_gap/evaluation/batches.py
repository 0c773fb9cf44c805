"""Find the inputs and labels in a test batch, which may be a tuple or a dict."""

import copy
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from stability_gap.errors import InputError

IGNORED = -100  # The label that PyTorch and Hugging Face leave out of a loss.
LABEL_KEYS = ("labels", "label", "targets", "target", "y")
TOKENS = "input_ids"


@dataclass(frozen=True)
class TestBatch:
    """Of a dict, `inputs` is all of it, and `label_key` names the entry that `labels` is.

    Of a tuple, `rest` is what follows the labels. A batch that is `for_trainer` is scored by a
    trainer's own loss, and its labels only count its rows.
    """

    inputs: Any
    labels: Tensor
    label_key: str | None = None
    rest: tuple[Any, ...] = ()
    for_trainer: bool = False

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_divisible(self) -> bool:
        """Whether its rows can be taken apart. Those of packed texts or of pairs cannot."""
        has_rows = all(len(x) == len(self) for x in tensors_in(self.inputs) if x.ndim)
        return has_rows and not self.for_trainer and self.get("cu_seq_lens_q") is None

    def get(self, key: str) -> Any:
        """Return the input of this name, or None."""
        return self.inputs.get(key) if isinstance(self.inputs, Mapping) else None

    def select(self, keep: Tensor) -> "TestBatch":
        """Return the examples for which `keep` is true."""
        parts = map_tensors(
            lambda x: x[keep] if x.shape[:1] == keep.shape else x, [self.inputs, self.rest]
        )
        return replace(self, inputs=parts[0], labels=self.labels[keep], rest=parts[1])


def map_tensors(function: Callable[[Tensor], Any], inputs: Any) -> Any:
    """Apply `function` to each tensor in nested inputs, among which may be a tokenizer's output."""

    def apply(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return function(leaf)
        leaf = copy.copy(leaf)
        leaf.data = map_tensors(function, leaf.data)
        return leaf

    return tree_map_only((Tensor, UserDict), apply, inputs)


def tensors_in(inputs: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, inputs)
    return found


def find_label_key(batch: Mapping[str, Any]) -> str:
    """Return the key of the labels. Text without any is its own label."""
    found = [key for key in LABEL_KEYS if key in batch]
    if "labels" in found or len(found) == 1:
        return found[0]
    if not found and TOKENS in batch:
        return TOKENS
    raise InputError(
        f"Cannot tell the inputs and labels of a test batch with the keys {list(batch)}. "
        f"Exactly one must be among {', '.join(LABEL_KEYS)}."
    )


def unpack(batch: Any) -> TestBatch:
    """Check and copy a batch, since the model or the loader may write into the original."""
    if isinstance(batch, TestBatch):
        return batch
    key = None
    rest = ()
    if isinstance(batch, Mapping):
        key = find_label_key(batch)
        inputs = tree_map_only(np.ndarray, torch.as_tensor, dict(batch))
        labels = batch[key]
    elif isinstance(batch, tuple | list) and len(batch) > 1:
        inputs, labels = batch[:2]
        rest = tuple(batch[2:])
    else:
        raise InputError(
            "A test batch must be a dict, or a tuple that begins with inputs and labels, but is a "
            f"{type(batch).__name__}. Pass a generator of (inputs, labels) instead."
        )
    try:
        labels = torch.as_tensor(labels)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The test labels are not numbers: {error}") from error
    if labels.dtype == torch.uint8:  # In which 156 would equal `IGNORED`.
        labels = labels.long()
    if labels.ndim == 0:
        raise InputError("A test batch has one label in all. Pass batches, or else a dataset.")
    inputs, labels, rest = map_tensors(lambda x: x.detach().clone(), [inputs, labels, rest])
    return TestBatch(inputs, labels, key, rest)


def check_tuples(batches: Sequence[TestBatch]) -> None:
    """Raise `InputError` where a longer tuple does not begin with all inputs and the labels."""
    first = batches[0]
    if not (first.rest and isinstance(first.inputs, Tensor)):
        return
    has_whole_numbers = first.inputs.ndim == 1 and not first.inputs.is_floating_point()
    if has_whole_numbers and first.labels.ndim > 1:
        problem = "its first entry looks like an index"
    elif all(_is_padding_mask(batch.labels, batch) for batch in batches):
        problem = "its second entry looks like an attention mask"
    elif any(_drops_a_mask(batches, place) for place in range(len(first.rest))):
        problem = "a later entry looks like an attention mask, which would be left out"
    else:
        return
    raise InputError(
        f"Of a test batch's {len(first.rest) + 2} entries, the first is taken for the inputs and "
        f"the second for the labels, but {problem}. Pass pairs (inputs, labels), or dicts such as "
        '{"input_ids": ..., "attention_mask": ..., "labels": ...}.'
    )


def _is_padding_mask(values: Any, batch: TestBatch) -> bool:
    """Say whether each row is a run of ones along a text, with zeros at one end or at none."""
    if not isinstance(values, Tensor) or values.ndim != 2 or values.shape[1] < 2:
        return False
    if values.shape != batch.inputs.shape[:2] or ((values != 0) & (values != 1)).any():
        return False
    changes = values.long().diff(dim=1)
    return bool(values.any(1).all() and ((changes <= 0).all() or (changes >= 0).all()))


def _drops_a_mask(batches: Sequence[TestBatch], place: int) -> bool:
    """Say whether an entry marks padding that the labels do not mark too."""
    masks = [(batch.rest[place], batch) for batch in batches]
    if not all(_is_padding_mask(mask, batch) for mask, batch in masks):
        return False
    return any(
        (batch.labels[mask == 0] != IGNORED).any()
        if mask.shape == batch.labels.shape
        else not mask.all()
        for mask, batch in masks
    )


def with_ignored(batch: TestBatch, label: int) -> TestBatch:
    """Return the batch with `IGNORED` in place of `label`."""
    return replace(batch, labels=batch.labels.masked_fill(batch.labels == label, IGNORED))


def with_class_numbers(batch: TestBatch) -> TestBatch:
    """Return the batch with integer labels, or raise `InputError` if they are no classes."""
    labels = batch.labels.long()
    if (labels != batch.labels).any() or ((labels < 0) & (labels != IGNORED)).any():
        raise InputError(
            "The test labels must be class numbers from 0 on, not fractions. Name a label that "
            "does not count, as in ignore_index=-1. Other labels need a score of your own, such as "
            'Score("mse", higher_is_better=False, function=torch.nn.functional.mse_loss).'
        )
    return replace(batch, labels=labels)
