"""The loop for a stack. Each seed gets the weights, batches and test images of its single run.

The host sends the rows of many steps at once, and reads nothing back before the end.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from stability_gap.data.examples import as_inputs, mask_logits
from stability_gap.evaluation.evaluator import as_curves, draw, schedule
from stability_gap.evaluation.reference import BATCH, Rows
from stability_gap.methods.base import epochs
from stability_gap.optimizers.updater import Updater
from stability_gap.training.build import Experiment, Result
from stability_gap.training.stacking.graphs import Graphed
from stability_gap.training.stacking.model import Stack
from stability_gap.training.stacking.pool import Pool
from stability_gap.training.stacking.rules import for_stack
from stability_gap.utils import hardware
from stability_gap.utils.streams import Stream, generator

_UPLOAD = 2_000_000  # Rows per transfer.


def _uploaded(rows: Iterator[Sequence[Rows]], size: int, device: torch.device) -> Iterator[Tensor]:
    """Each item as [seeds, `size`] on the device."""
    while part := list(islice(rows, max(1, _UPLOAD // size))):
        yield from torch.from_numpy(np.array(part)).to(device)


class StackedRuns:
    """`runs` differ only in their seeds, and `rules.obstacle` has let them pass."""

    def __init__(self, runs: Sequence[Experiment]) -> None:
        self._runs, self._first = runs, runs[0]
        self._settings, self._seeds = runs[0].settings, [run.settings.seed for run in runs]
        self._stack = Stack([run.model for run in runs])
        self._training, self._graphed = for_stack(runs[0])
        self._updater = Updater(self._stack, self._training)
        self._steps = schedule(runs[0].bounds, self._settings.evaluation.every).tolist()
        self._rows = {step: row for row, step in enumerate(self._steps)}
        device, self._done = runs[0].device, 0
        self._losses = torch.zeros(len(runs), runs[0].bounds[-1], device=device)
        shape = len(runs), len(self._steps), len(runs[0].tasks)
        self._correct = torch.full(shape, -1, device=device)
        self._judges: list[Callable[[], Tensor]] = []

    def run(self) -> list[Result]:
        hardware.use_threads(self._first.threads)
        for task, phase in enumerate(self._first.phases):
            if task:
                self._updater.switch(self._training)
            self._judges.append(self._judge(task))
            self._evaluate(phase.start, task)
            for step, losses in enumerate(self._updates(task), phase.start + 1):
                self._losses[:, step - 1] = losses
                self._evaluate(step)
        self._stack.copy_into([run.model for run in self._runs])
        return list(map(self._result, self._runs, self._losses, self._correct))

    def _updates(self, task: int) -> Iterator[Tensor]:
        run, phase = self._first, self._first.phases[task]
        pool = Pool(run.method.pool([t.train for t in run.tasks[: task + 1]]))
        orders = (generator(seed, Stream.DATA_ORDER, task + 1) for seed in self._seeds)
        batches = zip(*(epochs(len(pool.labels), phase.batch_size, o) for o in orders), strict=True)

        def update(rows: Tensor) -> Tensor:
            return self._updater.update(
                partial(self._backward, pool, rows), self._done, phase.length
            )

        step = Graphed(update) if self._graphed else update
        size = phase.batch_size * len(self._seeds)
        for self._done, rows in enumerate(
            _uploaded(islice(batches, phase.length), size, run.device)
        ):
            yield step(rows)

    def _backward(self, pool: Pool, rows: Tensor) -> Tensor:
        batch = pool.batch(rows)
        logits = batch.allowed(self._stack(batch.inputs)).flatten(0, 1)
        losses = (
            cross_entropy(logits, batch.labels.flatten(), reduction="none").view_as(rows).mean(1)
        )
        losses.sum().backward()
        if self._settings.training.clip:
            self._stack.clip(self._settings.training.clip)
        return losses

    def _judge(self, task: int) -> Callable[[], Tensor]:
        """Each call counts the seeds' right answers on a task, at its next evaluated step."""
        run, settings, test = self._first, self._settings.evaluation, self._first.engine.test(task)

        @torch.no_grad()
        def count(picks: Tensor) -> Tensor:
            right = []
            for rows in picks.split(BATCH, 1):
                inputs = as_inputs(test.pixels[rows]).unflatten(2, test.shape)
                guesses = mask_logits(self._stack(inputs, training=False), test.outputs).argmax(-1)
                right.append((guesses == test.labels[rows]).sum(1))
            return torch.stack(right).sum(0)

        judge = Graphed(count) if run.device.type == "cuda" else count
        steps = (step for step in self._steps if step >= run.bounds[task])
        drawn = ([draw(s, step, task, len(test), settings) for s in self._seeds] for step in steps)
        samples = min(settings.samples or len(test), len(test))
        picks = _uploaded(drawn, samples * len(self._seeds), run.device)
        if settings.resample and samples < len(test):
            return lambda: judge(next(picks))
        return partial(judge, next(picks).clone())

    def _evaluate(self, step: int, first: int = 0) -> None:
        if (row := self._rows.get(step)) is not None:
            for task, judge in list(enumerate(self._judges))[first:]:
                self._correct[:, row, task] = judge()

    def _result(self, run: Experiment, losses: Tensor, correct: Tensor) -> Result:
        curves = as_curves(correct, run.engine.tests, run.bounds, self._settings.evaluation)
        broke, provenance = run.conclude(losses)
        provenance |= {"engine": "stacked", "fallback": None, "training_threads": run.threads}
        return Result(curves, broke, provenance | {"stacked": len(self._runs)})
