"""Run a model in order to see what goes into its layers."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stability_gap.data.batches import Batch, Source
from stability_gap.errors import InputError
from stability_gap.models.inspection import finding_head, head
from stability_gap.objectives.base import Inputs
from stability_gap.utils.isolation import evaluating

CHUNK = 128  # A convolution's patches take many times the memory of its input.
CHUNK_TOKENS = 2048  # A language model's logits take many times the memory of its tokens.


def trial_inputs(tasks: Sequence[Source]) -> Inputs:
    """Return the inputs of two training examples, to try a model on."""
    return Batch.of(tasks[:1], [np.arange(2) % len(tasks[0])]).inputs


def matrix_layers(model: nn.Module) -> dict[str, Any]:
    """Return the linear layers and the 2-d convolutions, by name."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) or is_transposed(layer)
    }


def is_transposed(layer: nn.Module) -> bool:
    """Say whether this is GPT-2's `Conv1D`: a linear layer whose weight is [inputs, outputs]."""
    kinds = type(layer).__mro__
    return any(k.__name__ == "Conv1D" and k.__module__.startswith("transformers.") for k in kinds)


def tensors_of(inputs: Inputs) -> list[Tensor]:
    return list(inputs.values()) if isinstance(inputs, Mapping) else [inputs]


def select(inputs: Inputs, rows: slice | Tensor, device: torch.device | None = None) -> Inputs:
    """Return some of the examples, on `device` if given."""
    if isinstance(inputs, Mapping):
        return {name: tensor[rows].to(device) for name, tensor in inputs.items()}
    return inputs[rows].to(device)


def chunks(inputs: Inputs) -> Iterator[Inputs]:
    """Split the inputs, so that the memory of one pass stays bounded."""
    tensors = tensors_of(inputs)
    lengths = [t.shape[1] for t in tensors if t.ndim == 2 and not t.is_floating_point()]
    size = min(CHUNK, math.ceil(CHUNK_TOKENS / max(lengths, default=1)))
    for start in range(0, len(tensors[0]), size):
        yield select(inputs, slice(start, start + size))


def run_model(model: nn.Module, inputs: Inputs) -> Any:
    """Return the model's logits. A dict's entries go by name if `forward` takes any of them so."""
    named = {}
    if isinstance(inputs, Mapping):
        forward = getattr(model, "_orig_mod", model).forward  # That of a compiled model.
        parameters = inspect.signature(forward).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        named = {name: value for name, value in inputs.items() if takes_any or name in parameters}
    outputs = model(**named) if named else model(inputs)
    return getattr(outputs, "logits", outputs)


def head_inputs(model: nn.Module, inputs: Inputs) -> Tensor:
    """Return the features that the model's head gets, in eval mode."""
    features: list[Tensor] = []
    layer = head(model)
    hook = layer.register_forward_pre_hook(lambda _, given: features.append(given[0]))
    with hook, evaluating(model):
        for chunk in chunks(inputs):
            run_model(model, chunk)
    return torch.cat(features).to(layer.weight.dtype)


def check_plain_head(model: nn.Module, inputs: Inputs) -> None:
    """Refuse a model unless each row of its head's weights gives one class's logit."""
    with finding_head(model), evaluating(model):
        run_model(model, inputs)
    layer = head(model)
    uses = sum(p is layer.weight for _, p in model.named_parameters(remove_duplicate=False))
    if uses != 1 or type(layer).forward is not nn.Linear.forward:
        raise InputError("It needs a plain linear head: not pruned, parametrised or shared.")
    outputs: list[Tensor] = []
    hook = layer.register_forward_hook(lambda _, given, output: outputs.append(output))
    with hook, evaluating(model):
        logits = run_model(model, inputs)
    if len(outputs) != 1 or not torch.equal(outputs[0], logits):
        raise InputError("The model's outputs must come straight from a linear layer.")
