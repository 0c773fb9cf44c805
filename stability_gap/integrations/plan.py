"""A callback's tasks, and at which of its trainer's steps each starts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stability_gap.errors import InputError
from stability_gap.evaluation.batch_engine import task_name
from stability_gap.evaluation.testset import TestSet, is_one_test_set
from stability_gap.utils.checks import check_int

EACH_FIT = "each_fit"
Switches = Sequence[int] | str | None


@dataclass(frozen=True)
class Clock:
    """Turn a trainer's steps into a recording's.

    The recording begins at the trainer's step `first`, and leaves out the steps `skipped`, whose
    updates a gradient scaler has skipped.
    """

    first: int = 0
    skipped: tuple[int, ...] = ()

    def step_at(self, trainer_step: int) -> int:
        return trainer_step - self.first - sum(step <= trainer_step for step in self.skipped)

    def trainer_step(self, step: int) -> int:
        """Return the trainer's step now, when the recording is at `step`."""
        return self.first + step + len(self.skipped)


class Plan:
    """The tasks of a callback: their `names`, their `test_data` and their `switches`."""

    def __init__(self, test_data: Any, switches: Switches) -> None:
        if is_one_test_set(test_data):
            test_data = [test_data]
        self.names: list[str | None] = []
        if isinstance(test_data, Mapping):
            self.names = list(map(task_name, test_data))
            test_data = test_data.values()
        elif switches is None and len(test_data) > 2 and all(map(_is_batch, test_data)):
            raise InputError(
                f"These may be {len(test_data)} tasks, or the batches of one. Name each task's "
                'test data in a dict, as in {"old": ...}.'
            )
        self.test_data = list(test_data)
        if not self.test_data:
            raise InputError("The test data are empty: pass a list or a dict, with a set per task.")
        self.each_fit = is_each_fit(switches)
        self.past = 0  # With a task per fit: the number of tasks before the first fit.
        self.switches = checked_switches(switches)
        tasks = 2 if self.switches is None else len(self.switches) + 1
        if len(self.test_data) == tasks - 1 and not self.each_fit:
            self.test_data.append(None)  # Only the old tasks have test data.
        elif self.switches is not None and len(self.test_data) != tasks:
            raise InputError(
                f"The switches {self.switches} make {tasks} tasks, but there are test data for "
                f"{len(self.test_data)}."
            )
        self.names += [None] * (len(self.test_data) - len(self.names))

    @classmethod
    def of_scores(cls, names: Iterable[str], test_data: Any, switches: Switches) -> "Plan":
        """Plan the tasks that `evaluate` scores, in their order.

        They all lie in the past if there are no `switches`, or too few to start each of them.
        """
        tests = {name: TestSet([], key=name) for name in names}
        if is_each_fit(switches):
            return cls(tests, switches)
        steps = checked_switches(switches) or []
        if switches is None or len(tests) > len(steps) + 1:
            steps = [0] * len(tests) + steps
        unscored = [None] * (len(steps) + 1 - len(tests))
        plan = cls([*tests.values(), *unscored], steps)
        plan.names = [*tests, *unscored]
        if switches is None:
            plan.switches = None
        if test_data is not None:
            others = cls(test_data, None)
            plan.names[-1:] = others.names
            plan.test_data[-1:] = others.test_data
        return plan

    def starts(self, clock: Clock) -> list[int]:
        """Return each task's start in the recording."""
        first_step = clock.first
        switches = self.switches or [first_step] * (len(self.test_data) - 1)
        passed = [switch for switch in switches if switch <= first_step]
        if passed and passed[-1] < first_step:
            raise InputError(
                f"The training resumes at step {first_step}, after the switch at step "
                f"{passed[-1]}, and its checkpoint holds no curves. Resume from the switch, or "
                "from a checkpoint that was saved with the callback."
            )
        return [0, *(max(clock.step_at(switch), 0) for switch in switches)]

    def end_of(self, task: int, clock: Clock, last_step: int | None) -> int | None:
        """Return the recording's step at which `task` ends, if that is known."""
        if not self.each_fit and task + 1 < len(self.test_data):
            return self.starts(clock)[task + 1]
        return None if last_step is None else clock.step_at(last_step)

    def later_tasks(self) -> list[int]:
        """Return the tasks that do not start with the training."""
        if self.each_fit:
            return list(range(self.past + 1, len(self.test_data)))
        return [task for task, switch in enumerate(self.switches or [], 1) if switch]

    def check_length(self, last_step: int | None) -> None:
        """Raise `InputError` if a switch comes too late for a training that ends at `last_step`."""
        if self.switches and last_step is not None and self.switches[-1] >= last_step:
            raise InputError(
                f"The switch at step {self.switches[-1]} would never come: the training has "
                f"{last_step} steps. A step is an update of the optimizer, not a batch."
            )


def _is_batch(data: Any) -> bool:
    return isinstance(data, Mapping | tuple) and is_one_test_set(data)


def is_each_fit(switches: Switches) -> bool:
    return isinstance(switches, str) and switches == EACH_FIT


def checked_switches(switches: Any) -> list[int] | None:
    """Return a list of steps if one is given, or raise `InputError`."""
    if switches is None or is_each_fit(switches):
        return None
    if isinstance(switches, str) or not hasattr(switches, "__iter__"):
        raise InputError(f'switches must be a list of steps or "{EACH_FIT}", not {switches!r}.')
    steps = [check_int("Each switch", step, 0) for step in switches]
    later = steps[steps.count(0) :]
    if 0 in later or later != sorted(set(later)):
        raise InputError(f"The switches {steps} do not increase. Only 0 may be repeated.")
    return steps
