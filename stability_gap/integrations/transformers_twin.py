"""Let a Hugging Face trainer prepare and evaluate test data, without a trace on its training."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from torch import Tensor, nn
from torch.utils.data import DataLoader

from stability_gap.recording.batches import map_tensors, tensors_in
from stability_gap.recording.calling import unwrapped
from stability_gap.recording.state import contents_preserved


class Twin:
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
