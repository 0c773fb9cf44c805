"""A score's curves over the steps of a run: what every metric is computed from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stability_gap.errors import printable
from stability_gap.metrics.scores import ACCURACY, Score

Steps = NDArray[np.int64]
Values = NDArray[np.float64]
TaskNames = Sequence[str | None]  # Of one run's tasks, with None for a task without a name.


def task_label(namings: Iterable[TaskNames], task: int, noun: str = "Task") -> str:
    """Name a task, counted from 1, or else number it, as in "Task 1". Runs may disagree."""
    numbered = f"{noun} {task}".lstrip()
    labels = [names[task - 1] or numbered for names in namings if task <= len(names)]
    return printable(" / ".join(dict.fromkeys(labels))) or numbered


def window_name(names: TaskNames, task: int, during: int) -> str:
    """Name a window by its two tasks, which are counted from 1."""
    training = "its own training" if task == during else task_label([names], during, "task")
    return f"{task_label([names], task)} during {training}"


@dataclass(frozen=True)
class Plan:
    """What a run's settings say about its switches, and its values cannot show.

    Attributes:
        stops_early: Whether the run was told to stop within its last task.
        ramp: The steps after a switch over which the new data arrive.
        control_from: Of a control: the first task, from 0, whose place old data take.
    """

    stops_early: bool = False
    ramp: int = 0
    control_from: int | None = None


@dataclass(frozen=True, eq=False)
class Curves:
    """`values[i, t]` is task t's score after `steps[i]` updates, or NaN.

    `switches` are the steps at which the second and each later task start. The run ends at
    `steps[-1]`. A switch at step 0 says that the task before it lies in the past, as a pretrained
    model's does. `names` are what the user calls the tasks, with None for a task without a name.
    """

    steps: Steps
    values: Values
    switches: tuple[int, ...]
    score: Score = ACCURACY
    names: tuple[str | None, ...] = ()
    plan: Plan = Plan()

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", tuple(self.names) or (None,) * self.tasks)
        if len(self.names) != self.tasks:
            raise ValueError(f"'task_names' must hold {self.tasks} names, not {len(self.names)}")
        if not all(name is None or isinstance(name, str) for name in self.names):
            raise ValueError("'task_names' must hold text or null for each task")
        if not len(self.steps) or self.values.shape != (len(self.steps), self.tasks):
            raise ValueError(f"expected one row per step and {self.tasks} tasks")
        if self.steps[0] < 0 or (np.diff(self.steps) <= 0).any():
            raise ValueError("the steps do not increase")
        lengths = np.diff(self.bounds)
        if lengths[: self.past_tasks].any() or (lengths[self.past_tasks :] <= 0).any():
            raise ValueError("the switches do not increase within the steps")
        if self.score == ACCURACY and ((self.values < 0) | (self.values > 100)).any():
            raise ValueError("an accuracy lies outside 0 to 100")
        if np.isinf(self.values).any():
            raise ValueError(f"a value of the {self.score.name} is infinite")

    @property
    def tasks(self) -> int:
        return len(self.switches) + 1

    @property
    def past_tasks(self) -> int:
        """How many of the first tasks were trained before step 0."""
        return self.switches.count(0)

    @property
    def bounds(self) -> tuple[int, ...]:
        """Task t (from 0) trains from step `bounds[t]` to step `bounds[t + 1]`."""
        return (0, *self.switches, int(self.steps[-1]))

    @property
    def has_one_step_per_task(self) -> bool:
        """Whether there are several tasks, and each that trains lasts one step."""
        return self.tasks > 1 and self.bounds[-1] == self.tasks - self.past_tasks

    @cached_property
    def magnitude(self) -> float:
        """The size of a typical value, which sets the tolerance of ties and the decimals shown."""
        sizes = np.abs(self.values)
        sizes = sizes[sizes > 0]
        return float(np.median(sizes)) if len(sizes) else 1.0

    def label(self, index: int) -> str:
        """Return what outputs call a task: its name, or else its number, as in "Task 1"."""
        return task_label([self.names], index + 1)

    def task(self, index: int) -> tuple[Steps, Values]:
        """Return the steps at which a task was evaluated, from its start on, and its values."""
        known = ~np.isnan(self.values[:, index]) & (self.steps >= self.bounds[index])
        return self.steps[known], self.values[known, index]

    def oriented(self, index: int) -> tuple[Steps, Values]:
        """Return a task's curve with the sign under which higher is better."""
        steps, values = self.task(index)
        return steps, self.score.sign * values

    def later_tasks(self, index: int) -> range:
        """Return the tasks that train after task `index`: it has a window for each."""
        return range(max(index + 1, self.past_tasks), self.tasks)
