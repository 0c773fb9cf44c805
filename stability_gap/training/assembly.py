"""Build a run's tasks, model and method, and refuse those that do not fit together."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from stability_gap.config.schema import DEFAULT_SAMPLES, Phase, Settings
from stability_gap.config.targets import build
from stability_gap.data.examples import Task, as_inputs
from stability_gap.errors import InputError
from stability_gap.methods.base import Method
from stability_gap.models.normalising import Normalise
from stability_gap.utils.isolation import evaluating, preserve_rng_state
from stability_gap.utils.streams import Stream, torch_seed


def make_tasks(settings: Settings, data: Task) -> list[Task]:
    samples, split = settings.evaluation.samples, settings.evaluation.split
    if samples and samples != DEFAULT_SAMPLES and samples > len(data.test):
        raise InputError(
            f"eval.samples is {samples}, but the {split} set has only {len(data.test)} images."
        )
    tasks = build(settings.scenario, data)
    if not (isinstance(tasks, Sequence) and tasks and all(isinstance(t, Task) for t in tasks)):
        raise InputError(f"{settings.scenario.target} must return a list of tasks.")
    for number, task in enumerate(tasks, 1):
        if not len(task.test):
            raise InputError(f"Task {number} has no {split} images.")
    if len({task.train.outputs is None for task in tasks}) > 1:
        raise InputError("Either every task of a scenario sets `outputs`, or none.")
    if len({(task.train.shape, task.test.shape, task.classes) for task in tasks}) > 1:
        raise InputError("All tasks of a scenario need one shape of image and one set of classes.")
    return [tasks[0]] * len(tasks) if settings.control else list(tasks)


def make_method(settings: Settings, tasks: Sequence[Task], phases: Sequence[Phase]) -> Method:
    method = build(settings.method)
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


def outline(settings: Settings, data: Task) -> nn.Module:
    """The model without its memory, if it can be built that way."""
    try:
        with torch.device("meta"):
            return _built(settings, data)
    except (InputError, NotImplementedError):
        return _built(settings, data)


def _built(settings: Settings, data: Task) -> nn.Module:
    model = build(settings.model, data.train.shape, data.classes)
    if not isinstance(model, nn.Module):
        raise InputError(f"{settings.model.target} must return a torch.nn.Module.")
    return model


def make_model(settings: Settings, first: Task, device: torch.device) -> nn.Module:
    torch.manual_seed(torch_seed(settings.init_seed, Stream.INITIALISATION))
    model = _built(settings, first).to(device)
    if settings.normalise:
        model = nn.Sequential(Normalise(first.train).to(device), model)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        with evaluating(model, ()):  # The first call makes their weights.
            _try(model, first, settings.batch_size)
    with preserve_rng_state([device]):
        _try(copy.deepcopy(model), first, settings.batch_size)
    return model


@torch.no_grad()
def _try(model: nn.Module, task: Task, batch_size: int) -> None:
    rows = torch.arange(min(2, batch_size, len(task.train)), device=task.train.labels.device)
    try:
        logits = model(as_inputs(task.train.take(rows)))
    except (RuntimeError, ValueError, TypeError) as error:
        cause = " ".join(str(error).split())
        raise InputError(
            f"The model cannot take a batch of images of shape {list(task.train.shape)}: {cause}"
        ) from error
    wanted = (len(rows), task.classes)
    # Spare outputs do no harm, unless a task has to pick its own from them.
    spare = isinstance(logits, Tensor) and logits.ndim == 2 and task.train.outputs is None
    if (
        not isinstance(logits, Tensor)
        or (logits[:, : task.classes] if spare else logits).shape != wanted
    ):
        found = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise InputError(f"The model must give scores of shape {list(wanted)}, not {found}.")
