"""Let a Hugging Face trainer prepare and evaluate test data, without a trace on its training."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stability_gap.errors import InputError, describe
from stability_gap.evaluation.batches import IGNORED, TOKENS, TestBatch, map_tensors, tensors_in
from stability_gap.evaluation.predictions import unwrapped
from stability_gap.evaluation.testset import Batching, collated
from stability_gap.utils.isolation import contents_preserved

_PREPARED = {"seq_lengths", "prompt_ids"}  # Columns that only TRL's own preparation makes.


class TrainerBatching(Batching):
    """Batch test data as `trainer.evaluate(dataset)` would.

    `own_loss` says whether the batches are scored by the trainer's own loss. With None, only the
    pairs and ratings of TRL's trainers for preferences are, since they have no other.
    """

    def __init__(self, trainer: Any, own_loss: bool | None) -> None:
        self.default_size = trainer.args.per_device_eval_batch_size
        self._trainer = trainer
        self._own_loss = own_loss

    def batches(self, dataset: Any, size: int | None) -> Iterable[Any]:
        columns = set(dataset[0]) if isinstance(dataset[0], Mapping) else set()
        if learns_preferences(self._trainer) and TOKENS in columns:
            return collated(dataset, size, _padded_texts)
        try:
            batches = self._load(dataset, size, is_prepared=bool(columns & _PREPARED))
        except Exception as error:
            raise InputError(
                f"The trainer cannot batch examples with the columns {sorted(columns)} "
                f"({describe(error)}). Pass a data loader instead."
            ) from error
        if learns_preferences(self._trainer) and self._own_loss is None:
            return map(_for_own_loss, batches)
        return batches

    def kept(self, batch: Any) -> Any:
        if not isinstance(batch, Mapping):
            return batch
        batch = with_sft_labels(self._trainer, batch)
        is_text = "labels" in batch or (TOKENS in batch and "completion_mask" not in batch)
        has_preferences = learns_preferences(self._trainer) and not is_text
        if self._own_loss or (self._own_loss is None and has_preferences):
            return _for_own_loss(batch)
        return batch

    def _load(self, dataset: Any, size: int | None, is_prepared: bool) -> list[Any]:
        with _quiet_copy(self._trainer) as trainer:
            # A collator may have a random state, which is copied, and the model, which is not.
            shared = {id(module): module for module in trainer.model.modules()}
            trainer.data_collator = collator = copy.deepcopy(trainer.data_collator, shared)
            if getattr(collator, "seed", None) is not None and hasattr(collator, "generator"):
                collator.generator = None  # It starts afresh from its seed.
            trainer.args.per_device_eval_batch_size = size
            if _is_of_trl(trainer) and not is_prepared:
                loader = _loader_after_preparation(trainer, dataset)
            else:
                loader = trainer.get_eval_dataloader(dataset)
                if len(loader.dataset) != len(dataset):
                    raise ValueError("its get_eval_dataloader loads other data than it is given")
            return [map_tensors(Tensor.cpu, batch) for batch in loader]


def prediction_step(
    trainer: Any, inputs: dict[str, Any], loss_only: bool = True, smooths: bool = True
) -> tuple[Tensor | None, list[Tensor]]:
    """Return a trainer's loss on one batch, and the outputs that its `compute_metrics` gets."""
    with _quiet_copy(trainer) as other, warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        if not smooths:
            other.label_smoother = None
            other.args.label_smoothing_factor = 0.0
        loss, outputs, _ = other.prediction_step(unwrapped(other.model), inputs, loss_only)
    return loss, tensors_in(outputs)


def learns_preferences(trainer: Any) -> bool:
    """Say whether this is one of TRL's trainers other than that for SFT."""
    return _is_of_trl(trainer) and not hasattr(trainer.args, "completion_only_loss")


def _is_of_trl(trainer: Any) -> bool:
    return any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)


@contextmanager
def _quiet_copy(original: Any) -> Iterator[Any]:
    """Yield a shallow copy of a trainer, without callbacks, loggers or other processes."""
    trainer = copy.copy(original)
    for name, value in vars(original).items():
        if not name.endswith("dataset"):
            vars(trainer)[name] = _copy_containers(value)
    for name in ("args", "state", "control", "accelerator", "callback_handler"):
        setattr(trainer, name, copy.copy(getattr(trainer, name)))
    trainer.accelerator._dataloaders = []
    trainer.callback_handler.callbacks = []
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
    states = [PartialState._shared_state, AcceleratorState._shared_state]
    with contents_preserved(states):
        if PartialState._shared_state.get("num_processes", 1) > 1:
            for state in states:  # Or Accelerate would split the data and gather the results.
                state.update(distributed_type=DistributedType.NO, num_processes=1)
        yield trainer


def _copy_containers(value: Any) -> Any:
    """Copy the dicts and lists in which a trainer collects its metrics."""
    if type(value) is list:
        return list(value)
    if type(value) in (dict, defaultdict):
        value = value.copy()
        value.update({key: _copy_containers(item) for key, item in value.items()})
    return value


class _Loaded(Exception):
    """Stops an evaluation once it has its data loader, which this holds."""


def _loader_after_preparation(trainer: Any, dataset: Any) -> Any:
    """TRL prepares a dataset in `evaluate`, so run that up to its loop."""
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


def _for_own_loss(batch: Mapping[str, Any]) -> TestBatch:
    inputs = map_tensors(lambda tensor: tensor.to("cpu", copy=True), dict(batch))
    rows = next(len(tensor) for tensor in tensors_in(inputs) if tensor.ndim)
    return TestBatch(inputs, torch.zeros(rows, dtype=torch.long), for_trainer=True)


def with_sft_labels(trainer: Any, batch: Any) -> Any:
    """Turn the masks of a batch or an example into labels, if the trainer is TRL's for SFT."""
    if not _is_of_trl(trainer) or learns_preferences(trainer):
        return batch
    masks = [key for key in ("assistant_masks", "completion_mask") if key in batch]
    if "labels" in batch or TOKENS not in batch or not masks:
        return batch
    labels = torch.as_tensor(batch[TOKENS])
    for key in masks:
        if key == "assistant_masks" or trainer.completion_only_loss:
            labels = labels.masked_fill(torch.as_tensor(batch[key]) == 0, IGNORED)
    return {key: value for key, value in batch.items() if key not in masks} | {"labels": labels}


def _padded_texts(examples: list[Any]) -> dict[str, Tensor]:
    """Batch plain texts, which the collator of a trainer for preferences cannot."""
    texts = [torch.as_tensor(example[TOKENS]) for example in examples]
    labels = [torch.as_tensor(example.get("labels", example[TOKENS])) for example in examples]
    masks = [
        torch.as_tensor(example.get("attention_mask", torch.ones_like(text)))
        for example, text in zip(examples, texts, strict=True)
    ]
    return {
        TOKENS: pad_sequence(texts, batch_first=True),
        "attention_mask": pad_sequence(masks, batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
    }
