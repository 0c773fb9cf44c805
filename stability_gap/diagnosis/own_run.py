"""The arms of a diagnosis in our own trainer: branches that fork from one trunk at the switch."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from tqdm import tqdm

from stability_gap.data.batches import Batch, Source
from stability_gap.diagnosis import remedies
from stability_gap.diagnosis.arms import STEPS, Arm, Remedy, Switch, Trial, batch_norms
from stability_gap.errors import InputError
from stability_gap.methods.base import Method, by_task
from stability_gap.models.perceptron import linear_layers
from stability_gap.optimizers.composites import leaves
from stability_gap.optimizers.updater import rate
from stability_gap.training.checkpoints import CannotResume
from stability_gap.training.hooks import Hook, HookContext
from stability_gap.training.phases import Phase
from stability_gap.training.run import Job
from stability_gap.training.state import TrainState
from stability_gap.utils import hardware
from stability_gap.utils.isolation import seeded
from stability_gap.utils.streams import Stream, generator

Compose = Callable[[tuple[str, ...]], Mapping[str, Any]]
_NEW_TEST_EXAMPLES = 1000  # They show the progress, which needs fewer than the depth does.
_SAMPLE_EXAMPLES = 256
_MOST_SAMPLE_BATCHES = 4
# The arms are evaluated by the diagnosis, and the trunk not at all.
_UNMEASURED = {"eval.every": 10**9, "eval.schedule": "regular", "eval.new_every": None, "probe": {}}


class RunSwitch(Switch):
    """One switch of a run. `train_trunk` trains the run up to it.

    Args:
        compose: Returns the run's config with some more overrides.
        task: The task that begins at the switch, from 1. By default the first that can.
    """

    def __init__(self, compose: Compose, task: int | None) -> None:
        self._compose = compose
        job = Job(self._config())
        self._trunk = TrainState(job.prepare(), resumable=False)
        experiment = self._trunk.experiment
        self._phase = phase = _phase_of(experiment.phases, task, job.settings.branch.task)
        self._tasks = experiment.tasks[: phase.task + 1]
        settings = phase.settings
        self.name = f"{Job(self._compose(())).folder.name}_task{phase.task + 1}"
        self.score = experiment.tasks[0].test.objective.score
        self.device = experiment.device
        self.most_steps = phase.length

        seed = job.settings.seed
        *old, new = (experiment.schedule.images(seed, 0, t) for t in range(phase.task + 1))
        self._picks = [*old, new[:: math.ceil(len(new) / _NEW_TEST_EXAMPLES)]]
        self.test_sizes = [sum(map(len, old)), len(self._picks[-1])]

        before = experiment.phases[phase.task - 1]
        self.was_training = phase.start > 0
        self._last_share = _rate_share(before, phase.start - 1) if self.was_training else 0.0
        shares = [_rate_share(phase, step) for step in range(phase.start, phase.stop)]
        self._rate_rises = _rate(phase) * max(shares) > 1.01 * _rate(before) * self._last_share
        is_same = settings.optimizer.target == before.settings.optimizer.target
        self.keeps_state = self.was_training and is_same and settings.switch != "reset"
        self.restarts = self._rate_rises or not self.keeps_state or settings.switch != "keep"
        self.steps = STEPS + max(int(np.argmax(shares)), settings.scenario.ramp)

        parts = experiment.branch or experiment.parts
        self._rehearses = parts.method.rehearses
        self.replays = self._rehearses and type(parts.method).loss is Method.loss

    def train_trunk(self) -> None:
        start = self._phase.start
        with tqdm(total=start, desc="to the switch", disable=None, leave=False) as bar:
            self._trunk.train(start, lambda step: bar.update())

    def _config(self, overrides: Sequence[str] = ()) -> dict[str, Any]:
        return _changed(self._compose(tuple(overrides)), _UNMEASURED)

    @contextmanager
    def trial(self, arm: Arm, order: int) -> Iterator[Trial]:
        config = self._config((arm.remedy and arm.remedy.settings) or ())
        config["branch"] = _changed(config["branch"], self._branch_of(arm, order))
        try:
            fork = self._trunk.fork(Job(config).settings)
        except CannotResume as problem:
            raise InputError(f"The run cannot be forked at the switch: {problem}.") from problem
        experiment = fork.experiment
        phase = experiment.phases[-1]
        if arm.stretch > 1:  # The schedule may have begun before the switch.
            schedule = self._phase.schedule
            start = phase.start - arm.stretch * (phase.start - schedule.start)
            stretched = range(start, start + arm.stretch * len(schedule))
            experiment.phases[-1] = replace(phase, schedule=stretched)

        parts = experiment.branch
        assert parts
        rate_share = self._last_share if self._rate_rises and not arm.restart else 1.0
        parts.hooks = {**parts.hooks, "diagnosis": _AtTheSwitch(arm, rate_share, parts.method)}
        threads = hardware.torch_settings(experiment.training_threads, self.device)
        with threads, seeded(order, [self.device]):
            yield Trial(fork.update, experiment.evaluator, lambda: experiment.updater.optimizer)

    def _branch_of(self, arm: Arm, order: int) -> dict[str, Any]:
        """Return the keys below `branch` that make an arm. `_AtTheSwitch` does the rest."""
        settings = self._phase.settings
        length = arm.stretch * self.most_steps
        keys: dict[str, Any] = {"task": self._phase.task + 1, "seed": order, "steps": length}
        if not arm.new_data:
            keys["scenario.control"] = True
        if self.restarts and not arm.restart:
            keys |= {"switch": "keep", "optimizer": {"lr": None}}
            if self._rate_rises:
                keys |= {"schedule.warmup": 0, "schedule.decay": "none"}
        if arm.stretch > 1:
            keys["scenario.steps_per_task"] = arm.stretch * len(self._phase.schedule)
            keys["scenario.epochs"] = None
            keys["schedule.warmup"] = arm.stretch * settings.schedule.warmup
            keys["scenario.ramp"] = arm.stretch * settings.scenario.ramp
            for name, mitigation in settings.mitigation.items():
                if mitigation.is_builtin and "steps" in mitigation.arguments:
                    keys[f"mitigation.{name}.steps"] = arm.stretch * mitigation.arguments["steps"]
        model = self._trunk.experiment.model
        if arm.old_factor > 1 and not (batch_norms(model) or linear_layers(model)):
            keys["accumulate"] = settings.accumulate * arm.old_factor  # For the memory's sake.
        return keys

    def scores(self, model: nn.Module) -> tuple[float, float]:
        # The trunk's engine has the real test sets, where a control's repeats the old one.
        *old, new = self._trunk.experiment.engine.evaluate(model, self._picks)
        return float(np.mean([evaluation.value for evaluation in old])), new.value

    def sample(self, task: Literal["old", "new"], order: int) -> list[Any]:
        tasks = self._tasks[:-1] if task == "old" else self._tasks[-1:]
        sources = [task.train for task in tasks]
        sizes = list(map(len, sources))
        size = math.ceil(self._phase.batch_size / self._phase.settings.accumulate)
        count = min(math.ceil(_SAMPLE_EXAMPLES / size), _MOST_SAMPLE_BATCHES)
        rows = generator(order, Stream.PROBE).integers(sum(sizes), size=(count, size))
        return [Batch.of(sources, by_task(np.sort(picks), sizes)) for picks in rows]

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        return batch.objective.loss(model, batch).mean()

    def remedy(self, kind: str, optimizer: Any, divisor: int, steps: int) -> Remedy:
        settings = self._phase.settings
        if kind == "keep_state" and (self._rate_rises or settings.switch == "keep"):
            kind = "lower_rate"
        if kind == "ramp" and not self._rehearses:
            kind = "replay"
        *old_sizes, new_size = (len(task.train) for task in self._tasks)
        has_buffer = "buffer" in settings.method.arguments
        if kind == "more_old" and not has_buffer and 2 * sum(old_sizes) < new_size:
            kind = "replay"  # Larger batches of the joint data would be no more balanced.
        return remedies.as_settings(kind, optimizer, divisor, steps, settings, self._phase.task + 1)


class _AtTheSwitch(Hook):
    """Make an arm's changes that are no settings, once the optimizer has switched."""

    def __init__(self, arm: Arm, rate_share: float, method: Method) -> None:
        self._arm = arm
        self._rate_share = rate_share
        self._method = method

    def on_task_start(self, context: HookContext) -> None:
        arm = self._arm
        for leaf in leaves(context.optimizer):
            for group in leaf.param_groups:
                if group.get("lr") is None:
                    raise InputError("A diagnosis needs an optimizer with a learning rate.")
                group["lr"] *= self._rate_share
                group.update(arm.change_group(group))
        arm.change_state(context.model, context.optimizer)
        if arm.old_factor > 1:
            has_norms = bool(batch_norms(context.model))
            enlarged = partial(_with_more_old, self._method.batches, arm.old_factor, has_norms)
            vars(self._method)["batches"] = enlarged


def _with_more_old(
    batches: Callable[..., Iterator[Batch]],
    factor: int,
    keeps_mixture: bool,
    tasks: Sequence[Source],
    size: int,
    rng: np.random.Generator,
) -> Iterator[Batch]:
    """Replace each batch's old examples by many more, from all old training data.

    With `keeps_mixture` the new examples are repeated, so that batch norm sees their usual share.
    """
    own_rng = np.random.default_rng(copy.deepcopy(rng).integers(2**63))
    old_sizes = list(map(len, tasks[:-1]))
    for batch in batches(tasks, size, rng):
        old_count = sum(batch.sizes[:-1])
        new_count = batch.sizes[-1]
        if not new_count:  # A ramp has not begun.
            yield batch
            continue
        if batch.weights is None:
            count = max(old_count, new_count)
            weights = torch.ones(len(batch.labels), device=batch.labels.device)
            weights /= count + new_count
            old_share = count * weights[0]
        else:
            count = old_count
            weights = batch.weights
            old_share = weights[:old_count].sum()
        multiple = max(math.ceil(factor * old_count / max(count, 1)), 1)
        repeats = multiple if keeps_mixture else 1
        rows = by_task(np.sort(own_rng.integers(sum(old_sizes), size=multiple * count)), old_sizes)
        old = Batch.of(tasks, [*rows, rows[0][:0]])
        new_rows = np.tile(old_count + np.arange(new_count), repeats)
        new = batch.select(new_rows)
        old_weights = (old_share / len(old.labels)).expand(len(old.labels))
        outputs = [part.outputs for part in (old, new) if part.outputs is not None]
        yield replace(
            batch,
            inputs=tree_map(lambda *parts: torch.cat(parts), old.inputs, new.inputs),
            labels=torch.cat([old.labels, new.labels]),
            outputs=torch.cat(outputs) if outputs else None,
            weights=torch.cat([old_weights, weights[new_rows] / repeats]),
            sizes=(*old.sizes[:-1], len(new_rows)),
        )


def _phase_of(phases: Sequence[Phase], task: int | None, branch_task: int | None) -> Phase:
    choices = [phase.task + 1 for phase in phases[1:] if phase.length]
    if branch_task and task not in (None, branch_task):
        raise InputError(f"With branch.task={branch_task}, only that task can be diagnosed.")
    if not choices:
        raise InputError("The run has one task, and so no switch to diagnose.")
    task = task or branch_task or choices[0]
    if task not in choices:
        raise InputError(f"--task must be from {choices[0]} to {choices[-1]}, not {task}.")
    return phases[task - 1]


def _rate(phase: Phase) -> float:
    return phase.settings.optimizer.arguments.get("lr") or 1.0


def _rate_share(phase: Phase, step: int) -> float:
    """Return the schedule's share of the rate in the update after `step`."""
    return rate(phase.update, step - phase.schedule.start, len(phase.schedule))


def _changed(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a config, with other values for these dotted keys."""
    changed = copy.deepcopy(dict(config))
    for key, value in changes.items():
        *groups, name = key.split(".")
        section = changed
        for group in groups:
            section = section.setdefault(group, {})
        section[name] = value
    return changed
