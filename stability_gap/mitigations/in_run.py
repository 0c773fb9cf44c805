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
from stability_gap.methods.gradients import flat_gradient, set_gradient
from stability_gap.methods.memory import MemoryMethod
from stability_gap.mitigations.base import MitigationContext, overrides
from stability_gap.mitigations.chain import Chain, Part, current_gradient, name_of
from stability_gap.models.copying import eval_copy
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
        self._task, self._method = task, method

    def backward(self, network: nn.Module, batch: Batch, step: int) -> Callable[[], Tensor]:
        """Begin the task's update after `step`, and return what fills the gradients for it.

        `network` is the model as the method is to call it. The result returns the loss.
        """
        context = MitigationContext(self._model, self._task, step, partial(self._old_inputs, step))
        if self._method.rehearses and sum(batch.sizes) != len(batch.labels):
            raise InputError("A method that rehearses must make its batches with Batch.of.")
        self.chain.start_update(context)
        for mitigation in self.chain.mitigations:
            batch = mitigation.batch(batch, context)
        if self.chain.acts_at("loss"):
            network = self._model  # The sparse pass would skip the layers' hooks.

        def one_pass() -> Tensor:
            nonlocal context
            loss = self._fill_gradients(network, batch, context)
            context = replace(context, is_first_pass=False)
            return loss

        return one_pass

    @torch.no_grad()
    def readout(self, copy: nn.Module) -> None:
        for mitigation in self.chain.mitigations:
            mitigation.readout(copy, self._examples)

    def _fill_gradients(
        self, network: nn.Module, batch: Batch, context: MitigationContext
    ) -> Tensor:
        chain, model = self.chain, self._model
        if self._method.rehearses and _has_both(batch) and chain.combines(context):
            losses, parts = [], []
            for share, examples in _split(batch, chain.needs_each_old_task):
                losses.append(self._loss(network, examples, share, context))
                parts.append(Part(share, flat_gradient(losses[-1], model)))
            gradient = chain.combine(parts[:-1], parts[-1], context)
            set_gradient(model, chain.transform(gradient, context))
            return torch.stack(losses).sum()
        if chain.acts_at("loss"):
            loss = self._loss(network, batch, 1.0, context)
            loss.backward()
        else:
            loss = self._method.backward(network, batch)
        if chain.acts_at("transform"):
            set_gradient(model, chain.transform(current_gradient(model), context))
        return loss

    def _loss(
        self, network: nn.Module, batch: Batch, share: float, context: MitigationContext
    ) -> Tensor:
        def own() -> Tensor:
            return share * self._method.loss(network, batch)

        compute: Callable[[], Tensor] = own
        for mitigation in self.chain.mitigations:
            compute = partial(mitigation.loss, compute, context)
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


def _check(chain: Chain, model: nn.Module, method: Method, tasks: Sequence[Examples]) -> None:
    method_name = type(method).__name__
    for mitigation in chain.mitigations:
        try:
            needs_old = mitigation.needs_old_examples or overrides(mitigation, "combine")
            if needs_old and not method.rehearses:
                raise InputError(
                    f"It needs old examples in each batch, which {method_name} does not give. "
                    "Use method=joint or method=replay."
                )
            has_own_backward = type(method).backward is not Method.backward
            if has_own_backward and overrides(mitigation, "loss", "combine"):
                raise InputError(f"It needs a loss, and {method_name} makes its own gradient.")
            mitigation.check(eval_copy(model), method, tasks)
        except InputError as error:
            raise InputError(f"{name_of(mitigation)} does not fit this run. {error}") from None


def _has_both(batch: Batch) -> bool:
    return 0 < batch.sizes[-1] < len(batch.labels)


def _split(batch: Batch, each_old_task: bool) -> list[tuple[float, Batch]]:
    """Return the old examples and then the new ones, each with their share of the loss."""
    sizes = batch.sizes if each_old_task else (sum(batch.sizes[:-1]), batch.sizes[-1])
    parts, start = [], 0
    for size in filter(None, sizes):
        rows, start = slice(start, start + size), start + size
        share, weights = size / len(batch.labels), None
        if batch.weights is not None:
            share = float(batch.weights[rows].sum())
            weights = batch.weights[rows] / (share or 1)
        outputs = None if batch.outputs is None else batch.outputs[rows]
        inputs, labels = batch.inputs[rows], batch.labels[rows]
        parts.append((share, Batch(inputs, labels, outputs, weights, sizes=(size,))))
    return parts
