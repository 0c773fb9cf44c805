"""Make a run's parts, and refuse those that do not fit together."""

import pickle
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from stability_gap.config.schema import Settings
from stability_gap.config.targets import instantiate
from stability_gap.data.examples import Task, as_inputs
from stability_gap.errors import InputError
from stability_gap.methods.base import Method
from stability_gap.mitigations.chain import Chain
from stability_gap.mitigations.in_run import RunMitigations
from stability_gap.mitigations.ngm import NGM
from stability_gap.models.copying import copy_model
from stability_gap.models.normalising import Normalise
from stability_gap.optimizers.updater import Updater
from stability_gap.probes.angles import Angles
from stability_gap.probes.base import Probe
from stability_gap.training.hooks import Hook
from stability_gap.training.phases import Phase
from stability_gap.utils.isolation import evaluating, preserve_rng_state, seed_global_rngs
from stability_gap.utils.streams import Stream, torch_seed

_EVENTS = ("on_task_start", "on_update", "on_task_end")


def make_method(settings: Settings, tasks: Sequence[Task], phases: Sequence[Phase]) -> Method:
    method = instantiate(settings.method)
    if not isinstance(method, Method):
        raise InputError(f"{settings.method.target} is no stability_gap.methods.Method.")
    train = [task.train for task in tasks]
    for seen, phase in enumerate(phases, 1):
        if phase.batch_size > (size := sum(map(len, method.pool(train[:seen])))):
            raise InputError(
                f"Task {seen} trains on batches of {phase.batch_size} (scenario.batch_size, "
                f"scenario.growing), but has only {size} training images to draw from."
            )
    return method


def make_mitigations(
    settings: Settings, model: nn.Module, method: Method, tasks: Sequence[Task]
) -> RunMitigations | None:
    """Sort the mitigations by name, so that the order in which they are listed does not matter."""
    if not settings.mitigation:
        return None
    chain = Chain(instantiate(config) for _, config in sorted(settings.mitigation.items()))
    return RunMitigations(chain, model, method, [task.train for task in tasks], settings.seed)


def check_mitigations(chain: Chain, probes: Iterable[Probe], updaters: Iterable[Updater]) -> None:
    """Refuse the probes and optimizers that would take a mitigated run for a plain one."""
    has_gain = any(isinstance(mitigation, NGM) for mitigation in chain.mitigations)
    if has_gain and any(isinstance(probe, Angles) for probe in probes):
        raise InputError("probe=angles would take its gradients without NGM's gain. Leave it out.")
    has_lbfgs = any(isinstance(updater.optimizer, torch.optim.LBFGS) for updater in updaters)
    if has_lbfgs and chain.acts_at("combine", "transform"):
        raise InputError("LBFGS needs the loss's true gradient, so no mitigation may change it.")


def make_hooks(settings: Settings) -> dict[str, Hook]:
    """Sort the hooks by name, so that the order in which they are listed does not matter."""
    hooks = {}
    for name, config in sorted(settings.hooks.items()):
        hook = hooks[name] = instantiate(config)
        if not isinstance(hook, Hook):
            raise InputError(f"{config.target} is no stability_gap.Hook.")
        if all(getattr(type(hook), event) is getattr(Hook, event) for event in _EVENTS):
            raise InputError(f"{config.target} overrides none of {', '.join(_EVENTS)}.")
    return hooks


def meta_model(settings: Settings, first: Task) -> nn.Module:
    """Make the model without its memory, if it can be made that way."""
    try:
        # Loading pretrained weights into it warns once per tensor. The real model warns as usual.
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            return _instantiate_model(settings, first)
    except (InputError, NotImplementedError):
        return _instantiate_model(settings, first)


def make_model(settings: Settings, first: Task, device: torch.device) -> nn.Module:
    seed = settings.seed if settings.init_seed is None else settings.init_seed
    seed_global_rngs(torch_seed(seed, Stream.INITIALISATION))
    model = network = _instantiate_model(settings, first).to(device)
    if settings.normalise:
        model = nn.Sequential(Normalise(first.train).to(device), network)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        with evaluating(model, ()):  # The first call makes their weights.
            _check_outputs(model, first, settings.scenario.batch_size)
    if settings.init_weights:
        _load_weights(settings.init_weights, model, network)
    with preserve_rng_state([device]):
        _check_outputs(copy_model(model), first, settings.scenario.batch_size)
    return model


def _instantiate_model(settings: Settings, first: Task) -> nn.Module:
    model = instantiate(settings.model, first.train.shape, first.classes)
    if not isinstance(model, nn.Module):
        raise InputError(f"{settings.model.target} must return a torch.nn.Module.")
    return model


def _load_weights(path: Path, model: nn.Module, network: nn.Module) -> None:
    """Load a state dict of `model`, or of the `network` behind its normalising layer."""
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
    try:
        (network if state.keys() == network.state_dict().keys() else model).load_state_dict(state)
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise InputError(f"init_weights={path} does not fit the model. {cause}") from error


@torch.no_grad()
def _check_outputs(model: nn.Module, task: Task, batch_size: int) -> None:
    rows = torch.arange(min(2, batch_size, len(task.train)), device=task.train.labels.device)
    try:
        logits = model(as_inputs(task.train.take(rows)))
    except (RuntimeError, ValueError, TypeError) as error:
        cause = " ".join(str(error).split())
        raise InputError(
            f"The model cannot take a batch of images of shape {list(task.train.shape)}: {cause}"
        ) from error
    wanted = [len(rows), task.classes]
    found = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
    # Spare outputs do no harm, unless a task has to pick its own from them.
    if isinstance(logits, Tensor) and logits.ndim == 2 and task.train.outputs is None:
        logits = logits[:, : task.classes]
    if not isinstance(logits, Tensor) or list(logits.shape) != wanted:
        raise InputError(f"The model must give scores of shape {wanted}, not {found}.")
