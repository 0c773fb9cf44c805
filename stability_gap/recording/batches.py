"""Find the inputs and labels in a test batch, which may be a tuple or a dict."""

import copy
from collections import UserDict
from collections.abc import Callable, Mapping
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
class Batch:
    """Of a dict, `inputs` is all of it, and `label_key` names the entry that `labels` is."""

    inputs: Any
    labels: Tensor
    label_key: str | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def get(self, key: str) -> Any:
        """Return the input of this name, or None."""
        return self.inputs.get(key) if isinstance(self.inputs, Mapping) else None

    def select(self, keep: Tensor) -> "Batch":
        """Return the examples for which `keep` is true."""
        inputs = map_tensors(lambda x: x[keep] if x.ndim else x, self.inputs)
        return replace(self, inputs=inputs, labels=self.labels[keep])


def map_tensors(function: Callable[[Tensor], Tensor], inputs: Any) -> Any:
    """Apply `function` to each tensor in nested inputs, or in a tokenizer's output."""
    if isinstance(inputs, UserDict):
        inputs = copy.copy(inputs)
        inputs.data = tree_map_only(Tensor, function, inputs.data)
        return inputs
    return tree_map_only(Tensor, function, inputs)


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


def unpack(batch: Any) -> Batch:
    """Check and copy a batch, since the model or the loader may write into the original."""
    key = None
    if isinstance(batch, Mapping):
        key = find_label_key(batch)
        inputs, labels = tree_map_only(np.ndarray, torch.as_tensor, dict(batch)), batch[key]
    elif isinstance(batch, tuple | list) and len(batch) > 1:
        inputs, labels = batch[:2]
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
    return Batch(map_tensors(lambda x: x.detach().clone(), inputs), labels.detach().clone(), key)


def with_class_numbers(batch: Batch) -> Batch:
    """Return the batch with integer labels, or raise `InputError` if they are no classes."""
    labels = batch.labels.long()
    if (labels != batch.labels).any() or ((labels < 0) & (labels != IGNORED)).any():
        raise InputError(
            f"The test labels must be class numbers from 0 on, or {IGNORED} to be ignored, not "
            "fractions. Other labels need a score of your own, such as "
            'Score("mse", higher_is_better=False, function=torch.nn.functional.mse_loss).'
        )
    return replace(batch, labels=labels)
