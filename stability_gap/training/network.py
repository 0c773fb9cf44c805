"""Make a run's model, freeze parts of it, and set the precision of its passes."""

import math
import pickle
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from stability_gap.config.schema import Settings
from stability_gap.config.targets import instantiate
from stability_gap.data.examples import Examples, Task
from stability_gap.errors import InputError, suggest
from stability_gap.methods.gradients import trained
from stability_gap.models import pretrained
from stability_gap.models.adapters import check_adapters_are_called
from stability_gap.models.inspection import (
    finding_head,
    head,
    recording_calls,
    training_batch_norms,
)
from stability_gap.models.normalising import Normalise
from stability_gap.objectives.classification import Classification
from stability_gap.utils.isolation import (
    evaluating,
    isolated,
    seed_global_rngs,
    with_copies,
)
from stability_gap.utils.streams import Stream, torch_seed


def make_model(settings: Settings, first: Task, device: torch.device) -> nn.Module:
    """Make the model with its initial weights and its adapter."""
    seed = settings.seed if settings.init_seed is None else settings.init_seed
    seed_global_rngs(torch_seed(seed, Stream.INITIALISATION))
    model = network = _instantiate(settings, first).to(device)
    if settings.normalise:
        if not isinstance(first.train, Examples):
            raise InputError("normalise=true works only with images that are held in memory.")
        model = nn.Sequential(Normalise(first.train).to(device), network)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        with evaluating(model):  # The first call makes their weights.
            _check_outputs(model, first, settings.scenario.batch_size)
    state = _read_weights(settings.init_weights) if settings.init_weights else None
    # The file may hold the network alone, or also the normalising layer and the adapter.
    fitting = [m for m in (network, model) if state and state.keys() == m.state_dict().keys()]
    if fitting:
        _load_weights(settings, fitting[0], state)
    if not settings.model.is_builtin:  # It may define its head before other layers.
        with finding_head(model):
            try_model(model, first, 2)
    if settings.adapter:
        model = instantiate(settings.adapter, model)
        if settings.adapter.arguments.get("targets"):
            with recording_calls(model) as called:
                try_model(model, first, 2)
            check_adapters_are_called(model, called)
    if state and not fitting:
        _load_weights(settings, model, state)
    return model


def least_bytes(settings: Settings, first: Task) -> tuple[int, int]:
    """Return the least memory that a model and one example need, without allocating any.

    Only our own architectures can be made without their weights. Any other model gets (0, 0).
    """
    if not settings.model.is_builtin or pretrained.is_pretrained(settings.model):
        return 0, 0
    with torch.device("meta"):
        model = _instantiate(settings, first)
    channels = next((m.out_channels for m in model.modules() if isinstance(m, nn.Conv2d)), 0)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    return weights, 4 * channels * math.prod(first.train.shape[1:])


def _instantiate(settings: Settings, first: Task) -> nn.Module:
    if pretrained.is_pretrained(settings.model):
        return pretrained.load(settings, first)
    model = instantiate(settings.model, first.train.shape, first.classes)
    if not isinstance(model, nn.Module):
        raise InputError(f"{settings.model.target} must return a torch.nn.Module.")
    return model


def _read_weights(path: Path) -> Mapping[str, Any]:
    try:
        state = torch.load(path, "cpu", weights_only=True)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot read init_weights={path}: {error.strerror}.") from error
    except (pickle.UnpicklingError, EOFError, OSError, RuntimeError, LookupError, ValueError):
        state = None
    if not (isinstance(state, Mapping) and any(isinstance(v, Tensor) for v in state.values())):
        raise InputError(
            f"init_weights={path} is cut off, or no state dict. Write one with save_weights=true "
            "or torch.save(model.state_dict(), path)."
        )
    return state


def _load_weights(settings: Settings, model: nn.Module, state: Any) -> None:
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        message = f"init_weights={settings.init_weights} does not fit the model. {cause}"
        raise InputError(message) from error


def try_model(model: nn.Module, task: Task, batch_size: int) -> int:
    """Check the model's outputs, and return the bytes that a backward pass needs per example."""
    saved: dict[int, int] = {}

    def count_saved(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with isolated(model, with_copies(trained(model))):
        with torch.autograd.graph.saved_tensors_hooks(count_saved, lambda tensor: tensor):
            logits = _check_outputs(model, task, batch_size)
        for parameter in model.parameters():
            saved.pop(parameter.untyped_storage().data_ptr(), None)
    return (sum(saved.values()) + 3 * logits.nbytes) // len(logits)


def _check_outputs(model: nn.Module, task: Task, batch_size: int) -> Tensor:
    rows = np.arange(min(2, batch_size, len(task.train)))
    batch = task.train.fetch(rows, None)
    try:
        logits = task.train.objective.logits(model, batch)
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        cause = " ".join(str(error).split())
        raise InputError(
            f"The model cannot take a batch of examples of shape {list(task.train.shape)}: {cause}"
        ) from error
    is_classifier = isinstance(task.train.objective, Classification)
    wanted = [len(rows), *([] if is_classifier else task.train.shape), task.classes]
    found = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
    # Spare outputs do no harm, unless a task has to pick its own from them.
    if isinstance(logits, Tensor) and logits.ndim and batch.outputs is None:
        logits = logits[..., : task.classes]
    if not isinstance(logits, Tensor) or list(logits.shape) != wanted:
        raise InputError(f"The model must give scores of shape {wanted}, not {found}.")
    return logits


def select(model: nn.Module, key: str, pattern: str) -> list[nn.Parameter]:
    """Return the parameters that a pattern of the setting `key` names, or whose layer it names."""
    named = dict(model.named_parameters(remove_duplicate=False))
    if pattern in ("head", "backbone"):
        in_head = set(head(model).parameters())
        found = [p for p in named.values() if (p in in_head) == (pattern == "head")]
    else:
        found = [p for name, p in named.items() if fnmatchcase(f"{name}.", f"{pattern}.*")]
    if not found:
        layers = ["backbone", "head", *(name for name, _ in model.named_children())]
        raise InputError(
            f"'{pattern}' in {key} matches no parameter. {suggest(pattern, layers)} The model's "
            f"parameters have names such as {next(iter(named))}."
        )
    return list(dict.fromkeys(found))


def freeze(model: nn.Module, settings: Settings) -> list[str]:
    """Apply `freeze` and `freeze_batch_norm`. Return the names of what has stopped training."""
    chosen = {p for pattern in settings.freeze for p in select(model, "freeze", pattern)}
    names = [name for name, p in model.named_parameters() if p.requires_grad and p in chosen]
    if settings.freeze_batch_norm:
        names += training_batch_norms(model)
    set_training(model, names, False)
    if not trained(model):
        raise InputError("All of the model's parameters are frozen, so nothing would train.")
    if settings.accumulate > 1 and training_batch_norms(model):
        raise InputError(
            "Batch norm would take its statistics from each part of a batch, so accumulate would "
            "change the update. Set freeze_batch_norm=true, or use a smaller scenario.batch_size."
        )
    return names


def set_training(model: nn.Module, names: Iterable[str], is_training: bool) -> None:
    """Freeze or unfreeze the parameters and the batch norm layers of these names."""
    parameters = dict(model.named_parameters())
    for name in names:
        if name in parameters:
            parameters[name].requires_grad_(is_training)
        else:
            model.get_submodule(name).train(is_training)


@contextmanager
def in_bfloat16(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Run the model's forward pass under autocast, and hand its outputs on in float32.

    Autocast around the whole update would also round a method's penalties and projections.
    """

    def to_float32(module: nn.Module, inputs: Any, outputs: Any) -> Any:
        return tree_map_only(Tensor, lambda t: t.float() if t.is_floating_point() else t, outputs)

    own_forward = {name: value for name, value in vars(model).items() if name == "forward"}
    vars(model)["forward"] = torch.autocast(device.type, torch.bfloat16)(model.forward)
    try:
        with model.register_forward_hook(to_float32):
            yield
    finally:
        del vars(model)["forward"]
        vars(model).update(own_forward)
