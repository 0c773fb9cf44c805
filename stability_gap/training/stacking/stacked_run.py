"""Train a stack. Each seed gets the weights, batches and test images of its single run.

The host sends the rows of many steps at once, and reads nothing back before the end. Nothing that
holds a CUDA graph may be in a reference cycle: a graph that the garbage collector frees during
the next stack's capture breaks that capture.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, repeat
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from stability_gap.data.examples import Examples, Rows, as_inputs
from stability_gap.evaluation.reference import BATCH
from stability_gap.methods.base import epochs
from stability_gap.objectives.classification import mask_logits
from stability_gap.optimizers.updater import Updater
from stability_gap.runs.record import Record
from stability_gap.training.build import Experiment
from stability_gap.training.phases import Phase
from stability_gap.training.result import TrainingResult, collect_result
from stability_gap.training.stacking import rules
from stability_gap.training.stacking.stack import Graphed, Pool, Stack
from stability_gap.utils import hardware
from stability_gap.utils.streams import Stream, generator

_UPLOAD = 2_000_000  # Rows per transfer.


def train_stack(runs: Sequence[Experiment]) -> list[TrainingResult]:
    """Train runs that differ only in their seeds, and that `rules` has let pass."""
    first = runs[0]
    with hardware.torch_settings(first.threads, first.device):
        stack = Stack([run.model for run in runs])
        evaluator = StackEvaluator(stack, runs)
        losses = torch.zeros(first.bounds[-1], len(runs), device=first.device)
        learner = StackLearner(stack, runs)
        evaluator.evaluate(0)
        for phase in first.phases:
            learner.start_task(phase)
            for step in range(phase.start, phase.stop):
                losses[step] = learner.update(phase, step)
                evaluator.evaluate(step + 1)
            learner.end_task()
        stack.copy_into([run.model for run in runs])
        scores = map(first.schedule.accuracies, evaluator.correct)
        results = list(map(collect_result, runs, losses.T, scores))
    how = Record(engine="stacked", fallback=None, training_threads=first.threads, stacked=len(runs))
    for result in results:
        result.record.update(how)
    return results


class StackLearner:
    def __init__(self, stack: Stack, runs: Sequence[Experiment]) -> None:
        self._stack = stack
        self._first = runs[0]
        self._seeds = [run.settings.seed for run in runs]
        self._config, self._graphed = rules.update_config_for(runs[0])
        self._updater = Updater(stack, self._config)

    def start_task(self, phase: Phase) -> None:
        first = self._first
        if phase.task:
            self._updater.switch(self._config)
        seen = [task.train for task in first.tasks[: phase.task + 1]]
        pool = Pool(cast(Sequence[Examples], first.method.pool(seen)))
        rngs = [generator(seed, Stream.DATA_ORDER, phase.task + 1) for seed in self._seeds]
        rows = zip(*(epochs(len(pool.labels), phase.batch_size, r) for r in rngs), strict=True)
        size = phase.batch_size * len(rngs)
        self._rows = _upload(islice(rows, phase.length), size, first.device)
        self._update = partial(_update, self._stack, self._updater, pool, phase)
        # Only a steady learning rate is graphed, so the count of updates does not matter there.
        self._graph = Graphed(partial(self._update, 0)) if self._graphed else None

    def update(self, phase: Phase, step: int) -> Tensor:
        rows = next(self._rows)
        return self._graph(rows) if self._graph else self._update(step - phase.start, rows)

    def end_task(self) -> None:
        self._graph = None


class StackEvaluator:
    """`correct` holds the right answers [seeds, evaluated steps, tasks]."""

    def __init__(self, stack: Stack, runs: Sequence[Experiment]) -> None:
        self._stack = stack
        self._first = runs[0]
        self._schedule = runs[0].schedule
        self._seeds = [run.settings.seed for run in runs]
        self._started: list[tuple[Callable[[Tensor], Tensor], Iterator[Tensor]]] = []
        shape = len(runs), len(self._schedule.steps), len(runs[0].tasks)
        self.correct = torch.full(shape, -1, device=runs[0].device)

    def evaluate(self, step: int) -> None:
        if (row := self._schedule.rows.get(step)) is None:
            return
        for task in self._schedule.tasks_at(step):
            if task == len(self._started):
                self._started.append(self._start(task))
            count, picks = self._started[task]
            self.correct[:, row, task] = count(next(picks))

    def _start(self, task: int) -> tuple[Callable[[Tensor], Tensor], Iterator[Tensor]]:
        """Return what counts a task's right answers, and its images for each evaluated step."""
        schedule = self._schedule
        seeds = self._seeds
        device = self._first.device
        steps = (step for step in schedule.rows if task in schedule.tasks_at(step))
        drawn = ([schedule.images(seed, step, task) for seed in seeds] for step in steps)
        size = schedule.samples[task] * len(seeds)
        if schedule.config.resample and schedule.samples[task] < schedule.sizes[task]:
            picks = _upload(drawn, size, device)
        else:
            picks = repeat(next(_upload(islice(drawn, 1), size, device)))
        count = partial(_count_correct, self._stack, self._first.engine.test(task))
        return Graphed(count) if device.type == "cuda" else count, picks


def _upload(rows: Iterator[Sequence[Rows]], size: int, device: torch.device) -> Iterator[Tensor]:
    """Yield each item, of `size` rows in all, as [seeds, rows] on the device."""
    while part := list(islice(rows, max(1, _UPLOAD // size))):
        yield from torch.from_numpy(np.array(part)).to(device)


def _update(
    stack: Stack, updater: Updater, pool: Pool, phase: Phase, done: int, rows: Tensor
) -> Tensor:
    def backward() -> Tensor:
        batch = pool.batch(rows)
        logits = batch.allowed(stack(batch.inputs)).flatten(0, 1)
        each = cross_entropy(logits, batch.labels.flatten(), reduction="none")
        losses = each.view_as(rows).mean(1)
        losses.sum().backward()
        if phase.update.clip:
            stack.clip(phase.update.clip)
        return losses

    return updater.update(backward, done, phase.length)


@torch.no_grad()
def _count_correct(stack: Stack, test: Examples, picks: Tensor) -> Tensor:
    right = []
    for rows in picks.split(BATCH, 1):
        inputs = as_inputs(test.pixels[rows]).unflatten(2, test.shape)
        guesses = mask_logits(stack(inputs, training=False), test.outputs).argmax(-1)
        right.append((guesses == test.labels[rows]).sum(1))
    return torch.stack(right).sum(0)
