"""The plan of a run: which tasks it trains, for which steps, and under which settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

import torch

from stability_gap.config.schema import Settings, UpdateConfig, update_config
from stability_gap.data.examples import Task
from stability_gap.errors import InputError
from stability_gap.training.tasks import make_tasks, task_steps
from stability_gap.utils.streams import Stream, generator


@dataclass(frozen=True)
class Phase:
    """The training of one task. A task that lies in the past has no steps.

    Attributes:
        task: The task, counted from 0.
        start: The number of updates before it.
        stop: The number of updates at its end.
        settings: Those of the run, or of its branch.
        seed: Fixes the batches.
        schedule: The steps that the warm-up and the decay are laid over.
        default_factors: The `lr_factors` that the model brings, to which a branch may add.
    """

    task: int
    start: int
    stop: int
    settings: Settings
    seed: int
    schedule: range
    default_factors: dict[str, float] = field(default_factory=dict)

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def batch_size(self) -> int:
        scenario = self.settings.scenario
        return scenario.batch_size * (self.task + 1 if scenario.growing else 1)

    @property
    def update(self) -> UpdateConfig:
        update = update_config(self.settings)
        if not self.default_factors:
            return update
        factors = self.default_factors | dict(update.lr_factors)
        return replace(update, lr_factors=tuple(sorted(factors.items())))


def plan(
    settings: Settings, scenario: Sequence[Task], device: torch.device
) -> tuple[list[Task], list[Phase]]:
    """Return a run's tasks and a phase for each, from the tasks that its `scenario` has given."""
    tasks = [scenario[0]] * len(scenario) if settings.scenario.control else list(scenario)
    phases = _lay_out(settings, task_steps(settings, scenario), settings.seed)
    if settings.branch.task:
        tasks, phases = _with_branch(settings, scenario, tasks, phases, device)
    for phase in phases:
        warmup = phase.settings.schedule.warmup
        if phase.length and warmup > len(phase.schedule):
            span = "task" if phase.settings.schedule.restart else "run"
            raise InputError(
                f"A warm-up of {warmup} steps outlasts a {span} of {len(phase.schedule)}."
            )
    return tasks, phases


def _with_branch(
    settings: Settings,
    scenario: Sequence[Task],
    tasks: list[Task],
    phases: list[Phase],
    device: torch.device,
) -> tuple[list[Task], list[Phase]]:
    """Return the trunk's `tasks` and `phases` up to the branch's switch, and then the branch's."""
    branch = settings.branch
    assert branch.task and branch.settings
    past = branch.task - 1
    changed = branch.settings.scenario
    if changed.epochs is not None and changed.steps_per_task != settings.scenario.steps_per_task:
        raise InputError("Tasks are counted in epochs, so change branch.scenario.epochs.")
    branch_tasks = _branch_tasks(settings, branch.settings, scenario, past, device)
    lengths = [phase.length for phase in phases[:past]]
    lengths += task_steps(branch.settings, branch_tasks)[past:]
    if not lengths[past]:
        raise InputError(f"Task {branch.task} has 0 steps, so no branch can start there.")
    phases = phases[:past] + _lay_out(branch.settings, lengths, _branch_seed(settings))[past:]
    if branch.steps:
        phases = _stop_early(phases, phases[past].start, branch.steps)
    if changed.control:  # No new data: the trunk's last task goes on.
        branch_tasks = [tasks[past - 1]] * len(branch_tasks)
    return [*tasks[:past], *branch_tasks[past : len(phases)]], phases


def _branch_tasks(
    trunk: Settings, branch: Settings, scenario: Sequence[Task], past: int, device: torch.device
) -> Sequence[Task]:
    """Return the tasks of the branch's scenario, whose `past` ones must be the trunk's."""
    tasks = scenario
    if branch.scenario.tasks != trunk.scenario.tasks:
        tasks, _ = make_tasks(branch, device)
        for number, (old, new) in enumerate(zip(scenario[:past], tasks, strict=False), 1):
            if _content(old) != _content(new):
                raise InputError(
                    f"The branch's scenario gives another task {number} than the trunk has "
                    "trained. It may change only the tasks from branch.task on."
                )
    if past >= (count := min(len(scenario), len(tasks))):
        raise InputError(f"branch.task is {past + 1}, but there are {count} tasks.")
    return tasks


def _content(task: Task) -> tuple[int, str, str]:
    return task.classes, task.train.digest(), task.test.digest()


def _lay_out(settings: Settings, lengths: Sequence[int], seed: int) -> list[Phase]:
    phases = []
    for task, (start, stop) in enumerate(pairwise(accumulate(lengths, initial=0))):
        schedule = range(start, stop) if settings.schedule.restart else range(sum(lengths))
        phases.append(Phase(task, start, stop, settings, seed, schedule))
    return phases


def _branch_seed(settings: Settings) -> int:
    if settings.branch.seed is None:
        return settings.seed
    return int(generator(settings.seed, Stream.BRANCH, settings.branch.seed).integers(2**63))


def _stop_early(phases: Sequence[Phase], start: int, steps: int) -> list[Phase]:
    end = start + steps
    if end > phases[-1].stop:
        raise InputError(
            f"branch.steps is {steps}, but only {phases[-1].stop - start} steps follow the switch. "
            "branch.scenario.steps_per_task makes the later tasks longer."
        )
    return [replace(phase, stop=min(phase.stop, end)) for phase in phases if phase.start < end]
