"""Call a user's model on a test batch, and find the logits in what it returns."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from stability_gap.errors import InputError
from stability_gap.recording.batches import LABEL_KEYS, Batch

Forward = Callable[[nn.Module, Any, int], Any]
Predict = Callable[[nn.Module, Batch, int], Any]  # Like `Forward`, with the whole batch.
FORWARD_ADVICE = "Pass forward=lambda model, inputs, task: ..., which returns"


def predict(forward: Forward | None, model: nn.Module, batch: Batch, task: int) -> Any:
    """Call the user's `forward` if there is one, and else the model."""
    return forward(model, batch.inputs, task) if forward else call(model, batch)


def call(model: nn.Module, batch: Batch) -> Any:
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


def without_virtual_tokens(model: nn.Module, outputs: Tensor, batch: Batch) -> Tensor:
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
