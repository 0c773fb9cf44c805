"""Apply a run's mitigations to its method's batches, losses and gradients."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from stability_gap.data.examples import Examples, Rows
from stability_gap.errors import InputError
from stability_gap.methods.base import Batch, Method, by_task
from stability_gap.methods.gradients import current_gradient, differentiate, set_gradient, trained
from stability_gap.methods.memory import MemoryMethod
from stability_gap.mitigations.base import Mitigation, MitigationContext, overrides
from stability_gap.mitigations.chain import Chain, Part, name_of
from stability_gap.mitigations.splitting import (
    cut_to,
    focused_on,
    rewinder,
    rows_of_parts,
    share_of,
    treats_examples_apart,
)
from stability_gap.models.copying import deep_copy, eval_copy
from stability_gap.utils.isolation import preserve_rng_state
from stability_gap.utils.streams import Stream, generator


class RunMitigations:
    """The mitigations of one run. Making it refuses those that do not fit the run.

    Args:
        chain: The mitigations.
        model: The model in training.
        method: The run's method.
        tasks: All training sets.
        seed: The run's seed.
    """

    def __init__(
        self, chain: Chain, model: nn.Module, method: Method, tasks: Sequence[Examples], seed: int
    ) -> None:
        self.chain, self._model, self._tasks, self._seed = chain, model, tasks, seed
        with preserve_rng_state([tasks[0].labels.device]):
            _check(chain, model, method, tasks)
        self.enter_task(1, method)

    def enter_task(self, task: int, method: Method) -> None:
        """Go on in `task`, counted from 1, once the method has ended the one before."""
        self._task = task
        self._method = method
        self._lacks_old_examples = False  # Whether none has been in any batch of the task.

    def end_task(self) -> None:
        if self._lacks_old_examples:
            raise self._without_old_examples(f"no batch of task {self._task} had any")

    def backward(
        self, training_model: Callable[[], nn.Module], batch: Batch, step: int
    ) -> Callable[[], Tensor]:
        """Begin the task's update after `step`, and return what fills the gradients for it.

        `training_model` gives the model as the method is to call it. The result returns the loss.
        """
        context = MitigationContext(self._model, self._task, step, partial(self._old_inputs, step))
        self._check_batch(batch, step)
        self.chain.start_update(context)
        for mitigation in self.chain.mitigations:
            batch = mitigation.batch(batch, context)
        # The sparse pass would skip the layers' hooks, also any that have just been added.
        network = self._model if self.chain.acts_at("loss") else training_model()

        def one_pass() -> Tensor:
            nonlocal context
            loss = self._fill_gradients(network, batch, context)
            context = replace(context, is_first_pass=False)
            return loss

        return one_pass

    @torch.no_grad()
    def readout(self, copy: nn.Module) -> None:
        with preserve_rng_state([self._tasks[0].labels.device]):
            for mitigation in self.chain.mitigations:
                mitigation.readout(copy, self._examples)

    def _check_batch(self, batch: Batch, step: int) -> None:
        if self._method.rehearses and sum(batch.sizes) != len(batch.labels):
            raise InputError("A method that rehearses must make its batches with Batch.of.")
        if self._task == 1 or not any(map(_splits_batches, self.chain.mitigations)):
            return
        if len(batch.sizes) < 2:
            raise self._without_old_examples(f"a batch of task {self._task} names no old task")
        none_before = step == 0 or self._lacks_old_examples
        self._lacks_old_examples = none_before and not any(batch.sizes[:-1])

    def _without_old_examples(self, finding: str) -> InputError:
        names = " and ".join(name_of(m) for m in self.chain.mitigations if _needs_old_examples(m))
        return InputError(
            f"{type(self._method).__name__} must give old examples for {names}, but {finding}. "
            "Make each batch with Batch.of(tasks, rows), from all tasks so far."
        )

    def _fill_gradients(
        self, network: nn.Module, batch: Batch, context: MitigationContext
    ) -> Tensor:
        chain, model = self.chain, self._model
        if self._method.rehearses and len(batch.sizes) > 1 and chain.combines(context):
            loss, parts, used = self._parts(network, batch, context)
            gradient = chain.combine(parts[:-1], parts[-1], context)
            set_gradient(model, chain.transform(gradient, context), used)
            return loss
        if chain.acts_at("loss"):
            loss = self._loss(network, batch, 1.0, context)
            loss.backward()
        else:
            loss = self._method.backward(network, batch)
        if chain.acts_at("transform"):
            gradient, used = current_gradient(model)
            set_gradient(model, chain.transform(gradient, context), used)
        return loss

    def _parts(
        self, network: nn.Module, batch: Batch, context: MitigationContext
    ) -> tuple[Tensor, list[Part], set[Tensor]]:
        """Return the loss, the parts that add up to its gradient, and the parameters that it uses.

        Batch norm, dropout or a penalty can tie the examples together. Each part then takes the
        same pass over the whole batch, and gets its share of any penalty.
        """
        model, losses, parts = self._model, [], []
        used: set[Tensor] = set()
        rewind = None if self._is_separable() else rewinder(model)
        for rows in rows_of_parts(batch, self.chain.needs_each_old_task):
            share = share_of(batch, rows)
            if rows.start == rows.stop:
                zeros = [torch.zeros_like(parameter).flatten() for parameter in trained(model)]
                parts.append(Part(0.0, torch.cat(zeros)))
                continue
            if rewind:
                rewind()
                whole = self._loss(network, focused_on(batch, rows), 1.0, context)
                losses.append(share / share_of(batch) * whole)
            else:
                losses.append(self._loss(network, cut_to(batch, rows), share, context))
            gradient, used_by_part = differentiate(losses[-1], model)
            parts.append(Part(share, gradient))
            used |= used_by_part
        return torch.stack(losses).sum(), parts, used

    def _is_separable(self) -> bool:
        """Say whether the loss is known to be a sum of one term per example."""
        on_loss = (m for m in self.chain.mitigations if overrides(m, "loss"))
        return (
            type(self._method).loss is Method.loss
            and all(mitigation.loss_is_per_example for mitigation in on_loss)
            and treats_examples_apart(self._model)
        )

    def _loss(
        self, network: nn.Module, batch: Batch, share: float, context: MitigationContext
    ) -> Tensor:
        def own() -> Tensor:
            return share * self._method.loss(network, batch)

        compute: Callable[[], Tensor] = own
        for mitigation in self.chain.mitigations:
            compute = partial(mitigation.loss, compute, replace(context, batch=batch))
        return compute()

    def _at_hand(self) -> tuple[Sequence[Examples], list[Rows]]:
        """Return the tasks that the method may still use, and its rows of each."""
        tasks = self._tasks[: self._task]
        if isinstance(self._method, MemoryMethod):
            kept = [rows.cpu().numpy() for rows in self._method.memory]
            return tasks, [*kept, np.arange(len(tasks[-1]))]
        pool = self._method.pool(tasks)
        return pool, [np.arange(len(task)) for task in pool]

    def _old_inputs(self, step: int, count: int) -> Tensor:
        tasks, rows = self._at_hand()
        sizes = list(map(len, rows[:-1]))
        if not sum(sizes):
            raise self._without_old_examples("its pool has none")
        rng = generator(self._seed, Stream.MITIGATION, self._task, step)
        picks = np.sort(rng.choice(sum(sizes), min(count, sum(sizes)), replace=False))
        chosen = [own[pick] for own, pick in zip(rows, by_task(picks, sizes), strict=False)]
        return Batch.of(tasks, [*chosen, rows[-1][:0]]).inputs

    def _examples(self, count: int) -> Batch:
        """Each task has its own stream, so that a switch draws no others than it must."""
        tasks, rows = self._at_hand()
        chosen = []
        for task, own in enumerate(rows, self._task - len(rows) + 1):
            rng = generator(self._seed, Stream.MITIGATION, task)
            chosen.append(rng.choice(own, min(count, len(own)), replace=False))
        return Batch.of(tasks, chosen)


def _needs_old_examples(mitigation: Mitigation) -> bool:
    return mitigation.needs_old_examples or overrides(mitigation, "combine")


def _splits_batches(mitigation: Mitigation) -> bool:
    """Say whether a mitigation may treat a batch's old and new examples differently."""
    return _needs_old_examples(mitigation) and overrides(mitigation, "batch", "combine")


def _check(chain: Chain, model: nn.Module, method: Method, tasks: Sequence[Examples]) -> None:
    method_name = type(method).__name__
    for mitigation in chain.mitigations:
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
            mitigation.check(eval_copy(model), method, tasks)
        except InputError as error:
            raise InputError(f"{name_of(mitigation)} does not fit this run. {error}") from None


def _uses_weights(method: Method, model: nn.Module, task: Examples) -> bool:
    """Say whether a method's loss follows `Batch.weights`, as `Batch.loss` does."""
    if type(method).loss is Method.loss:
        return True
    weights = torch.full((2,), 0.5, device=task.labels.device, requires_grad=True)
    batch = replace(Batch.of([task], [np.arange(2) % len(task)]), weights=weights)
    loss = deep_copy(method, {}).loss(eval_copy(model), batch)
    return torch.autograd.grad(loss, weights, allow_unused=True)[0] is not None
