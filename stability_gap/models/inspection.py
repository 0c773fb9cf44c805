"""Look into a model: its head, the size of a pass, and changes that its weights do not show."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrize
from torch.utils.hooks import RemovableHandle

from stability_gap.data.batches import Source
from stability_gap.errors import InputError
from stability_gap.models.normalising import Normalise, split_normalising
from stability_gap.models.perceptron import linear_layers
from stability_gap.utils.isolation import tensors

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_called_last: WeakSet[nn.Module] = WeakSet()  # The heads that forward passes have shown.


def training_batch_norms(model: nn.Module) -> dict[str, Any]:
    """Return the batch norm layers that are in training mode, by their names."""
    kind = nn.modules.batchnorm._BatchNorm
    return {name: m for name, m in model.named_modules() if isinstance(m, kind) and m.training}


def head(model: nn.Module) -> nn.Linear:
    """Return the linear layer that gives the model's outputs.

    timm and Hugging Face models name it. In any other model it is the one that was called last
    under `finding_head` or `watch_for_head`, or else the last one that is defined.
    """
    get_head = getattr(model, "get_classifier", getattr(model, "get_output_embeddings", None))
    named = get_head() if get_head else None
    if isinstance(named, tuple):
        raise InputError(f"The model has {len(named)} heads, and this needs a single one.")
    layers = [
        layer
        for name, layer in (model if named is None else named).named_modules()
        if isinstance(layer, nn.Linear) and "lora_" not in name
    ]
    if not layers:
        raise InputError("The model has no head: it does not end in a linear layer.")
    return next((layer for layer in layers if layer in _called_last), layers[-1])


@contextmanager
def finding_head(model: nn.Module) -> Iterator[None]:
    """Watch the block's forward passes, so that `head` knows which linear layer ends them."""
    with recording_calls(model) as called:
        yield
    linear = [layer for layer in called if isinstance(layer, nn.Linear)]
    _called_last.difference_update(linear)
    _called_last.update(linear[-1:])


def watch_for_head(model: nn.Module) -> RemovableHandle:
    """Let `head` learn from the forward passes of a user's loop, until the handle is removed.

    The hook is global, so that the user can still copy and pickle the model. Only a layer's first
    call counts, since gradient checkpointing repeats early layers in the backward pass.
    """
    layers = {layer for layer in model.modules() if isinstance(layer, nn.Linear)}
    uncalled = set(layers)

    def note(layer: nn.Module, *_: Any) -> None:
        if layer in uncalled:
            uncalled.remove(layer)
            _called_last.difference_update(layers)
            _called_last.add(layer)

    return torch_module.register_module_forward_hook(note)


@contextmanager
def recording_calls(model: nn.Module) -> Iterator[list[nn.Module]]:
    """List the linear layers and convolutions in the order in which the block calls them."""
    called: list[nn.Module] = []
    record = called.append  # `isolated` would empty a list that the hooks hold directly.
    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                hooks.enter_context(layer.register_forward_hook(lambda module, *_: record(module)))
        yield called


def examples_per_pass(model: nn.Module, source: Source, most: int) -> int:
    """Return how many examples a measurement may pass through the model at once.

    A pretrained model enlarges small images to its `resized_shape`, so that shape counts.
    """
    shape = getattr(model, "resized_shape", source.shape)
    return min(most, source.objective.examples_per_pass(shape))


def customisation(model: nn.Module) -> str | None:
    """Say whether the model has shared, parametrised, hooked or patched layers, or return None."""
    modules = [module for _, module in model.named_modules(remove_duplicate=False)]
    weights = [weight for _, weight in model.named_parameters(remove_duplicate=False)]
    storages = [weight.untyped_storage().data_ptr() for weight in weights]
    if len(set(map(id, modules))) < len(modules) or len(set(storages)) < len(storages):
        return "the model shares layers or weights"
    if any(map(parametrize.is_parametrized, modules)):
        return "the model has parametrised layers"
    if (
        any(map(_count_hooks, modules))
        or any(getattr(torch_module, f"_global{kind}") for kind in _HOOKS)
        or any(w._backward_hooks or w._post_accumulate_grad_hooks for w in weights)
    ):
        return "the model has hooks"
    if any(map(_patched_methods, modules)):
        return "the model has patched layers"
    return None


def not_a_plain_perceptron(model: nn.Module) -> str | None:
    """Say why the model may compute anything else than a float32 `mlp` does, or return None.

    It may have the layer of `normalise=true` in front.
    """
    if reason := customisation(model):
        return reason
    normalise, network = split_normalising(model)
    layers = linear_layers(network)
    if layers is None:
        return "the model is not a plain ReLU perceptron"
    own = [id(tensor) for layer in layers for tensor in (layer.weight, layer.bias)]
    own += [id(normalise.mean), id(normalise.spread)] if normalise else []
    if list(map(id, tensors(model))) != own:
        return "the model has tensors beside its weights and biases"
    forwards = (type(module).forward for module in model.modules())
    homes = "torch.nn.", Normalise.__module__
    if any(not f.__globals__["__name__"].startswith(homes) for f in forwards):
        return "the classes of the model's layers are patched"
    return None


def structure(model: nn.Module) -> list[str]:
    """Describe each layer apart from the values of its tensors."""
    lines = [f"{name}: {list(buffer.shape)}" for name, buffer in model.named_buffers()]
    for name, module in model.named_modules():
        lines.append(f"{name}: {type(module).__name__}, {_count_hooks(module)}")
        lines += [f"{name}.{method} is patched" for method in _patched_methods(module)]
    for name, weight in model.named_parameters():
        hooks = len(weight._backward_hooks or ())
        lines.append(f"{name}: {list(weight.shape)}, {weight.requires_grad}, {hooks}")
    return lines


def plain_attributes(holder: object) -> dict[str, Any]:
    """Return the attributes that are numbers, text, tensors or lists of them, such as `training`.

    A module's parameters and buffers are not among them.
    """
    return {name: value for name, value in vars(holder).items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str, Tensor)


def _count_hooks(module: nn.Module) -> int:
    return sum(len(getattr(module, kind)) for kind in _HOOKS)


def _patched_methods(module: nn.Module) -> list[str]:
    return [
        name
        for name, value in vars(module).items()
        if callable(value) and hasattr(type(module), name)
    ]
