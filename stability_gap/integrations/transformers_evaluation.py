"""Let a Hugging Face trainer prepare and evaluate test data, without a trace on its training.

Before the training, `check_task` makes sure that the callback evaluates as the trainer itself does.
"""

import copy
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

import torch
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from torch import Tensor, nn
from torch.utils.data import DataLoader

from stability_gap.errors import InputError
from stability_gap.evaluation.batch_engine import device_of, on_device
from stability_gap.evaluation.batches import IGNORED, TestBatch, map_tensors, tensors_in
from stability_gap.evaluation.predictions import (
    FORWARD_ADVICE,
    TokenLayout,
    call,
    find_layout,
    line_up,
    main_tensor,
    unwrapped,
    without_virtual_tokens,
)
from stability_gap.evaluation.scoring import evaluate
from stability_gap.evaluation.testset import TestSet
from stability_gap.metrics.scores import LOSS
from stability_gap.recording.tasks import RecordedTasks
from stability_gap.utils.isolation import contents_preserved


class TrainerCopy:
    """Call a trainer's methods on a shallow copy that has no callbacks, loggers or optimizer.

    With `smooths=False`, the copy leaves label smoothing out of its loss.
    """

    def __init__(self, trainer: Any, smooths: bool) -> None:
        self.trainer = trainer
        self._smooths = smooths

    def load(
        self, dataset: Any, size: int | None, collator: Any, is_prepared: bool
    ) -> Iterator[Any]:
        """Yield the batches on which the trainer would evaluate `dataset`."""
        with self._copy() as trainer:
            trainer.data_collator = collator
            trainer.args.per_device_eval_batch_size = size
            if is_of_trl(trainer) and not is_prepared:
                loader = _loader_after_preparation(trainer, dataset)
            else:
                loader = trainer.get_eval_dataloader(dataset)
            return iter([map_tensors(Tensor.cpu, batch) for batch in loader])

    def loss(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor | None:
        """Return the trainer's own loss on one batch."""
        with self._copy() as trainer:
            return trainer.prediction_step(unwrapped(model), inputs, prediction_loss_only=True)[0]

    def outputs(self, model: nn.Module, inputs: dict[str, Any]) -> list[Tensor]:
        """Return the model's outputs, as the trainer's `compute_metrics` would get them."""
        with self._copy() as trainer, warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            step = trainer.prediction_step(unwrapped(model), inputs, prediction_loss_only=False)
            return tensors_in(step[1])

    def evaluated_loss(self, inputs: dict[str, Any]) -> float:
        """Return the `eval_loss` that `trainer.evaluate()` gives for one batch."""
        with self._copy() as trainer:
            trainer.eval_dataset = [inputs]
            loader = DataLoader(trainer.eval_dataset, batch_size=None)
            trainer.get_eval_dataloader = lambda *args, **kwargs: loader
            return trainer.evaluate()["eval_loss"]

    @contextmanager
    def _copy(self) -> Iterator[Any]:
        trainer = _shallow_copy(self.trainer)
        for name in ("args", "state", "control", "accelerator", "callback_handler"):
            setattr(trainer, name, copy.copy(getattr(trainer, name)))
        trainer.accelerator._dataloaders = []
        trainer.state.log_history = []
        trainer.callback_handler.callbacks = []
        trainer.optimizer = None
        trainer.compute_metrics = None
        trainer.log = lambda *args, **kwargs: None
        vars(trainer.args).update(
            dataloader_drop_last=False,
            dataloader_num_workers=0,
            dataloader_persistent_workers=False,
            dataloader_prefetch_factor=None,
            dataloader_multiprocessing_context=None,
            dataloader_pin_memory=False,
            predict_with_generate=False,
            _n_gpu=min(trainer.args.n_gpu, 1),
        )
        if not self._smooths:
            trainer.label_smoother = None
            trainer.args.label_smoothing_factor = 0.0
        with _as_only_process():
            yield trainer


def is_of_trl(thing: Any) -> bool:
    return any(kind.__module__.startswith("trl.") for kind in type(thing).__mro__)


def learns_preferences(args: Any) -> bool:
    """Say whether these are the arguments of one of TRL's trainers other than that for SFT."""
    return is_of_trl(args) and not hasattr(args, "completion_only_loss")


class _Loaded(Exception):
    """Stops an evaluation once it has its data loader, which this holds."""


def _loader_after_preparation(trainer: Any, dataset: Any) -> Any:
    """TRL prepares a dataset in `evaluate`, so that is run up to its loop."""
    import datasets  # TRL depends on it.

    def stop(loader: Any, *args: Any, **kwargs: Any) -> NoReturn:
        raise _Loaded(loader)

    if not isinstance(dataset, datasets.Dataset):
        dataset = datasets.Dataset.from_list([dataset[index] for index in range(len(dataset))])
    trainer.evaluation_loop = stop
    # A user's own `evaluate` is not called, since it would not get to clean up.
    library: Any = next(k for k in type(trainer).__mro__ if k.__module__.startswith("trl."))
    try:
        library.evaluate(trainer, dataset)
    except _Loaded as loaded:
        return loaded.args[0]
    raise TypeError(f"{library.__name__} does not evaluate on batches")


def _shallow_copy(trainer: Any) -> Any:
    """Copy a trainer with its dicts and lists, in which it collects metrics."""

    def copied(value: Any) -> Any:
        if type(value) is list:
            return list(value)
        if type(value) not in (dict, defaultdict):
            return value
        value = value.copy()
        value.update({key: copied(item) for key, item in value.items()})
        return value

    other = copy.copy(trainer)
    parts = {name: value for name, value in vars(trainer).items() if not name.endswith("dataset")}
    vars(other).update(copied(parts))
    return other


@contextmanager
def _as_only_process() -> Iterator[None]:
    """Keep Accelerate from splitting data and gathering results: no other process evaluates."""
    states = [PartialState._shared_state, AcceleratorState._shared_state]
    with contents_preserved(states):
        if PartialState._shared_state.get("num_processes", 1) > 1:
            for state in states:
                state.update(distributed_type=DistributedType.NO, num_processes=1)
        yield


def check_task(
    trainer_copy: TrainerCopy, tasks: RecordedTasks, test: TestSet, label: str, loss: bool
) -> None:
    """Compare the outputs on a task's first batch, and the `loss` if asked, or raise `InputError`.

    Nothing is compared that the trainer cannot give for such a batch.
    """
    model = tasks.model
    layout = find_layout(model, test.batches)
    batch = next((batch for batch in test.batches if (layout.labels(batch) != IGNORED).any()), None)
    if batch is None or not isinstance(batch.inputs, Mapping):
        return
    inputs = partial(_inputs_for_trainer, tasks, batch, layout)
    tolerance = _tolerance(trainer_copy.trainer)
    if batch.for_trainer:
        ours = _unless_it_fails(tasks, lambda: trainer_copy.loss(model, inputs()))
        theirs = _unless_it_fails(tasks, lambda: trainer_copy.evaluated_loss(inputs()))
        if _differ(ours, theirs, tolerance):
            raise InputError(
                f"On {label}'s first test batch, trainer.evaluate() gives a loss of {theirs:.4g}, "
                f"and its prediction_step {float(ours):.4g}. Pass evaluate=, a function that "
                "returns the scores to record."
            )
        return
    if learns_preferences(trainer_copy.trainer.args):  # It cannot evaluate plain texts.
        return

    with tasks.evaluator.measuring():
        output = call(model, on_device(batch, tasks.model))
    outputs = main_tensor(output)
    given = _unless_it_fails(tasks, lambda: trainer_copy.outputs(model, inputs())) or []
    alike = [tensor for tensor in given if tensor.shape == outputs.shape]
    if alike and all(_distance(outputs, tensor) > tolerance for tensor in alike):
        raise InputError(
            f"On {label}'s first test batch, the trainer gets other outputs from the model than a "
            f"plain call gives. {FORWARD_ADVICE} the outputs to score, or pass own_loss=True to "
            "record the trainer's own loss."
        )
    if not loss or _has_auxiliary_loss(trainer_copy.trainer, output):
        return
    prediction = line_up(without_virtual_tokens(model, outputs, batch), batch, layout)
    ours = evaluate(LOSS, iter([prediction])).value
    theirs = _unless_it_fails(tasks, lambda: trainer_copy.evaluated_loss(inputs()))
    if _differ(ours, theirs, tolerance):
        raise InputError(
            f"On {label}'s first test batch, trainer.evaluate() gives a loss of {theirs:.4g}, and "
            f"the plain cross-entropy is {ours:.4g}. Say which to record: pass own_loss=True for "
            "the trainer's, or own_loss=False for the cross-entropy."
        )


def _inputs_for_trainer(
    tasks: RecordedTasks, batch: TestBatch, layout: TokenLayout
) -> dict[str, Any]:
    """Return a batch's inputs, with labels only where the callback counts them."""
    inputs = dict(on_device(batch, tasks.model).inputs)
    if not batch.for_trainer:
        labels = layout.labels(batch)
        if layout.is_shifted:  # The model moves them by itself.
            labels = labels.roll(1, dims=1)
        inputs["labels"] = labels.to(device_of(tasks.model), copy=True)
        if batch.label_key in inputs and batch.label_key not in ("labels", "input_ids"):
            inputs[batch.label_key] = inputs.pop("labels")
    return inputs


def _unless_it_fails(tasks: RecordedTasks, function: Callable[[], Any]) -> Any:
    with tasks.evaluator.measuring(), suppress(Exception):
        return function()
    return None


def _has_auxiliary_loss(trainer: Any, output: Any) -> bool:
    """Say whether a term is added to the cross-entropy, as for a mixture of experts."""
    fields = output if isinstance(output, Mapping) else ()
    has_field = any(key.endswith(("_loss", "router_logits")) for key in fields)
    return has_field or getattr(trainer, "aux_loss_enabled", False)


def _tolerance(trainer: Any) -> float:
    """Return the relative difference that two ways to compute one number may have."""
    has_halves = any(parameter.element_size() < 4 for parameter in trainer.model.parameters())
    return 2e-2 if has_halves or trainer.args.bf16 or trainer.args.fp16 else 1e-3


def _differ(ours: Any, theirs: Any, tolerance: float) -> bool:
    if ours is None or theirs is None or math.isnan(ours):
        return False
    return not math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=1e-5)


def _distance(ours: Tensor, theirs: Tensor) -> float:
    ours = ours.float().nan_to_num(0, 0, 0)
    theirs = theirs.float().nan_to_num(0, 0, 0)
    return float(torch.dist(ours, theirs.to(ours.device)) / ours.norm().clamp(min=1e-12))
