"""When the remedies act in Hugging Face's `Trainer`, and how it batches data and takes a loss."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback

from stability_gap.errors import InputError
from stability_gap.integrations.remedies_base import Remedies
from stability_gap.integrations.transformers_trainer import with_sft_labels

STATE_FILE = "remedies.pt"


def batched(trainer: Trainer, data: Any) -> Any:
    """Return a dataset's loader, which batches it as the trainer does its training data."""
    if data is None or isinstance(data, DataLoader):
        return data
    collate = trainer._get_collator_with_removed_columns(trainer.data_collator)

    def collate_examples(examples: list[Any]) -> Any:
        return collate([with_sft_labels(trainer, example) for example in examples])

    return DataLoader(data, trainer.args.per_device_train_batch_size, collate_fn=collate_examples)


def attach(trainer: Trainer, remedies: Remedies) -> None:
    if any(isinstance(other, RemedyCallback) for other in trainer.callback_handler.callbacks):
        raise InputError("This trainer has remedies already. Give them all in one call.")
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or trainer.args.n_gpu > 1:
        raise InputError("Remedies serve one device or DDP: not DeepSpeed, FSDP or DataParallel.")
    training_step = trainer.training_step

    # No event of a callback lies between the last backward pass and the clipping.
    def mitigated_step(*arguments: Any, **options: Any) -> Tensor:
        loss = training_step(*arguments, **options)
        if trainer.accelerator.sync_gradients:
            scaler = trainer.accelerator.scaler
            remedies.mitigate(scaler.get_scale() if scaler else 1.0)
        return loss

    trainer.training_step = mitigated_step  # type: ignore[method-assign]
    trainer.add_callback(RemedyCallback(trainer, remedies))


class RemedyCallback(TrainerCallback):
    """Begin the remedies, end their updates, and keep their state in the trainer's checkpoints."""

    def __init__(self, trainer: Trainer, remedies: Remedies) -> None:
        self._trainer = trainer
        self._remedies = remedies
        self.recorded_settings = remedies.settings()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = self._trainer
        passes = args.gradient_accumulation_steps
        self._remedies.begin(trainer.model_wrapped, trainer.optimizer, self._loss, passes)
        if state.global_step:
            path = _state_path(args, state)
            if not path.exists():
                raise InputError(
                    f"To resume, the remedies need {path}. Keep the checkpoint in output_dir. To "
                    "begin a new task from its weights, load those into the model instead."
                )
            self._remedies.load_state_dict(torch.load(path, "cpu", weights_only=True))

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._remedies.end_update()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.should_save:
            torch.save(self._remedies.state_dict(), _state_path(args, state))

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._remedies.guard and state.is_world_process_zero:
            print(self._remedies.guard.summary())

    def _loss(self, model: nn.Module, batch: Any) -> Any:
        trainer = self._trainer
        # TRL's trainers count each loss into the metrics that they log next.
        counts = {
            k: v for k, v in vars(trainer).items() if k in ("_metrics", "_total_train_tokens")
        }
        vars(trainer).update(copy.deepcopy(counts))
        try:
            with trainer.compute_loss_context_manager():
                return trainer.compute_loss(model, trainer._prepare_inputs(batch))
        finally:
            vars(trainer).update(counts)


def _state_path(args: Any, state: Any) -> Path:
    return Path(args.output_dir) / f"checkpoint-{state.global_step}" / STATE_FILE
