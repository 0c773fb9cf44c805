"""Mitigations in our own trainer: split a method's batch and loss for the driver."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor, nn

from stability_gap.data.batches import Batch, Source
from stability_gap.errors import InputError
from stability_gap.methods.base import Method, by_task
from stability_gap.methods.gradients import current_gradient, parts
from stability_gap.mitigations.base import Mitigation, MitigationContext, overrides
from stability_gap.mitigations.driver import Driver, GradientParts, Part, name_of
from stability_gap.models.normalising import Normalise
from stability_gap.objectives.base import Inputs
from stability_gap.utils.isolation import (
    deep_copy,
    eval_mode,
    get_rng_state,
    isolated,
    preserve_rng_state,
    set_rng_state,
    with_copies,
)
from stability_gap.utils.streams import Stream, generator

# Layers whose outputs for an example do not depend on the batch that it is in.
_PER_EXAMPLE = (nn.Sequential, nn.Flatten, nn.Linear, nn.Conv2d, nn.ReLU, nn.MaxPool2d, Normalise)


class RunMitigations:
    """The mitigations of one run. Making it refuses those that do not fit the run.

    Args:
        driver: Applies the mitigations.
        model: The model in training.
        method: The run's method.
        tasks: All training sets.
        seed: The run's seed.
    """

    def __init__(
        self, driver: Driver, model: nn.Module, method: Method, tasks: Sequence[Source], seed: int
    ) -> None:
        self.driver = driver
        self._model = model
        self._method = method
        self._tasks = tasks
        self._seed = seed
        self._devices = {parameter.device for parameter in model.parameters()}
        with preserve_rng_state(self._devices):
            _check_fit(driver, model, method, tasks)
        self.enter_task(1)

    def enter_task(self, task: int, start: int = 0) -> None:
        """Go on in `task`, counted from 1, which begins after `start` updates of the run."""
        self._task = task
        self._start = start
        self._lacks_old_examples = False  # Whether none has been in any batch of the task.

    def end_task(self) -> None:
        if self._lacks_old_examples:
            raise self._no_old_examples_error(f"no batch of task {self._task} had any")

    def backward(
        self, training_model: Callable[[], nn.Module], batch: Batch, step: int
    ) -> Callable[[], Tensor]:
        """Begin the task's update after `step`, and return what fills the gradients for it.

        `training_model` gives the model as the method is to call it. The result returns the loss.
        """
        self._check_batch(batch, step)
        old_inputs = partial(self._old_inputs, step)
        tasks = self._tasks[: self._task]
        context = self.driver.start_update(self._task, step, old_inputs, tasks, self._start)
        self._context = context
        batch = self.driver.batch(batch, context)
        # The sparse pass would skip the layers' hooks, also any that have just been added.
        network = self._model if self.driver.acts_at("loss") else training_model()

        def one_pass() -> Tensor:
            nonlocal context
            loss = self._fill_gradients(network, batch, context)
            self.driver.edit_gradients(context)
            context = replace(context, is_first_pass=False)
            return loss

        return one_pass

    def end_update(self) -> None:
        """End the update that `backward` has begun, once the optimizer has taken its step."""
        self.driver.end_update(self._context)

    def readout(self, model: nn.Module) -> None:
        with preserve_rng_state(self._devices):
            self.driver.readout(model, self._readout_examples)

    def old_examples(self, key: Sequence[int], count: int, among: Container[int]) -> Batch | None:
        """Draw up to `count` of the old examples that the method has at hand, or None without any.

        They are from the tasks `among`, counted from 0, and are fixed by the task and `key`.
        """
        tasks, rows = self._method.available_rows(self._tasks[: self._task])
        first = self._task - len(rows)  # A method's pool may lack the earliest tasks.
        sizes = [len(own) if task in among else 0 for task, own in enumerate(rows[:-1], first)]
        if not sum(sizes):
            return None
        rng = generator(self._seed, Stream.MITIGATION, self._task, *key)
        picks = np.sort(rng.choice(sum(sizes), min(count, sum(sizes)), replace=False))
        chosen = [own[pick] for own, pick in zip(rows, by_task(picks, sizes), strict=False)]
        return Batch.of(tasks, [*chosen, rows[-1][:0]])

    def _check_batch(self, batch: Batch, step: int) -> None:
        if self._method.rehearses and sum(batch.sizes) != len(batch.labels):
            raise InputError("A method that rehearses must make its batches with Batch.of.")
        if self._task == 1 or not any(map(_splits_batches, self.driver.mitigations)):
            return
        if len(batch.sizes) < 2:
            raise self._no_old_examples_error(f"a batch of task {self._task} names no old task")
        none_before = step == 0 or self._lacks_old_examples
        self._lacks_old_examples = none_before and not any(batch.sizes[:-1])

    def _no_old_examples_error(self, finding: str) -> InputError:
        names = " and ".join(name_of(m) for m in self.driver.mitigations if _needs_old_examples(m))
        return InputError(
            f"{type(self._method).__name__} must give old examples for {names}, but {finding}. "
            "Make each batch with Batch.of(tasks, rows), from all tasks so far."
        )

    def _fill_gradients(
        self, network: nn.Module, batch: Batch, context: MitigationContext
    ) -> Tensor:
        driver = self.driver
        if self._method.rehearses and len(batch.sizes) > 1 and driver.combines(context):
            loss, gradients = self._gradient_parts(network, batch, context)
            driver.set_gradients(gradients, context)
            return loss
        if driver.acts_at("loss"):
            loss = torch.zeros(())
            for part_loss in self._losses(network, batch, 1.0, context):
                part_loss.backward()
                loss = loss + part_loss.detach()
        else:
            loss = self._method.backward(network, batch)
        if driver.acts_at("transform"):
            gradient, used = current_gradient(self._model)
            driver.set_gradients(GradientParts([Part(1.0, gradient)], used), context)
        return loss

    def _gradient_parts(
        self, network: nn.Module, batch: Batch, context: MitigationContext
    ) -> tuple[Tensor, GradientParts]:
        """Return the loss, and the gradients of its old and its new examples' parts.

        Batch norm, dropout or a penalty can tie the examples together. Each part then takes the
        same pass over the whole batch, and gets its share of any penalty.
        """
        loss = torch.zeros(())
        gradients = GradientParts()
        rewind = None if self._is_separable() else _rewinder(self._model)
        for rows in _rows_of_parts(batch, self.driver.needs_each_old_task):
            share = _share_of(batch, rows)
            losses: Iterator[Tensor]
            if rows.start == rows.stop:
                losses = iter(())
            elif rewind:
                rewind()
                whole = self._losses(network, _focused_on(batch, rows), 1.0, context)
                losses = map(partial(torch.mul, other=share / _share_of(batch)), whole)
            else:
                losses = self._losses(network, _cut_to(batch, rows), share, context)
            loss = loss + gradients.append(self._model, share, losses)
        return loss, gradients

    def _is_separable(self) -> bool:
        """Say whether the loss is known to be a sum of one term per example."""
        on_loss = (m for m in self.driver.mitigations if overrides(m, "loss"))
        return (
            type(self._method).loss is Method.loss
            and all(mitigation.loss_is_per_example for mitigation in on_loss)
            and all(type(module) in _PER_EXAMPLE for module in self._model.modules())
        )

    def _losses(
        self, network: nn.Module, batch: Batch, share: float, context: MitigationContext
    ) -> Iterator[Tensor]:
        """Yield a loss per pass under `accumulate`. They add up to `share` times the batch's."""

        def compute(part: Batch, factor: float) -> Tensor:
            return factor * self._method.loss(network, part)

        for part_share, part in parts(batch):
            factor = share * part_share
            in_part = replace(context, batch=part, method=self._method)
            yield self.driver.loss(partial(compute, part, factor), in_part, factor)

    def _old_inputs(self, step: int, count: int) -> Inputs:
        batch = self.old_examples([step], count, range(self._task - 1))
        if batch is None:
            raise self._no_old_examples_error("its pool has none")
        return batch.inputs

    def _readout_examples(self, count: int) -> Batch:
        """Draw up to `count` examples of each task. A switch keeps an old task's, if it can."""
        tasks, rows = self._method.available_rows(self._tasks[: self._task])
        chosen = []
        for task, own in enumerate(rows, self._task - len(rows) + 1):
            rng = generator(self._seed, Stream.MITIGATION, task)
            chosen.append(rng.choice(own, min(count, len(own)), replace=False))
        return Batch.of(tasks, chosen)


def _rows_of_parts(batch: Batch, each_old_task: bool) -> list[slice]:
    """Return the rows of the old examples, in one or per task, and last those of the new ones."""
    sizes = batch.sizes if each_old_task else (sum(batch.sizes[:-1]), batch.sizes[-1])
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def _share_of(batch: Batch, rows: slice = slice(None)) -> float:
    """Return the weight that these examples have in the loss."""
    if batch.weights is None:
        return len(batch.labels[rows]) / len(batch.labels)
    return float(batch.weights[rows].sum())


def _cut_to(batch: Batch, rows: slice) -> Batch:
    """Return these examples alone, with weights that add up to 1."""
    part = batch.select(rows)
    if part.weights is None:
        return part
    return replace(part, weights=part.weights / (_share_of(batch, rows) or 1))


def _focused_on(batch: Batch, rows: slice) -> Batch:
    """Return the whole batch, with all of its weight on these examples."""
    part = _cut_to(batch, rows)
    weights = torch.zeros(len(batch.labels), device=batch.labels.device)
    weights[rows] = 1 / len(part.labels) if part.weights is None else part.weights
    return replace(batch, weights=_share_of(batch) * weights)


def _rewinder(model: nn.Module) -> Callable[[], None]:
    """Return what brings back the present buffers and random states, for a pass to be repeated."""
    rng = get_rng_state(parameter.device for parameter in model.parameters())
    kept = [buffer.clone() for buffer in model.buffers()]

    @torch.no_grad()
    def rewind() -> None:
        set_rng_state(rng)
        for buffer, values in zip(model.buffers(), kept, strict=True):
            buffer.copy_(values)

    return rewind


def _needs_old_examples(mitigation: Mitigation) -> bool:
    return mitigation.needs_old_examples or overrides(mitigation, "combine")


def _splits_batches(mitigation: Mitigation) -> bool:
    """Say whether a mitigation may treat a batch's old and new examples differently."""
    return _needs_old_examples(mitigation) and overrides(mitigation, "batch", "combine")


def _check_fit(driver: Driver, model: nn.Module, method: Method, tasks: Sequence[Source]) -> None:
    method_name = type(method).__name__
    for mitigation in driver.mitigations:
        try:
            if _needs_old_examples(mitigation) and not method.rehearses:
                raise InputError(
                    f"It needs old examples in each batch, which {method_name} does not give. "
                    "Use method=joint or method=replay."
                )
            has_own_backward = type(method).backward is not Method.backward
            if has_own_backward and overrides(mitigation, "loss", "combine"):
                raise InputError(f"It needs a loss, and {method_name} makes its own gradient.")
            if _splits_batches(mitigation) and not _uses_weights(method, model, tasks[0]):
                raise InputError(f"It needs {method_name}.loss to build on batch.loss(logits).")
            with (
                isolated(model, with_copies(model.parameters())),
                eval_mode(model),
                torch.enable_grad(),
            ):
                mitigation.check(model, method, tasks)
        except InputError as error:
            raise InputError(f"{name_of(mitigation)} does not fit this run. {error}") from None


def _uses_weights(method: Method, model: nn.Module, task: Source) -> bool:
    """Say whether a method's loss follows `Batch.weights`, as `Batch.loss` does."""
    if type(method).loss is Method.loss:
        return True
    batch = Batch.of([task], [np.arange(2) % len(task)])
    weights = torch.full((2,), 0.5, device=batch.labels.device, requires_grad=True)
    batch = replace(batch, weights=weights)
    with isolated(model, with_copies(model.parameters())), eval_mode(model), torch.enable_grad():
        loss = deep_copy(method, {}).loss(model, batch)
        return torch.autograd.grad(loss, weights, allow_unused=True)[0] is not None
