"""The guard in our own trainer, as `mitigation=guard`, and the probes that it holds out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from stability_gap.config.schema import Settings
from stability_gap.config.targets import instantiate, resolve
from stability_gap.data.batches import Rows, Source
from stability_gap.data.examples import Examples, Task
from stability_gap.errors import InputError
from stability_gap.evaluation.evaluator import Evaluator
from stability_gap.evaluation.reference import ReferenceEngine
from stability_gap.guard.keeper import BudgetKeeper, OldLoss
from stability_gap.mitigations.base import Mitigation, MitigationContext, overrides
from stability_gap.mitigations.driver import name_of
from stability_gap.mitigations.head import HeadStart
from stability_gap.mitigations.in_run import RunMitigations
from stability_gap.optimizers.updater import Updater
from stability_gap.runs.csv_files import Readings
from stability_gap.utils.checks import check_float, check_int
from stability_gap.utils.streams import Stream, generator

LARGEST_PROBE = 0.2  # Of a task's training examples.
STEERING_EXAMPLES = 256  # In a batch, at most. Never more than one pass of training takes.


@dataclass(frozen=True)
class GuardedRun:
    """The parts of a run that the guard works with.

    Attributes:
        settings: Those of the run or the branch that has the guard.
        mitigations: Its mitigations, which draw old examples.
        updater: Has the optimizer.
        engine: Scores the probes.
        training_model: Gives the model as a method would call it.
        bounds: The steps at which the tasks begin.
    """

    settings: Settings
    mitigations: RunMitigations
    updater: Updater
    engine: ReferenceEngine
    training_model: Callable[[], nn.Module]
    bounds: Sequence[int]


class GuardedUpdates(Mitigation):
    """Keep each old task's score on held-out training examples within a budget.

    Args:
        budget: The largest drop from the score at the last switch, in the score's unit.
        samples: The size of each task's probe. It is at most a fifth of the training examples.

    Example:
        stability-gap train mitigation=guard mitigation.guard.budget=1
    """

    order = 1000  # It judges what all others have left.

    def __init__(self, budget: float = 1.0, samples: int = 1500) -> None:
        self.budget = check_float("mitigation.guard.budget", budget, 0, ends=False)
        self.samples = check_int("mitigation.guard.samples", samples, 1)
        self.keeper: BudgetKeeper | None = None

    def attach(self, model: nn.Module, run: GuardedRun) -> None:
        """Take the parts of the run, or raise `InputError` if one could break the budget."""
        if run.settings.eval.average:
            raise InputError("The guard holds the weights in training, and not eval.average's.")
        for other in run.mitigations.driver.mitigations:
            if overrides(other, "edit_gradients", "readout") or isinstance(other, HeadStart):
                raise InputError(
                    f"The guard and {name_of(other)} do not stack: each has its own say in the "
                    "weights that are evaluated."
                )
        self._run = run
        self._evaluator = Evaluator(model, run.engine)
        score = run.engine.tests[0].objective.score
        if self.keeper is None:  # A branch may go on with its trunk's guard.
            self.keeper = BudgetKeeper(
                model, self.budget, score, self._measure, self._draw_old_loss
            )

    def start_update(self, context: MitigationContext) -> None:
        if self.keeper is None:
            raise InputError("In your own loop, use stability_gap.Guard.")
        self._context = context
        if context.task == 1:
            return
        if context.step == 0:
            self.keeper.switch(self._run.updater.optimizer)
        elif not self.keeper.can_undo:  # After a resume, or when a hook has unfrozen a layer.
            self.keeper.remember(self._run.updater.optimizer)

    def end_update(self, context: MitigationContext) -> None:
        if self.keeper and context.task > 1:
            step = self._run.bounds[context.task - 1] + context.step + 1
            self.keeper.step(self._run.updater.optimizer, step)

    def _measure(self) -> list[float]:
        probes = self._run.engine.tests[: self._context.task - 1]
        evaluations = self._evaluator.evaluate([np.arange(len(probe)) for probe in probes])
        return [evaluation.value for evaluation in evaluations]

    def _draw_old_loss(self, tasks: Sequence[int], draw: int) -> OldLoss | None:
        settings = self._run.settings
        size = settings.scenario.batch_size * (2 if settings.scenario.growing else 1)
        count = min(math.ceil(size / settings.accumulate), STEERING_EXAMPLES)
        batch = self._run.mitigations.old_examples([self._context.step, draw], count, tasks)
        if batch is None:
            return None
        network = self._run.training_model()
        return lambda: batch.objective.loss(network, batch).mean()

    def readings(self) -> Readings:
        """Return the updates that were steered, shortened (with the share kept) and undone."""
        assert self.keeper
        history = self.keeper.history
        series: dict[str, dict[float, float]] = {
            "steered": dict.fromkeys(history.steered, 1.0),
            "shortened": {step: share for step, share in history.shares.items() if share},
            "undone": {step: 1.0 for step, share in history.shares.items() if not share},
        }
        found = {name: values for name, values in series.items() if values}
        return {"guard": found} if found else {}

    def state_dict(self) -> dict[str, Any]:
        return self.keeper.state_dict() if self.keeper else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        assert self.keeper
        self.keeper.load_state_dict(state)


def guard_among(mitigations: RunMitigations | None) -> GuardedUpdates | None:
    given = mitigations.driver.mitigations if mitigations else []
    return next((found for found in given if isinstance(found, GuardedUpdates)), None)


def _probe_size(settings: Settings) -> int:
    """Return the `samples` of the run's or its branch's guard, or 0."""
    branch = settings.branch.settings or settings
    configs = [*settings.mitigation.values(), *branch.mitigation.values()]
    sizes = {instantiate(config).samples for config in configs if resolve(config) is GuardedUpdates}
    if len(sizes) > 1:
        raise InputError("A branch cannot change mitigation.guard.samples: its trunk has trained.")
    return sizes.pop() if sizes else 0


def hold_out(
    settings: Settings, tasks: Sequence[Task], old_tasks: int
) -> tuple[list[Task], list[Source]]:
    """Return the tasks without their probes, and the probes of the first `old_tasks`.

    A branch's guard holds them out of its trunk too. Without a guard, there are none.

    Tasks of one size lose the same rows, since they may be the same examples in another form. So
    does the last task, which has no probe, if it is of the first one's size.
    """
    samples = _probe_size(settings)
    if not samples:
        return list(tasks), []
    shared: dict[tuple[int, bytes], Any] = {}  # Rotated or permuted tasks share their pixels.

    def subset(source: Source, rows: Rows) -> Source:
        if not isinstance(source, Examples):
            return source.subset(rows)
        key = id(source.pixels), rows.tobytes()
        if key not in shared:
            shared[key] = source.subset(rows).pixels
        return replace(source, pixels=shared[key], labels=source.labels[rows])

    remaining = list(tasks)
    probes = []
    for number, task in enumerate(tasks):
        size = len(task.train)
        if number >= old_tasks and size != len(tasks[0].train):
            continue
        count = min(samples, int(LARGEST_PROBE * size))
        if not count:
            raise InputError(
                f"Task {number + 1} has too few training examples for a guard's probe."
            )
        order = generator(settings.seed, Stream.MITIGATION).permutation(size)
        remaining[number] = replace(task, train=subset(task.train, np.sort(order[count:])))
        probes.append(subset(task.train, np.sort(order[:count])))
    return remaining, probes
