"""`stability_gap.diagnose`: the arms of a diagnosis with a user's own model, optimizer and data."""

import itertools
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stability_gap.diagnosis import remedies
from stability_gap.diagnosis.arms import RATE_0, STEPS, Arm, Remedy, Switch, Trial
from stability_gap.diagnosis.engine import ORDERS, Diagnosis, check_options, diagnose_switch
from stability_gap.diagnosis.optimization import LOOK_AHEAD, Optimization
from stability_gap.diagnosis.training_data import joined, read_training_data
from stability_gap.errors import InputError
from stability_gap.evaluation.batch_engine import BatchEngine, device_of
from stability_gap.evaluation.batches import TestBatch, with_class_numbers
from stability_gap.evaluation.evaluator import Evaluator
from stability_gap.evaluation.predictions import Forward, predict, unwrapped
from stability_gap.evaluation.scoring import checked_score
from stability_gap.evaluation.testset import Batching, TestSet, TestSetReader
from stability_gap.metrics.scores import ACCURACY, LOSS, Score
from stability_gap.utils.checks import check_int
from stability_gap.utils.isolation import (
    isolated,
    seeded,
    swapped,
    with_copies,
)
from stability_gap.utils.streams import Stream, generator

Loss = Callable[[Tensor, Tensor], Tensor]
Part = tuple[TestBatch, int]  # Examples, with their task for `forward`.
_SETTLING = 20  # Updates at rate 0 that give a fresh optimizer the old data's state.
_SAMPLE_BATCHES = 4


def diagnose(
    model: nn.Module,
    optimizer: Optimizer,
    *,
    old_train: Any,
    old_test: Any,
    new_train: Any,
    new_test: Any,
    loss: Loss | None = None,
    score: Any = None,
    scheduler: LRScheduler | None = None,
    batch_size: tuple[int, int] | None = None,
    lr_before: float | None = None,
    clip: float | None = None,
    forward: Forward | None = None,
    steps: int | None = None,
    orders: int = ORDERS,
    samples: int | None = 1000,
    tolerance: float | None = None,
    output_dir: str | os.PathLike[str] | None = "outputs",
    progress: bool = True,
) -> Diagnosis:
    """Name the cause of the gap that new data would make in a model, and try a remedy.

    Call it at the switch, before the first update on the new data. The model, the optimizer, the
    scheduler and the global random states are afterwards as they were.

    Args:
        model: The model after its training on the old data. In eval mode, it is trained in train
            mode. To keep layers frozen, call `model.train()` and then their `eval()`.
        optimizer: The one that will train it on, with its state if it has one. Its step hooks
            run in every arm.
        old_train: A data loader, a dataset, a pair `(inputs, labels)` or a dict of tensors.
        old_test: Likewise. The gap is measured on these data.
        new_train: Likewise. Each update takes a batch of these, and one of the old data.
        new_test: Likewise. These show the progress on the new task.
        loss: `loss(outputs, labels)`. By default the cross-entropy, of classes or of tokens.
        score: As for `Recorder`. By default the accuracy if each example has one class, and else
            the loss.
        scheduler: One of torch's that steps after each update, and not after each epoch.
        batch_size: The numbers of old and of new examples in an update, such as `(0, 64)` for
            training without replay. By default those of the loaders, or else 32 of each.
        lr_before: The rate of the last update on the old data. By default the present one, or 0
            for a fresh optimizer, which has never trained the model.
        clip: The greatest norm of a gradient.
        forward: `forward(model, inputs, task)` returns the output, with task 0 for old data and 1
            for new ones, which then take a pass each. By default both share one pass.
        steps: The length of an arm. By default 50, after the scheduler's warm-up.
        orders: The number of data orders, which the intervals come from.
        samples: The size of a fixed subset of each test set, or None for all of it.
        tolerance: The gap that `none` must rule out: by default 3 points, or 5% of another score.
        output_dir: The finding and its arms get a new folder in it. None stores nothing.
        progress: Whether to say the cost beforehand, and to show a progress bar.

    Returns:
        The finding: its `cause`, its `record` of plain values, and its `folder`. Print it.

    Raises:
        InputError: If an argument or the model's output cannot be used.

    Example:
        finding = stability_gap.diagnose(
            model, optimizer, old_train=a, old_test=a_test, new_train=b, new_test=b_test
        )
        print(finding)
    """
    check_options(steps, orders, tolerance)
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    if loss is not None and not callable(loss):
        raise InputError(f"loss must be a function of the outputs and the labels, not {loss!r}.")
    data = {
        "old_train": old_train,
        "old_test": old_test,
        "new_train": new_train,
        "new_test": new_test,
    }
    with seeded(0, {weight.device for weight in model.parameters()}):
        optimization = Optimization(unwrapped(model), optimizer, scheduler, lr_before, clip)
        switch = ModelSwitch(optimization, data, loss, score, forward, batch_size, samples)
        folder = None if output_dir is None else Path(output_dir).expanduser().absolute()
        return diagnose_switch(switch, folder, steps, orders, tolerance, progress)


class ModelSwitch(Switch):
    """The switch from a user's old data to a mixture of old and new ones."""

    def __init__(
        self,
        optimization: Optimization,
        data: dict[str, Any],
        loss: Loss | None,
        score: Any,
        forward: Forward | None,
        batch_size: tuple[int, int] | None,
        samples: int | None,
    ) -> None:
        self._optimization = optimization
        self._loss = loss
        self._joins_tasks = forward is None
        model = optimization.model
        self.name = type(model).__name__
        self.device = device_of(model) or torch.device("cpu")

        samples = None if samples is None else check_int("samples", samples, 1)
        reader = TestSetReader(samples, None, Batching(), {self.device})
        read_test = partial(reader.read, task=0, rng=generator(0, Stream.EVALUATION))
        self._tests = [_read(read_test, data, key) for key in ("old_test", "new_test")]
        self._old = _read(read_training_data, data, "old_train")
        self._new = _read(read_training_data, data, "new_train")
        own_sizes = (self._old.batch_size, self._new.batch_size)
        self._sizes = own_sizes if batch_size is None else _checked_sizes(batch_size)
        self.test_sizes = [test.size for test in self._tests]
        self.replays = self._sizes[0] > 0

        if score is None:
            score = _default_score(self._tests[0].batches[0], loss)
        self.score = checked_score(score)
        if not self.score.function:
            self._tests = [TestSet(list(map(with_class_numbers, t.batches))) for t in self._tests]
        self._engine = BatchEngine(partial(predict, forward), self.score)
        self._training_engine = BatchEngine(partial(predict, forward), self.score)

        rates = optimization.rates
        self.most_steps = len(rates) if 1 < len(rates) < LOOK_AHEAD else sys.maxsize
        total_rates = rates.sum(axis=1)
        warms_up = total_rates[:STEPS].max() > total_rates[0]
        self.steps = STEPS + (int(total_rates.argmax()) if warms_up else 0)
        self.keeps_state = not optimization.is_fresh
        self.was_training = bool(optimization.rates_before.any())
        rises = (rates[: self.steps] > 1.01 * optimization.rates_before).any()
        self.restarts = optimization.is_fresh or bool(rises)

    @contextmanager
    def trial(self, arm: Arm, order: int) -> Iterator[Trial]:
        optimization = self._optimization
        model = optimization.model
        with optimization.borrowed(), seeded(order, [self.device]):
            if optimization.is_fresh and self.was_training and not arm.restart:
                self._settle(order)
            arm.change_state(model, optimization.optimizer)
            names = {"torch": torch, "model": model, "optimizer": optimization.optimizer}
            if arm.remedy and arm.remedy.code:
                exec(arm.remedy.code, names)  # One of the fixed texts of remedies.py.
            updates = self._updates(arm, order, names.get("batch_sizes", lambda step: self._sizes))
            evaluator = Evaluator(
                model, self._engine, optimization.evaluated_weights, undo_hooks=False
            )
            yield Trial(partial(next, updates), evaluator, lambda: optimization.optimizer)

    def _settle(self, order: int) -> None:
        """Give a fresh optimizer the state that it would have had from the old data."""
        rng = generator(order, Stream.METHOD)
        with isolated(self._optimization.model, undo_hooks=False):
            for _ in range(_SETTLING):
                part = (self._old.draw(sum(self._sizes), rng), 0)
                self._optimization.step(RATE_0, partial(self._backward, [[part]]))

    def _updates(self, arm: Arm, order: int, batch_sizes: Any) -> Iterator[None]:
        old_rng, new_rng = generator(order, Stream.DATA_ORDER).spawn(2)
        arriving = self._new if arm.new_data else self._old
        for step in itertools.count():
            old_count, new_count = batch_sizes(step)
            new = [(arriving.draw(new_count, new_rng), int(arm.new_data))] if new_count else []
            mixtures = [new]
            if old_count:  # A larger old batch takes several passes, each with the new examples.
                count = max(old_count, new_count) if arm.old_factor > 1 else old_count
                passes = range(math.ceil(arm.old_factor * old_count / count))
                mixtures = [[(self._old.draw(count, old_rng), 0), *new] for _ in passes]
            self._optimization.step(arm, partial(self._backward, mixtures))
            if self._optimization.scheduler and (step + 1) % arm.stretch == 0:
                with suppress(ValueError):  # OneCycleLR has ended, after the arm's last update.
                    self._optimization.scheduler.step()
            yield

    def _backward(self, mixtures: Sequence[list[Part]]) -> Tensor:
        """Average the gradients of several mixtures. Only the first moves running statistics."""
        model = self._optimization.model
        total = torch.zeros((), device=self.device)
        for number, parts in enumerate(mixtures):
            batches = [batch for batch, _ in parts]
            whole = joined(batches) if self._joins_tasks else None
            with swapped(with_copies(model.buffers() if number else ())):
                for part in parts if whole is None else [(whole, 0)]:
                    share = len(part[0]) / sum(map(len, batches)) / len(mixtures)
                    loss = share * self.loss(model, part)
                    loss.backward()
                    total += loss.detach()
        return total

    def loss(self, model: nn.Module, batch: Part) -> Tensor:
        examples, task = batch
        prediction = self._training_engine.prediction(model, TestSet([examples]), task, examples)
        if prediction.outputs.ndim == 0:  # The model has computed its loss itself.
            return prediction.outputs
        if self._loss:
            counted = prediction.without_ignored()
            return self._loss(counted.outputs, counted.labels).mean()
        if not prediction.has_logits or prediction.labels.is_floating_point():
            raise InputError(
                "The cross-entropy needs logits and class numbers. Pass your own loss, as in "
                "loss=torch.nn.functional.mse_loss."
            )
        return functional.cross_entropy(prediction.outputs.float(), prediction.labels.long())

    def scores(self, model: nn.Module) -> tuple[float, float]:
        old, new = self._engine.evaluate(model, self._tests)
        return old.value, new.value

    def sample(self, task: Literal["old", "new"], order: int) -> list[Any]:
        rng = generator(order, Stream.PROBE)
        data = self._old if task == "old" else self._new
        size = sum(self._sizes)
        return [(data.draw(size, rng), int(task == "new")) for _ in range(_SAMPLE_BATCHES)]

    def remedy(self, kind: str, optimizer: Any, divisor: int, steps: int) -> Remedy:
        is_scheduled = self._optimization.scheduler is not None
        return remedies.as_code(kind, optimizer, divisor, steps, self._sizes, is_scheduled)


def _read(read: Callable[[Any], Any], data: dict[str, Any], key: str) -> Any:
    try:
        return read(data[key])
    except InputError as error:
        raise InputError(f"{key} cannot be used. {error}") from error


def _checked_sizes(sizes: Any) -> tuple[int, int]:
    if not isinstance(sizes, tuple | list) or len(sizes) != 2:
        raise InputError(
            f"batch_size must count the old and the new examples, as (32, 32) does, not {sizes!r}."
        )
    return check_int("batch_size[0]", sizes[0], 0), check_int("batch_size[1]", sizes[1], 1)


def _default_score(batch: TestBatch, loss: Loss | None) -> Score:
    labels = batch.labels
    if not labels.is_floating_point() and labels.numel() == len(labels):
        return ACCURACY
    if loss:
        return Score("test loss", higher_is_better=False, function=loss)
    if labels.is_floating_point():
        raise InputError("The labels are no class numbers. Pass your loss: loss(outputs, labels).")
    return LOSS
