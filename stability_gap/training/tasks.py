"""A run's tasks, the steps of each, and digests of the user's own dataset and scenario."""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch

from stability_gap.config.schema import Settings, UpdateConfig, update_config
from stability_gap.config.targets import instantiate
from stability_gap.data.examples import Examples, Task
from stability_gap.data.fingerprint import array_digest
from stability_gap.data.loading import load
from stability_gap.errors import InputError, RunWarning
from stability_gap.runs.record import Record
from stability_gap.utils import hardware
from stability_gap.utils.isolation import preserve_rng_state, seed_global_rngs
from stability_gap.utils.streams import Stream, torch_seed

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Phase:
    """The training of `task`, counted from 0, from step `start` to step `stop`."""

    task: int
    start: int
    stop: int
    batch_size: int
    update: UpdateConfig

    @property
    def length(self) -> int:
        return self.stop - self.start


def make_phases(settings: Settings, tasks: int) -> list[Phase]:
    scenario = settings.scenario
    branch = settings.branch
    steps = scenario.steps_per_task
    lengths = (steps,) * tasks if isinstance(steps, int) else steps
    if len(lengths) != tasks:
        raise InputError(f"scenario.steps_per_task has {len(lengths)} values for {tasks} tasks.")
    if branch.task and branch.task > tasks:
        raise InputError(f"branch.task is {branch.task}, but there are {tasks} tasks.")
    phases = []
    for task, (start, stop) in enumerate(pairwise(accumulate(lengths, initial=0))):
        batch_size = scenario.batch_size * (task + 1 if scenario.growing else 1)
        update = update_config(settings, task + 1)
        if update.warmup > stop - start:
            raise InputError(
                f"A warm-up of {update.warmup} steps outlasts a task of {stop - start}."
            )
        phases.append(Phase(task, start, stop, batch_size, update))
    return phases


def make_tasks(settings: Settings, device: torch.device) -> tuple[list[Task], Record]:
    """Return the tasks, and the digests that `read_own_data` gives."""
    data = _load(settings, device)
    digests = _own_digests(settings, data)
    tasks = _scenario_tasks(settings, data, settings.seed)  # It also seeds the parts made next.
    for number, task in enumerate(tasks, 1):
        if not len(task.test):
            raise InputError(f"Task {number} has no {settings.eval.split} images.")
        if not isinstance(task.name, str | None):
            raise InputError(f"The name of task {number} must be text, not {task.name!r}.")
    images = [task.train for task in tasks if isinstance(task.train, Examples)]
    if len({examples.outputs is None for examples in images}) > 1:
        raise InputError("Either every task of a scenario sets `outputs`, or none.")
    if len({(task.train.shape, task.test.shape, task.classes) for task in tasks}) > 1:
        raise InputError("All tasks of a scenario need one shape of image and one set of classes.")
    if len({type(part.objective) for task in tasks for part in (task.train, task.test)}) > 1:
        raise InputError("All tasks of a scenario need the same kind of objective.")
    return [tasks[0]] * len(tasks) if settings.scenario.control else tasks, digests


@hardware.torch_settings(threads=1)
def read_own_data(settings: Settings) -> Record:
    """Call the user's dataset and scenario, and return the digests of what they give."""
    with preserve_rng_state([]), warnings.catch_warnings(action="ignore", category=RunWarning):
        return _own_digests(settings, _load(settings, _CPU))


def _load(settings: Settings, device: torch.device) -> Task:
    seed_global_rngs(torch_seed(0, Stream.SCENARIO))  # All seeds get the same dataset.
    return load(settings.data, settings.eval.split, device, shared=not settings.runs_user_code)


def _scenario_tasks(settings: Settings, data: Task, seed: int) -> list[Task]:
    seed_global_rngs(torch_seed(seed, Stream.SCENARIO))
    tasks = instantiate(settings.scenario.tasks, data)
    if not (isinstance(tasks, Sequence) and tasks and all(isinstance(t, Task) for t in tasks)):
        raise InputError(f"{settings.scenario.tasks.target} must return a list of tasks.")
    return list(tasks)


def _own_digests(settings: Settings, data: Task) -> Record:
    """A scenario may read files of its own. Its tasks are seed 0's, so that all seeds agree."""
    digests = Record()
    if not settings.data.is_builtin:
        digests["data_sha256"] = _digest([data])
    if not settings.scenario.tasks.is_builtin:
        on_cpu = Task(data.train.to(_CPU), data.test.to(_CPU), data.classes)
        digests["tasks_sha256"] = _digest(_scenario_tasks(settings, copy.deepcopy(on_cpu), 0))
    return digests


def _digest(tasks: Sequence[Task]) -> str:
    by_tensor: dict[int, str] = {}  # Tasks often share their pixels.
    described: list[str | None] = []
    for task in tasks:
        for part in (task.train, task.test):
            if not isinstance(part, Examples):
                described.append(repr((part.digest(), int(task.classes), task.name)))
                continue
            for tensor in (part.pixels, part.labels, part.source, part.outputs):
                if tensor is not None and id(tensor) not in by_tensor:
                    by_tensor[id(tensor)] = array_digest([tensor.numpy(force=True)])
                described.append(by_tensor.get(id(tensor)))
            described.append(repr((tuple(part.shape), int(task.classes), task.name)))
    return array_digest([bytearray(repr(described).encode())])
