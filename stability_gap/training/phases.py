"""The steps of each task, with the settings that apply during them."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from stability_gap.config.schema import Settings, UpdateConfig, update_config
from stability_gap.errors import InputError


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
    scenario, branch = settings.scenario, settings.branch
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
