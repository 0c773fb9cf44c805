"""Find the outputs that a Lightning module's own `validation_step` scores.

The step may normalise the inputs, call another copy of the network, or mask classes, none of which
`forward` shows. So it is run until it hands its outputs to a loss, a metric or an `argmax`, and is
stopped there, before it can log or count anything.
"""

import inspect
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric, MetricCollection

from stability_gap.errors import InputError
from stability_gap.evaluation.batch_engine import on_device
from stability_gap.evaluation.batches import TestBatch, map_tensors, tensors_in, unpack
from stability_gap.evaluation.predictions import FORWARD_ADVICE, call, main_tensor
from stability_gap.recording.tasks import RecordedTasks
from stability_gap.utils.isolation import preserve_rng_state

_LOSSES = ("cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits")
_CHOICES = ("argmax", "max", "topk")


class Validation:
    """Compare a module's validation step with its `forward` on one batch.

    Use it only within `RecordedTasks.measuring`, which undoes what it does to the module.

    Attributes:
        is_known: Whether the outputs that the step scores were found.
        differs: Whether they are others than those of `forward`.
    """

    def __init__(self, module: Any, batch: TestBatch) -> None:
        self.is_known = False
        self.differs = False
        self._module = module
        self._step: Any = next(filter(is_own, [module.validation_step, module.test_step]), None)
        if self._step is None:
            return
        with preserve_rng_state([module.device]), _Trace(module) as plain:
            outputs = main_tensor(call(module, on_device(batch, module)))
        self._ndim = outputs.ndim
        trace = self._run(batch)
        if not trace.scored or trace.scored[0].squeeze().shape != outputs.squeeze().shape:
            return
        scored, *labels = trace.scored
        if len(batch) > 1 and batch.is_divisible:
            of_fewer = self._run(batch.select(torch.arange(len(batch)) > 0)).scored
            if not of_fewer or of_fewer[0].shape == scored.shape:
                return  # The step ignores its batch, and scores data of its own.
        if any(x.shape == batch.labels.shape and not _are_close(x, batch.labels) for x in labels):
            raise InputError(
                f"{type(module).__name__}'s {self._step.__name__} changes the labels before it "
                "scores them. Change them in the test data, or in on_after_batch_transfer."
            )
        # An average of the network starts as an exact copy, so equal outputs do not suffice.
        has_other_layers = plain.layers != trace.layers
        self.is_known = True
        self.differs = has_other_layers or not _are_same_outputs(scored, outputs)
        if self.differs and "dataloader_idx" in inspect.signature(self._step).parameters:
            raise self._refusal("scores other outputs than forward gives, by its data loader")

    def outputs(self, batch: TestBatch) -> Tensor:
        """Return what the step scores."""
        if scored := self._run(batch).scored:
            return scored[0]
        raise self._refusal("does not score outputs for every test batch")

    def _run(self, batch: TestBatch) -> "_Trace":
        module = self._module
        parts = [batch.inputs, batch.labels, *batch.rest]
        parts = map_tensors(lambda tensor: tensor.to(module.device, copy=True), parts)
        indices = [0] * min(len(inspect.signature(self._step).parameters) - 1, 2)
        trace = _Trace(module, self._ndim)
        vars(module).update(log=_stop, log_dict=_stop, all_gather=_stop)
        # A step that is only tried may fail, as when it expects other batches.
        tolerated = [_Stop] if self.is_known else [_Stop, Exception]
        with validating(module), suppress(*tolerated), trace:
            self._step(parts[0] if batch.label_key else parts, *indices)
        return trace

    def _refusal(self, problem: str) -> InputError:
        step = f"{type(self._module).__name__}'s {self._step.__name__}"
        return InputError(f"{step} {problem}. {FORWARD_ADVICE} the outputs to score.")


def is_own(method: Any) -> bool:
    """Say whether the user's module defines this method, rather than Lightning."""
    return not getattr(method, "__qualname__", "").startswith("LightningModule.")


class _Stop(BaseException):
    """Ends a step, past any `except Exception` in it."""


def _stop(*args: Any, **kwargs: Any) -> NoReturn:
    raise _Stop


class _Trace(TorchFunctionMode):
    """Note the `layers` with parameters that run within the block.

    With `ndim`, stop at the first loss or metric, or at an `argmax` of outputs with so many axes.
    `scored` then holds those outputs, and the labels if they are among the arguments.
    """

    def __init__(self, module: nn.Module, ndim: int | None = None) -> None:
        super().__init__()
        self.layers: set[nn.Module] = set()
        self.scored: list[Tensor] = []
        self._module = module
        self._ndim = ndim
        self._depth = 0  # Of the modules that are running. A layer's own `max` is no prediction.
        self._is_done = False
        self._hooks = ExitStack()

    def __enter__(self) -> "_Trace":
        for part in self._module.modules():
            if not isinstance(part, torch.jit.ScriptModule):
                self._hooks.enter_context(part.register_forward_pre_hook(self._before))
                self._hooks.enter_context(part.register_forward_hook(self._after))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._hooks.close()
        super().__exit__(*error)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_loss = name in _LOSSES or name.endswith("_loss")
        if is_loss or (name in _CHOICES and not self._depth and len(tensors_in(args)) == 1):
            self._stop_at(args, always=is_loss)
        return func(*args, **(kwargs or {}))

    def _before(self, part: nn.Module, args: Any) -> None:
        if isinstance(part, Metric | MetricCollection):
            self._stop_at(args, always=True)
        if part._parameters:
            self.layers.add(part)
        self._depth += 1

    def _after(self, part: nn.Module, args: Any, output: Any) -> None:
        self._depth -= 1
        self._stop_if_done()

    def _stop_at(self, args: Any, always: bool) -> None:
        if self._ndim is None or self._is_done:
            return
        given = tensors_in(args[:2])
        are_floats = given and given[0].is_floating_point()
        if self.layers and are_floats and given[0].ndim in (self._ndim, 1):
            self.scored = given
        self._is_done = always or bool(self.scored)
        self._stop_if_done()

    def _stop_if_done(self) -> None:
        if self._is_done and not self._depth:  # A sharded module must finish its forward pass.
            raise _Stop


@contextmanager
def validating(module: Any) -> Iterator[None]:
    """Tell the module that its trainer is validating."""
    stage = module.trainer.state.stage
    module.trainer.validating = True
    try:
        yield
    finally:
        module.trainer.state.stage = stage


def _are_same_outputs(scored: Tensor, direct: Tensor) -> bool:
    """Say whether the scored outputs are those of `forward`, or their probabilities."""
    alike = [direct, direct.sigmoid()]
    if direct.ndim > 1 and direct.is_floating_point():
        pairs = itertools.product((torch.softmax, torch.log_softmax), (1, -1))
        alike += [function(direct, axis) for function, axis in pairs]
    return any(_are_close(scored.reshape(direct.shape), outputs) for outputs in alike)


def _are_close(first: Tensor, second: Tensor) -> bool:
    tolerance = 1e-2 if min(first.element_size(), second.element_size()) == 2 else 1e-4
    first = first.double().cpu()
    second = second.double().cpu()
    return torch.allclose(first, second, tolerance, tolerance, equal_nan=True)


class FirstLayerCheck:
    """Compare what the first layer gets from `forward`, and then from the next `training_step`.

    That step is only watched. Given test data, it could put them into a replay buffer.
    """

    def __init__(self, tasks: RecordedTasks, training_batch: Any) -> None:
        module = tasks.model
        self._name = type(module).__name__
        self._inputs: list[Tensor] = []
        self._layer: nn.Module | None = None
        with tasks.measuring(), suppress(Exception):  # Which removes the hooks again.
            for layer in module.modules():
                if not layer._modules:
                    layer.register_forward_pre_hook(self._note)
            call(module, unpack(training_batch))
        self._hook = self._layer.register_forward_pre_hook(self._note) if self._layer else None
        del self._inputs[1:]

    def _note(self, layer: nn.Module, inputs: Any) -> None:
        given = tensors_in(inputs)
        if given and self._layer in (None, layer) and len(self._inputs) < 2:
            self._layer = layer
            self._inputs.append(given[0].detach().clone())

    def stop(self) -> None:
        if self._hook:
            self._hook.remove()

    def finish(self) -> None:
        """Raise `InputError` if the training step has normalised what `forward` does not."""
        self.stop()
        if len(self._inputs) == 2 and _is_rescaled(*self._inputs):
            raise InputError(
                f"{self._name}'s training_step scales or shifts the inputs, and its forward does "
                f"not. {FORWARD_ADVICE} the output for inputs that are normalised alike."
            )


def _is_rescaled(plain: Tensor, given: Tensor) -> bool:
    """Say whether each channel is another linear function of the plain one, unlike with noise."""
    if plain.shape != given.shape or plain.ndim < 2 or _are_close(plain, given):
        return False
    first, second = (x.movedim(1, 0).flatten(1).double().cpu() for x in (plain, given))
    first, second = (x - x.mean(1, keepdim=True) for x in (first, second))
    varies = first.norm(dim=1) > 0
    correlations = torch.cosine_similarity(first, second, dim=1)[varies]
    return first.shape[1] > 2 and bool(varies.any() and (correlations > 0.9999).all())
