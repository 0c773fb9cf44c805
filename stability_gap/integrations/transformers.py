"""The callback for Hugging Face's `Trainer`, and for those of TRL."""

import dataclasses
import warnings
from typing import Any

from torch import distributed, nn
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from stability_gap.errors import InputError, RunWarning
from stability_gap.evaluation.batches import TestBatch
from stability_gap.integrations.base import BaseCallback, Fit
from stability_gap.integrations.plan import Switches
from stability_gap.integrations.resuming import CHECKPOINT_KEY
from stability_gap.integrations.trainer_settings import (
    TrainerSettings,
    optimizer_settings,
    relevant,
    remedy_settings,
)
from stability_gap.integrations.transformers_check import compare_with_trainer
from stability_gap.integrations.transformers_trainer import (
    TrainerBatching,
    learns_preferences,
    prediction_step,
)
from stability_gap.metrics.scores import LOSS, PERPLEXITY
from stability_gap.recording.optimizers import callers
from stability_gap.recording.sharding import sharded_modules
from stability_gap.recording.tasks import RecordedTasks

# Those of `TrainingArguments` that affect the training. A subclass's own all count.
_ARGUMENTS = """
    learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps warmup_ratio weight_decay
    optim optim_args optim_target_modules adam_beta1 adam_beta2 adam_epsilon max_grad_norm
    max_steps num_train_epochs train_batch_size gradient_accumulation_steps world_size bf16 fp16
    label_smoothing_factor neftune_noise_alpha dataloader_drop_last train_sampling_strategy
""".split()  # noqa: SIM905


class GapCallback(BaseCallback, TrainerCallback):
    """Record the stability gap while a `Trainer` trains. `BaseCallback` lists the other arguments.

    The trainer prepares and batches the test data. Before the first update, the callback compares
    its own evaluation with the trainer's, and warns of a difference.

    Args:
        trainer: The trainer that gets this callback. With it, such a difference is an error.
        own_loss: True records the trainer's own loss, and False the plain cross-entropy even if
            the trainer's differs. By default, preferences get the trainer's loss, and all else
            the cross-entropy.

    Example:
        gap = GapCallback({"old": old_test, "new": new_test}, score="loss")
        trainer.add_callback(gap)
    """

    _heads_may_grow = False

    def __init__(
        self,
        test_data: Any = None,
        switches: Switches = None,
        *,
        trainer: Trainer | None = None,
        own_loss: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(test_data, switches, **options)
        if own_loss and self._settings.score != LOSS:
            raise InputError('own_loss=True needs score="loss".')
        self._own_loss = False if self._settings.forward and own_loss is None else own_loss
        self._refuses_differences = trainer is not None
        self._trainer: Any = None  # That of the latest training.

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        self._trainer = trainer = _trainer_of(state)
        _check_parallelism(trainer)
        callbacks = trainer.callback_handler.callbacks
        settings = _settings(args, given["model"], given["optimizer"])
        settings["remedies"] = remedy_settings(callbacks, trainer.train_dataset)
        if self._own_loss:
            settings["own_loss"] = True
        fit = Fit(
            model=given["model"],
            optimizers=[given["optimizer"]],
            settings=settings,
            batching=TrainerBatching(trainer, self._own_loss),
            step=state.global_step,
            last_step=state.max_steps,
            saved=_checkpointed(state).values(),
            callbacks=callbacks,
            is_distributed=args.world_size > 1,
            seed=args.seed,
        )
        self._begin(fit)
        self._log_scores(control)  # The other callbacks have yet to read the checkpoint.

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        if self._open:
            self._open.advance()
            self._start_due_tasks()
            self._report(state, control)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        # Early stopping may end the training here, and `on_train_end` then sees other weights.
        if self._open and args.load_best_model_at_end and self._open.ends_early:
            self._open.end_task()
            self._report(state, control)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        if self._open:
            self._end(self._open)

    def _predict(self, model: nn.Module, batch: TestBatch, task: int) -> Any:
        if not batch.for_trainer:
            return super()._predict(model, batch, task)
        loss, _ = prediction_step(self._trainer, batch.inputs)
        if loss is None:
            raise InputError(f"The trainer gives no loss for a batch of {list(batch.inputs)}.")
        return loss

    def _check_evaluation(self, tasks: RecordedTasks) -> None:
        score = self._settings.score
        tests = [test for test in self._tests if test.batches]
        needs_own_loss = any(test.batches[0].for_trainer for test in tests)
        if needs_own_loss and tasks.is_sharded:
            raise InputError("A trainer's own loss cannot be recorded for a sharded model.")
        if needs_own_loss and score != LOSS:
            raise InputError(
                f"These test data have no {score.name}, only the trainer's own loss. "
                'Pass score="loss".'
            )
        if self._settings.forward or learns_preferences(self._trainer):
            return
        compares_loss = score in (LOSS, PERPLEXITY) and self._own_loss is None
        for test in tests:
            difference = compare_with_trainer(self._trainer, tasks, test, compares_loss)
            if difference and self._refuses_differences:
                raise InputError(difference)
            if difference:
                warnings.warn(difference, RunWarning, stacklevel=2)

    def _report(self, state: TrainerState, control: TrainerControl) -> None:
        """Tell the next checkpoint, the trainer and the loggers of this step."""
        _checkpointed(state)[self.folder.name] = self._saved()
        control.should_training_stop |= self._should_stop
        self._log_scores(control)

    def _log_scores(self, control: TrainerControl) -> None:
        if logs := self._take_logs():
            should_log = control.should_log  # Logging clears it, and the training loss is due too.
            Trainer.log(self._trainer, logs[max(logs)])  # TRL's own would drain its metrics.
            control.should_log = should_log


def _trainer_of(state: TrainerState) -> Trainer:
    """Return the trainer that is calling. A callback is not told it, but only it has this state."""
    for caller in callers("train"):
        if isinstance(caller, Trainer) and caller.state is state:
            return caller
    raise InputError(
        "GapCallback works only within the train() of Hugging Face's Trainer or of a subclass. "
        "In another loop, use stability_gap.Recorder."
    )


def _check_parallelism(trainer: Any) -> None:
    args = trainer.args
    is_spread = args.fsdp or getattr(trainer, "is_distributed_loading_by_transformers", False)
    if (
        args.deepspeed
        or trainer.is_deepspeed_enabled
        or getattr(args, "parallelism_config", None)
        or (is_spread and not sharded_modules(trainer.model))
        or (args.world_size > 1 and not distributed.is_initialized())
    ):
        raise InputError(
            "GapCallback serves one device, DDP and FSDP2, and not DeepSpeed, FSDP1, XLA or a "
            "model that is split otherwise."
        )


def _checkpointed(state: TrainerState) -> Any:
    """Return what each callback saves, by its run. The dict goes into trainer_state.json.

    `ExportableState` would not do: it rebuilds a callback from JSON, which cannot hold test data.
    """
    states: Any = state.stateful_callbacks
    return states.setdefault(CHECKPOINT_KEY, {})


def _settings(args: TrainingArguments, model: nn.Module, optimizer: Any) -> TrainerSettings:
    """Return what affects the training. The number of trained parameters tells adapters apart."""
    common = {field.name for field in dataclasses.fields(TrainingArguments)}
    added = [field.name for field in dataclasses.fields(args) if field.name not in common]
    names = [name for name in [*_ARGUMENTS, *added] if hasattr(args, name)]
    settings = relevant({name: getattr(args, name) for name in names})
    settings["trained_parameters"] = sum(p.numel() for p in model.parameters() if p.requires_grad)
    # The optimizer may be the user's own. What it repeats of the arguments is left out.
    stated = {
        "lr": args.learning_rate,
        "betas": [args.adam_beta1, args.adam_beta2],
        "eps": args.adam_epsilon,
        "weight_decay": [args.weight_decay, 0] if args.weight_decay else 0,
    }
    own = optimizer_settings(optimizer).items()
    settings["optimizer"] = {key: value for key, value in own if stated.get(key, ...) != value}
    return settings
