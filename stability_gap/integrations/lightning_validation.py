"""Find the outputs that a Lightning module's own `validation_step` scores.

The step may normalise the inputs, call another copy of the network, or mask classes, none of which
`forward` shows. So it is run until it hands its outputs to a loss, a metric or an `argmax`, and is
stopped there, before it can log or count anything.
"""

import inspect
import itertools
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric, MetricCollection

from stability_gap.errors import InputError
from stability_gap.evaluation.batches import TestBatch, map_tensors, tensors_in, unpack
from stability_gap.evaluation.predictions import FORWARD_ADVICE, call, main_tensor
from stability_gap.utils.isolation import (
    Attributes,
    UndoableWrites,
    eval_mode,
    isolated,
    preserve_rng_state,
)

_LOSSES = ("cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits")
_CHOICES = ("argmax", "max", "topk")


class Scored(NamedTuple):
    outputs: Tensor
    labels: Tensor | None


class ValidatedOutputs:
    """Predict by `forward`, or by the module's own step for a task on which the two differ."""

    def __init__(self) -> None:
        self._ranks: dict[int, int] = {}  # By task, the outputs' `ndim`, where the two differ.
        self._compared: dict[int, list[int]] = {}  # By task, the steps of the comparisons.
        self._unknown: set[int] = set()  # The tasks on which the step's outputs were not found.

    @property
    def are_verified(self) -> bool:
        return bool(self._compared.keys() - self._unknown)

    def predict(self, module: Any, batch: TestBatch, task: int) -> Any:
        if task not in self._ranks and self._is_due(task, module.trainer.global_step):
            self._compare(module, batch, task)
        if task not in self._ranks:
            return call(module, batch)
        scored = _run_step(module, batch, self._ranks[task])
        if scored is None:
            raise _refusal(module, "does not score outputs for every test batch")
        return scored.outputs

    def _is_due(self, task: int, step: int) -> bool:
        """Compare at once, and then ever more rarely: an average starts out as an exact copy."""
        steps = self._compared.setdefault(task, [])
        has_doubled = not steps or step - steps[0] >= max(2 * (steps[-1] - steps[0]), 1)
        if has_doubled:
            steps.append(step)
        return has_doubled and task not in self._unknown

    def _compare(self, module: Any, batch: TestBatch, task: int) -> None:
        scored = None
        if _step_of(module):
            with preserve_rng_state([module.device]):
                direct = main_tensor(call(module, _copied(batch)))
            scored = _try_step(module, batch, direct.ndim)
        if scored is None or scored.outputs.squeeze().shape != direct.squeeze().shape:
            self._unknown.add(task)
            return
        has_other_labels = _are_other_labels(scored.labels, batch)
        if _are_same_outputs(scored.outputs, direct) and not has_other_labels:
            return
        if not _follows_the_batch(module, batch, scored, direct.ndim):
            self._unknown.add(task)
        elif has_other_labels:
            raise InputError(
                f"{type(module).__name__}'s {_step_of(module).__name__} changes the labels before "
                "it scores them. Change them in the test data, or in on_after_batch_transfer."
            )
        elif "dataloader_idx" in inspect.signature(_step_of(module)).parameters:
            raise _refusal(module, "scores other outputs than forward gives, by its data loader")
        else:
            self._ranks[task] = direct.ndim


def watch_first_layer(module: Any, training_batch: Any) -> ExitStack:
    """Until the stack is closed, refuse a `training_step` that normalises what `forward` does not.

    That step is only watched. Given test data, it could put them into a replay buffer.
    """
    stack = ExitStack()
    seen: dict[nn.Module, Tensor] = {}  # The first layer, with what `forward` gives it.

    def note(layer: nn.Module, inputs: Any) -> None:
        if not seen and not layer._modules and (given := tensors_in(inputs)):
            seen[layer] = given[0].clone()
            raise _Stop

    def compare(layer: nn.Module, inputs: Any) -> None:
        given = tensors_in(inputs)
        if layer in seen and given and _is_rescaled(seen.pop(layer), given[0].detach()):
            raise InputError(
                f"{type(module).__name__}'s training_step scales or shifts the inputs, and its "
                f"forward does not. {FORWARD_ADVICE} the output for inputs that are normalised "
                "alike."
            )

    with (
        isolated(module, undo_hooks=False),
        eval_mode(module),
        register_module_forward_pre_hook(note),
        suppress(_Stop, Exception),
    ):
        call(module, unpack(training_batch))
    for layer in seen:
        stack.enter_context(layer.register_forward_pre_hook(compare))
    return stack


def _is_rescaled(plain: Tensor, given: Tensor) -> bool:
    """Say whether each channel is another linear function of the plain one, unlike with noise."""
    if plain.shape != given.shape or plain.ndim < 2 or _are_close(plain, given):
        return False
    first, second = (x.movedim(1, 0).flatten(1).double().cpu() for x in (plain, given))
    first, second = (x - x.mean(1, keepdim=True) for x in (first, second))
    varies = first.norm(dim=1) > 0
    correlations = torch.cosine_similarity(first, second, dim=1)[varies]
    return first.shape[1] > 2 and bool(varies.any() and (correlations > 0.9999).all())


class _Stop(BaseException):
    """Ends a step, past any `except Exception` in it. It may hold what was to be scored."""


def _stop(*args: Any, **kwargs: Any) -> NoReturn:
    raise _Stop


class _StopAtScoring(TorchFunctionMode):
    def __init__(self, are_outputs: Callable[[Any], bool]) -> None:
        super().__init__()
        self._are_outputs = are_outputs
        self._depth = 0  # Of the modules that are running. A layer's own `max` is no prediction.
        self._has_outputs = False

    def before_module(self, module: nn.Module, args: Any) -> None:
        if isinstance(module, Metric | MetricCollection):
            self._stop_at(args)
            raise _Stop
        self._depth += 1

    def after_module(self, module: nn.Module, args: Any, output: Any) -> None:
        self._depth -= 1
        self._has_outputs = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _LOSSES or name.endswith("_loss"):
            self._stop_at(args)
            raise _Stop
        if name in _CHOICES and not self._depth and len(tensors_in(args)) == 1:
            self._stop_at(args)
        if str(getattr(func, "__module__", "")).startswith("torch.distributed"):
            raise _Stop  # The other processes do not evaluate, so they would never join in.
        return func(*args, **(kwargs or {}))

    def _stop_at(self, args: Any) -> None:
        if self._has_outputs and args and self._are_outputs(args[0]):
            raise _Stop(Scored(args[0], next(iter(tensors_in(args[1:2])), None)))


def _step_of(module: Any) -> Any:
    """Return the module's own `validation_step`, or else its `test_step`, or None."""
    for step in (module.validation_step, module.test_step):
        if not getattr(step, "__qualname__", "").startswith("LightningModule."):
            return step
    return None


def _run_step(module: Any, batch: TestBatch, rank: int) -> Scored | None:
    """Return what the step is about to score, if it comes to outputs with `rank` axes."""
    step = _step_of(module)
    trainer = module.trainer
    labels, rest = map_tensors(lambda x: x.to(module.device, copy=True), [batch.labels, batch.rest])
    given = batch.inputs if batch.label_key else [batch.inputs, labels, *rest]
    indices = [0] * min(len(inspect.signature(step).parameters) - 1, 2)

    def are_outputs(values: Any) -> bool:
        if not isinstance(values, Tensor) or any(values is x for x in tensors_in(given)):
            return False
        return values.is_floating_point() and values.ndim in (rank, min(rank, 1))

    mode = _StopAtScoring(are_outputs)
    with ExitStack() as stack:
        stack.callback(setattr, trainer.state, "stage", trainer.state.stage)
        stack.enter_context(Attributes(module).restored())
        stack.enter_context(register_module_forward_pre_hook(mode.before_module))
        stack.enter_context(register_module_forward_hook(mode.after_module))
        trainer.validating = True
        vars(module).update(log=_stop, log_dict=_stop, all_gather=_stop)
        try:
            with mode:
                step(given, *indices)
        except _Stop as stopped:
            return next(iter(stopped.args), None)
    return None


def _try_step(module: Any, batch: TestBatch, rank: int) -> Scored | None:
    """Like `_run_step`, for a step that may expect other batches, or count before it scores."""
    writes = UndoableWrites()
    try:
        with preserve_rng_state([module.device]), writes:
            scored = _run_step(module, _copied(batch), rank)
        return map_tensors(Tensor.clone, scored)  # Before the writes into it are undone.
    except Exception:
        return None
    finally:
        writes.undo()


def _follows_the_batch(module: Any, batch: TestBatch, scored: Scored, rank: int) -> bool:
    """Say whether the step scores the batch that it is given, and not data of its own."""
    if len(batch) < 2 or not batch.is_divisible:
        return True
    fewer = _try_step(module, batch.select(torch.arange(len(batch)) > 0), rank)
    return fewer is not None and fewer.outputs.shape != scored.outputs.shape


def _are_same_outputs(scored: Tensor, direct: Tensor) -> bool:
    """Say whether the scored outputs are those of `forward`, or their probabilities."""
    alike = [direct, direct.sigmoid()]
    for function, axis in itertools.product((torch.softmax, torch.log_softmax), (1, -1)):
        if direct.ndim > 1 and direct.is_floating_point():
            alike.append(function(direct, axis))
    return any(_are_close(scored.reshape(direct.shape), outputs) for outputs in alike)


def _are_other_labels(labels: Tensor | None, batch: TestBatch) -> bool:
    if labels is None or labels.shape != batch.labels.shape:
        return False
    return not _are_close(labels, batch.labels)


def _copied(batch: TestBatch) -> TestBatch:
    return replace(batch, inputs=map_tensors(Tensor.clone, batch.inputs))


def _are_close(first: Tensor, second: Tensor) -> bool:
    tolerance = 1e-2 if min(first.element_size(), second.element_size()) == 2 else 1e-4
    first = first.double().cpu()
    second = second.double().cpu()
    return torch.allclose(first, second, tolerance, tolerance, equal_nan=True)


def _refusal(module: Any, problem: str) -> InputError:
    return InputError(
        f"{type(module).__name__}'s {_step_of(module).__name__} {problem}. {FORWARD_ADVICE} the "
        "outputs to score."
    )
