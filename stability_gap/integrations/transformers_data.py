"""Batch test data as Hugging Face's `Trainer` and those of TRL do."""

import copy
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from stability_gap.errors import InputError, describe
from stability_gap.evaluation.batches import (
    IGNORED,
    LABEL_KEYS,
    TOKENS,
    TestBatch,
    map_tensors,
    tensors_in,
)
from stability_gap.evaluation.predictions import unwrapped
from stability_gap.evaluation.testset import Batching, collated
from stability_gap.integrations.transformers_evaluation import (
    TrainerCopy,
    is_of_trl,
    learns_preferences,
)

TRAINER_ADVICE = "Pass it to the callback: trainer.add_callback(GapCallback(..., trainer=trainer))"
_PREPARED = {"seq_lengths", "prompt_ids"}  # Columns that only TRL's own preparation makes.


class TrainerBatching(Batching):
    """Batch by a copy of the trainer, or without it as far as its loader and `args` tell.

    `own_loss` says whether batches are scored by the trainer's own loss. With None, only the
    pairs and ratings of TRL's trainers for preferences are, since they have no other.
    """

    def __init__(
        self,
        model: nn.Module,
        args: Any,
        loader: Any,
        trainer_copy: TrainerCopy | None,
        own_loss: bool | None,
    ) -> None:
        self._model = model
        self._args = args
        self._loader = loader
        self._trainer_copy = trainer_copy
        self._own_loss = own_loss
        self._has_preferences = learns_preferences(args)
        self._is_sft = is_of_trl(args) and not self._has_preferences

    def batches(self, dataset: Any, size: int | None) -> Iterable[Any]:
        columns = set(dataset[0]) if isinstance(dataset[0], Mapping) else set()
        if self._has_preferences and TOKENS in columns:
            return collated(dataset, size, _padded_texts)
        if self._has_preferences and self._own_loss is None and not self._trainer_copy:
            raise _needs_trainer("prepares these data, and has a loss of its own")
        try:
            batches = list(self._load(dataset, size, is_prepared=bool(columns & _PREPARED)))
        except InputError:
            raise
        except Exception as error:
            problem = (
                f"cannot batch examples with the columns {sorted(columns)} ({describe(error)})"
            )
            if self._trainer_copy:
                raise InputError(f"The trainer {problem}.") from error
            raise InputError(
                f"The trainer's collator {problem}. To prepare them, the trainer itself is needed. "
                f"{TRAINER_ADVICE}."
            ) from error
        if self._has_preferences and self._own_loss is None:
            return map(self._for_trainer, batches)
        return batches

    def kept(self, batch: Any) -> Any:
        if not isinstance(batch, Mapping):
            return batch
        if self._is_sft:
            batch = self._with_labels(batch)
        is_text = TOKENS in batch and "completion_mask" not in batch
        has_preferences = self._has_preferences and not is_text and "labels" not in batch
        if self._own_loss or (self._own_loss is None and has_preferences):
            return self._for_trainer(batch)
        return batch

    def _for_trainer(self, batch: Mapping[str, Any]) -> TestBatch:
        if not self._trainer_copy:
            raise _needs_trainer("scores these data by a loss of its own")
        inputs = map_tensors(lambda x: x.to("cpu", copy=True), dict(batch))
        rows = next(len(tensor) for tensor in tensors_in(inputs) if tensor.ndim)
        return TestBatch(inputs, torch.zeros(rows, dtype=torch.long), for_trainer=True)

    def _load(self, dataset: Any, size: int | None, is_prepared: bool) -> Iterator[Any]:
        if self._trainer_copy:
            collator = self._copy_collator(self._trainer_copy.trainer.data_collator)
            return self._trainer_copy.load(dataset, size, collator, is_prepared)
        collator = self._copy_collator(self._loader.collate_fn)
        used = self._used_columns()

        def trimmed(example: Any) -> Any:
            if self._is_sft:
                self._check_length(example)
                example = self._with_labels(example)
            if self._args.remove_unused_columns and isinstance(example, Mapping):
                return {key: value for key, value in example.items() if key in used}
            return example

        return collated(dataset, size, lambda examples: collator(list(map(trimmed, examples))))

    def _copy_collator(self, collator: Any) -> Any:
        """Copy a collator with its random state, but without the model that it may hold."""
        collator = copy.deepcopy(collator, {id(part): part for part in self._model.modules()})
        masking = getattr(collator, "data_collator", collator)
        if getattr(masking, "seed", None) is not None and hasattr(masking, "generator"):
            masking.generator = None  # It starts afresh from its seed, whatever it has masked.
        return collator

    def _used_columns(self) -> set[str]:
        """Return the columns that the model takes, and those that the trainer keeps to train on."""
        base = getattr(self._model, "get_base_model", lambda: unwrapped(self._model))()
        used = {*inspect.signature(base.forward).parameters, *LABEL_KEYS, "label_ids"}
        used |= set(self._args.label_names or [])
        used |= set(getattr(self._loader.dataset, "column_names", None) or [])
        used |= set(getattr(self._loader.collate_fn, "signature_columns", []))
        return used | _PREPARED if is_of_trl(self._args) else used

    def _check_length(self, example: Mapping[str, Any]) -> None:
        limit = self._args.max_length
        if limit is not None and len(example.get(TOKENS, ())) > limit:
            raise _needs_trainer(f"cuts or splits texts of more than {limit} tokens")

    def _with_labels(self, texts: Mapping[str, Any]) -> Mapping[str, Any]:
        """Turn the masks of a tokenized example or batch into labels, as `SFTTrainer` does."""
        masks = [key for key in ("assistant_masks", "completion_mask") if key in texts]
        if "labels" in texts or TOKENS not in texts or not masks:
            return texts
        labels = torch.as_tensor(texts[TOKENS])
        for key in masks:
            if key == "assistant_masks" or self._scores_only_completions():
                labels = labels.masked_fill(torch.as_tensor(texts[key]) == 0, IGNORED)
        others = {key: value for key, value in texts.items() if key not in masks}
        return others | {"labels": labels.tolist() if labels.ndim == 1 else labels}

    def _scores_only_completions(self) -> bool:
        """Where the arguments leave it open, the trainer has decided by its training data."""
        if self._trainer_copy:
            return self._trainer_copy.trainer.completion_only_loss
        if self._args.completion_only_loss is not None:
            return self._args.completion_only_loss
        trained = self._loader.dataset
        if not hasattr(trained, "__len__") or "labels" not in trained[0]:
            raise _needs_trainer("alone knows whether it scores the prompts")
        return IGNORED in trained[0]["labels"]


def _needs_trainer(reason: str) -> InputError:
    return InputError(f"The trainer {reason}. {TRAINER_ADVICE}.")


def _padded_texts(examples: list[Any]) -> dict[str, torch.Tensor]:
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
