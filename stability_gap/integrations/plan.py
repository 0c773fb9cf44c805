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


@dataclass
class Plan:
    """Each task's name and test data. The first `past` tasks were trained before the recording.

    The others start at the trainer's steps `switches`, or with `EACH_FIT` one with each fit.
    Without `switches`, there is only one other task.
    """

    names: list[str | None]
    test_data: list[Any]
    switches: Switches
    past: int = 0

    def starts(self, first_step: int) -> list[int]:
        """Return the trainer's step at which each task starts, without `EACH_FIT`.

        The recording begins at the trainer's `first_step`.
        """
        switches = self._steps or [first_step] * (len(self.names) - 1)
        passed = [switch for switch in switches if switch <= first_step]
        if passed and passed[-1] < first_step:
            raise InputError(
                f"The training resumes at step {first_step}, after the switch at step "
                f"{passed[-1]}, and its checkpoint holds no curves. Resume from the switch, or "
                "from a checkpoint that was saved with the callback."
            )
        return [first_step, *(max(switch, first_step) for switch in switches)]

    def later_tasks(self) -> list[int]:
        """Return the tasks that do not start with the training."""
        if self.switches == EACH_FIT:
            return list(range(self.past + 1, len(self.names)))
        return [task for task, switch in enumerate(self._steps, 1) if switch]

    def check_length(self, last_step: int | None) -> None:
        """Raise `InputError` if a switch comes too late for a training that ends at `last_step`."""
        if self._steps and last_step is not None and self._steps[-1] >= last_step:
            raise InputError(
                f"The switch at step {self._steps[-1]} would never come: the training has "
                f"{last_step} steps. A step is an update of the optimizer, not a batch."
            )

    @property
    def _steps(self) -> list[int]:
        return self.switches if isinstance(self.switches, list) else []


def checked_switches(switches: Any) -> Switches:
    """Return None, `EACH_FIT` or a list of steps, or raise `InputError`."""
    if switches is None or (isinstance(switches, str) and switches == EACH_FIT):
        return switches
    if isinstance(switches, str) or not hasattr(switches, "__iter__"):
        raise InputError(f'switches must be a list of steps or "{EACH_FIT}", not {switches!r}.')
    steps = [check_int("Each switch", step, 0) for step in switches]
    later = steps[steps.count(0) :]
    if 0 in later or later != sorted(set(later)):
        raise InputError(f"The switches {steps} do not increase. Only 0 may be repeated.")
    return steps


def plan_test_data(test_data: Any, switches: Switches) -> Plan:
    """Make a task of each test set. The last task may come without one."""
    if is_one_test_set(test_data):
        test_data = [test_data]
    if isinstance(test_data, Mapping):
        plan = Plan(list(map(task_name, test_data)), list(test_data.values()), switches)
    elif switches is None and len(test_data) > 2 and all(map(_is_batch, test_data)):
        raise InputError(
            f"These may be {len(test_data)} tasks, or the batches of one. Name each task's "
            'test data in a dict, as in {"old": ...}.'
        )
    else:
        plan = Plan([None] * len(test_data), list(test_data), switches)
    if not test_data:
        raise InputError("The test data are empty: pass a list or a dict, with a set per task.")
    if switches == EACH_FIT:
        return plan
    tasks = max(len(test_data), 2) if switches is None else len(switches) + 1
    if len(test_data) not in (tasks - 1, tasks):
        raise InputError(
            f"The switches {switches} make {tasks} tasks, but there are test data for "
            f"{len(test_data)}."
        )
    return _padded(plan, tasks)


def plan_scores(names: Iterable[str], test_data: Any, switches: Switches) -> Plan:
    """Make a task of each score that the user's `evaluate` returns, and then those of `test_data`.

    The scores' tasks all lie in the past if there are no `switches`, or too few to start each.
    """
    plan = Plan(list(names), [TestSet([], key=name) for name in names], switches)
    if switches is None:
        others = Plan([None], [None], None)
        if test_data is not None:
            others = plan_test_data(test_data, None)
        return Plan(plan.names + others.names, plan.test_data + others.test_data, None)
    if isinstance(switches, str):
        return plan
    if len(plan.names) > len(switches) + 1:
        plan.switches = switches = [0] * len(plan.names) + list(switches)
    return _padded(plan, len(switches) + 1)


def _padded(plan: Plan, tasks: int) -> Plan:
    """Add tasks that are not evaluated, until there are `tasks`."""
    missing = [None] * (tasks - len(plan.names))
    return Plan(plan.names + missing, plan.test_data + missing, plan.switches)


def _is_batch(data: Any) -> bool:
    return isinstance(data, Mapping | tuple) and is_one_test_set(data)
