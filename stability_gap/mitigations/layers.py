"""Look at what goes into a model's layers."""

import inspect
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, unfold

from stability_gap.data.examples import Examples
from stability_gap.errors import InputError
from stability_gap.methods.base import Batch
from stability_gap.mitigations.base import Inputs
from stability_gap.utils.isolation import evaluating
from stability_gap.utils.machine import free_memory

CHUNK = 128  # A convolution's patches take many times the memory of its input.
CHUNK_TOKENS = 2048  # A language model's logits take many times the memory of its tokens.
INVERSE_BYTES = 48  # Per entry of a matrix that LPR inverts, with the copies in float64.
ALWAYS_FITS = 10**9  # Bytes.
Layer = nn.Linear | nn.Conv2d


def some_inputs(tasks: Sequence[Examples]) -> Tensor:
    """Return two training images, to try a model on."""
    return Batch.of(tasks[:1], [np.arange(2) % len(tasks[0])]).inputs


def weighted_layers(model: nn.Module) -> dict[str, Layer]:
    return {name: part for name, part in model.named_modules() if isinstance(part, Layer)}


def trained_of(layer: nn.Module) -> list[Tensor]:
    """Return a layer's weight and bias, as far as they are trained."""
    parts = layer.weight, layer.bias
    return [part for part in parts if isinstance(part, nn.Parameter) and part.requires_grad]


def is_transposed(layer: nn.Module) -> bool:
    """Say whether this is GPT-2's `Conv1D`: a linear layer whose weight is [inputs, outputs]."""
    kinds = type(layer).__mro__
    return any(k.__name__ == "Conv1D" and k.__module__.startswith("transformers.") for k in kinds)


def input_moments(model: nn.Module, inputs: Inputs) -> dict[str, Tensor]:
    """Return the mean of zzᵀ over the inputs z of each trained layer, with a 1 for its bias."""
    sums: dict[str, Tensor] = {}
    counts = Counter[str]()
    mask: Tensor | None = None

    def add(name: str, layer: nn.Module, given: tuple[Tensor, ...]) -> None:
        is_padded = mask is not None and given[0].shape[:-1] == mask.shape
        rows = given[0][mask != 0] if is_padded else _rows(layer, given[0])
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))  # Sums overflow 16 bits.
        if len(trained_of(layer)) == 2:
            rows = pad(rows, (0, 1), value=1.0)
        if name not in sums:
            _check_width(name, rows.shape[1])
        with torch.autocast(rows.device.type, enabled=False):
            sums[name] = sums.get(name, 0) + rows.T @ rows
        counts[name] += len(rows)

    with ExitStack() as hooks, evaluating(model):
        for name, layer in model.named_modules():
            if _has_trained_matrix(layer):
                hooks.enter_context(layer.register_forward_pre_hook(partial(add, name)))
        for chunk in _chunks(inputs):
            mask = chunk.get("attention_mask") if isinstance(chunk, Mapping) else None
            _call(model, chunk)
    if not sums:
        raise InputError("The model calls no trained linear layer or 2-d convolution.")
    return {name: total / counts[name] for name, total in sums.items()}


def _has_trained_matrix(layer: nn.Module) -> bool:
    if not (isinstance(layer, Layer) or is_transposed(layer)):
        return False
    is_grouped = isinstance(layer, nn.Conv2d) and layer.groups > 1
    return any(part is layer.weight for part in trained_of(layer)) and not is_grouped


def _check_width(name: str, width: int) -> None:
    needed = INVERSE_BYTES * width**2
    if needed > ALWAYS_FITS and needed > (free := free_memory()):
        raise InputError(
            f"The layer '{name}' has {width:,} inputs. Inverting a matrix of that size takes about "
            f"{needed / 1e9:,.1f} GB of memory, but only {free / 1e9:,.1f} GB are free."
        )


def _chunks(inputs: Inputs) -> Iterator[Inputs]:
    tensors = tensors_of(inputs)
    lengths = [t.shape[1] for t in tensors if t.ndim == 2 and not t.is_floating_point()]
    size = min(CHUNK, math.ceil(CHUNK_TOKENS / max(lengths, default=1)))
    for start in range(0, len(tensors[0]), size):
        yield select(inputs, slice(start, start + size))


def tensors_of(inputs: Inputs) -> list[Tensor]:
    return list(inputs.values()) if isinstance(inputs, Mapping) else [inputs]


def select(inputs: Inputs, rows: slice | Tensor, device: torch.device | None = None) -> Inputs:
    """Return some of the examples, on `device` if given."""
    if isinstance(inputs, Mapping):
        return {name: tensor[rows].to(device) for name, tensor in inputs.items()}
    return inputs[rows].to(device)


def _call(model: nn.Module, inputs: Inputs) -> None:
    """Pass a dict's entries by name if `forward` takes them so, and else the inputs as they are."""
    if isinstance(inputs, Mapping):
        signature = inspect.signature(getattr(model, "_orig_mod", model).forward)  # If compiled.
        takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        named = {k: v for k, v in inputs.items() if takes_any or k in signature.parameters}
        if named and _fits(signature, named):
            model(**named)
            return
    model(inputs)


def _fits(signature: inspect.Signature, named: Mapping[str, Tensor]) -> bool:
    try:
        signature.bind(**named)
    except TypeError:
        return False
    return True


def _rows(layer: nn.Module, inputs: Tensor) -> Tensor:
    if not isinstance(layer, nn.Conv2d):
        return inputs.reshape(-1, inputs.shape[-1])
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    padded = pad(inputs, layer._reversed_padding_repeated_twice, mode)
    return unfold(padded, layer.kernel_size, layer.dilation, 0, layer.stride).mT.flatten(0, 1)


def head_and_features(model: nn.Module, inputs: Tensor) -> tuple[nn.Linear, Tensor]:
    """Return the linear layer that gives the model's outputs, and what goes into it."""
    calls: list[tuple[nn.Linear, tuple[Tensor, ...], Tensor]] = []
    features = []
    with ExitStack() as hooks, evaluating(model):
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(lambda *call: calls.append(call)))
        for chunk in inputs.split(CHUNK):
            calls.clear()
            logits = model(chunk)
            if not calls or calls[-1][2] is not logits:
                raise InputError("The model's outputs must come straight from a linear layer.")
            features.append(calls[-1][1][0])
    return calls[-1][0], torch.cat(features)
