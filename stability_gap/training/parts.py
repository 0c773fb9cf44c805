"""Make a run's parts, and refuse those that do not fit together."""

import math
import pickle
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from stability_gap.config.schema import Settings
from stability_gap.config.targets import instantiate
from stability_gap.data.examples import Examples, Task
from stability_gap.errors import InputError
from stability_gap.methods.base import Method
from stability_gap.mitigations.driver import Driver
from stability_gap.mitigations.in_run import RunMitigations
from stability_gap.mitigations.ngm import NGM
from stability_gap.models.normalising import Normalise
from stability_gap.models.perceptron import linear_layers
from stability_gap.optimizers.updater import Updater
from stability_gap.probes.angles import Angles
from stability_gap.probes.base import Probe
from stability_gap.training.hooks import Hook
from stability_gap.training.tasks import Phase
from stability_gap.utils.isolation import evaluating, isolated, seed_global_rngs, with_copies
from stability_gap.utils.machine import free_memory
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
    mitigations = [instantiate(config) for _, config in sorted(settings.mitigation.items())]
    driver = Driver(model, mitigations)
    return RunMitigations(driver, model, method, [task.train for task in tasks], settings.seed)


def check_mitigations(driver: Driver, probes: Iterable[Probe], updaters: Iterable[Updater]) -> None:
    """Refuse the probes and optimizers that would take a mitigated run for a plain one."""
    has_gain = any(isinstance(mitigation, NGM) for mitigation in driver.mitigations)
    if has_gain and any(isinstance(probe, Angles) for probe in probes):
        raise InputError("probe=angles would take its gradients without NGM's gain. Leave it out.")
    has_lbfgs = any(isinstance(updater.optimizer, torch.optim.LBFGS) for updater in updaters)
    if has_lbfgs and driver.acts_at("combine", "transform"):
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


def check_memory(
    settings: Settings,
    tasks: Sequence[Task],
    phases: Sequence[Phase],
    device: torch.device,
    copies: int,
) -> None:
    """Refuse a run that is too large for the free memory, before it allocates."""
    first = tasks[0]
    model = _meta_model(settings, first)
    weights = sum(p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p))
    units = math.prod(first.train.shape) + _activations(model, first.train.shape)
    test_bytes = sum(task.test.pixels.nbytes for task in tasks if isinstance(task.test, Examples))
    steps = phases[-1].stop
    evaluations = steps // settings.eval.every * (len(phases) + 1)
    needs = {
        # float32 weights, gradients, two moments and a temporary.
        "the model (model.hidden)": copies * 5 * 4 * weights,
        "a batch (scenario.batch_size, stack)": copies * 8 * units * phases[-1].batch_size,
        "the tasks (scenario.angles, scenario.tasks)": 2 * test_bytes,
        "the curves (scenario.steps_per_task, eval.every)": 8 * steps + 80 * evaluations,
    }
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_memory()
    if sum(needs.values()) > free:
        largest = max(needs, key=lambda part: needs[part])
        raise InputError(
            f"This run needs about {sum(needs.values()) / 1e9:,.1f} GB of memory, but only "
            f"{free / 1e9:,.1f} GB are free. The largest part is {largest}."
        )


def _activations(model: nn.Module, shape: Sequence[int]) -> int:
    """Count the values that the layers of a `_meta_model` put out for one example."""
    if layers := linear_layers(model):  # A pass on the meta device takes seconds to set up.
        return sum(layer.out_features for layer in layers)
    sizes = []
    for module in model.modules():
        if not any(module.children()):
            module.register_forward_hook(lambda layer, given, out: sizes.append(out.numel() // 2))
    with suppress(Exception), torch.no_grad():  # A model that cannot run is refused later.
        model(torch.zeros(2, *shape, device=next(model.parameters()).device))
    return sum(sizes)


def _meta_model(settings: Settings, first: Task) -> nn.Module:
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
        if not isinstance(first.train, Examples):
            raise InputError("normalise=true works only with images that are held in memory.")
        model = nn.Sequential(Normalise(first.train).to(device), network)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        with evaluating(model, ()):  # The first call makes their weights.
            _check_outputs(model, first, settings.scenario.batch_size)
    if settings.init_weights:
        _load_weights(settings.init_weights, model, network)
    with isolated(model, with_copies(model.parameters())):
        _check_outputs(model, first, settings.scenario.batch_size)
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
    rows = np.arange(min(2, batch_size, len(task.train)))
    batch = task.train.fetch(rows, None)
    try:
        logits = task.train.objective.logits(model, batch)
    except (RuntimeError, ValueError, TypeError) as error:
        cause = " ".join(str(error).split())
        raise InputError(
            f"The model cannot take a batch of images of shape {list(task.train.shape)}: {cause}"
        ) from error
    if not isinstance(task.train, Examples):
        return
    wanted = [len(rows), task.classes]
    found = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
    # Spare outputs do no harm, unless a task has to pick its own from them.
    if isinstance(logits, Tensor) and logits.ndim == 2 and task.train.outputs is None:
        logits = logits[:, : task.classes]
    if not isinstance(logits, Tensor) or list(logits.shape) != wanted:
        raise InputError(f"The model must give scores of shape {wanted}, not {found}.")
