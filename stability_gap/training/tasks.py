"""A run's tasks, the steps and the batches of each, and digests of the user's own data."""

import copy
import warnings
from collections.abc import Sequence
from functools import partial

import torch

from stability_gap.config.schema import Settings
from stability_gap.config.targets import instantiate
from stability_gap.data.augmentation import augmentation
from stability_gap.data.batches import BatchStream, Source
from stability_gap.data.examples import Examples, Task
from stability_gap.data.fingerprint import array_digest
from stability_gap.data.loading import Domains, load_domains
from stability_gap.data.ramp import Ramp
from stability_gap.errors import InputError, RunWarning
from stability_gap.methods.base import Method
from stability_gap.models.pretrained import data_arguments
from stability_gap.runs.record import Record
from stability_gap.utils import hardware
from stability_gap.utils.isolation import preserve_rng_state, seed_global_rngs
from stability_gap.utils.streams import Stream, generator, torch_seed

_CPU = torch.device("cpu")


def make_tasks(settings: Settings, device: torch.device) -> tuple[list[Task], Record]:
    """Return the scenario's tasks, and the digests that `read_own_data` gives."""
    domains = _load(settings, device)
    digests = _own_digests(settings, domains)
    tasks = _scenario_tasks(settings, domains, settings.seed)  # It also seeds the parts made next.
    for number, task in enumerate(tasks, 1):
        if not isinstance(task.name, str | None):
            raise InputError(f"The name of task {number} must be text, not {task.name!r}.")
        if not len(task.test):
            named = f" ({task.name})" if task.name else ""
            raise InputError(f"Task {number}{named} has no {settings.eval.split} images.")
    images = [task.train for task in tasks if isinstance(task.train, Examples)]
    if len({examples.outputs is None for examples in images}) > 1:
        raise InputError("Either every task of a scenario sets `outputs`, or none.")
    if len(kinds := {(task.train.shape, task.test.shape, task.classes) for task in tasks}) > 1:
        found = "; ".join(sorted(f"{list(shape)} in {count} classes" for shape, _, count in kinds))
        raise InputError(
            f"All tasks of a scenario need one shape of image and one set of classes, not: {found}."
        )
    if len({type(part.objective) for task in tasks for part in (task.train, task.test)}) > 1:
        raise InputError("All tasks of a scenario need the same kind of objective.")
    return tasks, digests


def task_steps(settings: Settings, tasks: Sequence[Task]) -> list[int]:
    """Return each task's number of updates, and refuse a ramp or augmentation that cannot work."""
    scenario = settings.scenario
    if scenario.epochs is None:
        lengths = _per_task("steps_per_task", scenario.steps_per_task, len(tasks))
    elif isinstance(scenario.steps_per_task, tuple):
        raise InputError("Give scenario.epochs or a list in scenario.steps_per_task, not both.")
    else:
        epochs = _per_task("epochs", scenario.epochs, len(tasks))
        lengths = [
            n * steps for n, steps in zip(epochs, _epoch_steps(settings, tasks), strict=True)
        ]
    for length in filter(None, lengths[1:]):
        if scenario.ramp > length:
            raise InputError(f"A ramp of {scenario.ramp} steps outlasts a task of {length}.")
    if settings.data.augment and len(shape := tasks[0].train.shape) != 3:
        raise InputError(f"data.augment needs images, and these inputs have shape {list(shape)}.")
    return lengths


def _per_task(key: str, counts: int | tuple[int, ...], tasks: int) -> list[int]:
    listed = [counts] * tasks if isinstance(counts, int) else list(counts)
    if len(listed) != tasks:
        raise InputError(f"scenario.{key} has {len(listed)} values for {tasks} tasks.")
    return listed


def _epoch_steps(settings: Settings, tasks: Sequence[Task]) -> list[int]:
    """Count the whole batches in the method's pool, for each task."""
    with preserve_rng_state():
        method = instantiate(settings.method)
    pool = method.pool if isinstance(method, Method) else Method().pool  # Refused later.
    train = [task.train for task in tasks]
    steps = []
    for seen in range(1, len(tasks) + 1):
        batch_size = settings.scenario.batch_size * (seen if settings.scenario.growing else 1)
        steps.append(max(sum(map(len, pool(train[:seen]))) // batch_size, 1))
    return steps


def open_batches(
    settings: Settings, method: Method, tasks: Sequence[Source], size: int, seed: int, start: int
) -> BatchStream:
    """Return the batches of the last of `tasks`, which begins after `start` updates."""
    ramp = None
    if settings.scenario.ramp and len(tasks) > 1:
        tasks = [*tasks[:-1], copy.copy(tasks[-1])]  # An earlier task may be the same object.
        rng = generator(seed, Stream.SCENARIO, len(tasks), 0)
        ramp = Ramp(tasks[-2], tasks[-1], settings.scenario.ramp, rng)
    batches = partial(method.batches, tasks, size, generator(seed, Stream.DATA_ORDER, len(tasks)))
    augment = augmentation(settings.data.augment, tasks[-1].shape)
    return BatchStream(batches, seed, start, ramp, augment)


@hardware.torch_settings(threads=1)
def read_own_data(settings: Settings) -> Record:
    """Call the user's dataset and scenario, and return the digests of what they give."""
    with preserve_rng_state([]), warnings.catch_warnings(action="ignore", category=RunWarning):
        return _own_digests(settings, _load(settings, _CPU))


def _load(settings: Settings, device: torch.device) -> Domains:
    scenario = settings.scenario
    parts = [scenario.tasks, settings.method, *settings.mitigation.values()]
    offered = {
        "layout": "domain/class" if scenario.by_domain else None,
        "by_domain": scenario.by_domain or not scenario.tasks.is_builtin,
        "prefers_memory": not all(part.is_builtin for part in parts),  # They may read `pixels`.
        **data_arguments(settings.model),
    }
    seed_global_rngs(torch_seed(0, Stream.SCENARIO))  # All seeds get the same dataset.
    shared = not settings.runs_user_code
    return load_domains(settings.data, settings.eval.split, device, shared, offered)


def _scenario_tasks(settings: Settings, domains: Domains, seed: int) -> list[Task]:
    scenario = settings.scenario
    data: Task | Domains = dict(domains)
    if "" in domains or (len(domains) == 1 and not scenario.by_domain):
        (data,) = domains.values()
    elif scenario.tasks.is_builtin and not scenario.by_domain:
        raise InputError(f"These data have domains ({', '.join(domains)}). Set scenario=domains.")
    seed_global_rngs(torch_seed(seed, Stream.SCENARIO))
    tasks = instantiate(scenario.tasks, data)
    if not (isinstance(tasks, Sequence) and tasks and all(isinstance(t, Task) for t in tasks)):
        raise InputError(f"{scenario.tasks.target} must return a list of tasks.")
    return list(tasks)


def _own_digests(settings: Settings, domains: Domains) -> Record:
    """Digest what a user's dataset and scenario return, since either may read files of its own.

    The scenario is called as for seed 0, so that all seeds get the same digest.
    """
    digests = Record()
    if not settings.data.is_builtin:
        digests["data_sha256"] = _digest(list(domains.values()))
    if not settings.scenario.tasks.is_builtin:
        on_cpu = {name: task.to(_CPU) for name, task in domains.items()}
        digests["tasks_sha256"] = _digest(_scenario_tasks(settings, copy.deepcopy(on_cpu), 0))
    return digests


def _digest(tasks: Sequence[Task]) -> str:
    by_tensor: dict[int, str] = {}  # Tasks often share their pixels.
    described: list[str | None] = []
    for task in tasks:
        for part in (task.train, task.test):
            if not (isinstance(part, Examples) and part.in_memory):
                described.append(repr((part.digest(), int(task.classes), task.name)))
                continue
            for tensor in (part.pixels, part.labels, part.source, part.outputs):
                if tensor is not None and id(tensor) not in by_tensor:
                    by_tensor[id(tensor)] = array_digest([tensor.numpy(force=True)])
                described.append(by_tensor.get(id(tensor)))
            described.append(repr((tuple(part.shape), int(task.classes), task.name)))
    return array_digest([bytearray(repr(described).encode())])
