"""The callback for Hugging Face's `Trainer`, and for those of TRL."""

import dataclasses
from typing import Any

from torch import nn
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from stability_gap.errors import InputError
from stability_gap.evaluation.batches import TestBatch
from stability_gap.integrations.base import BaseCallback, Fit
from stability_gap.integrations.plan import Switches
from stability_gap.integrations.resuming import CHECKPOINT_KEY
from stability_gap.integrations.trainer_settings import (
    TrainerSettings,
    optimizer_settings,
    relevant,
)
from stability_gap.integrations.transformers_data import TrainerBatching
from stability_gap.integrations.transformers_evaluation import TrainerCopy, check_task
from stability_gap.metrics.scores import LOSS, PERPLEXITY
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

    Args:
        trainer: The trainer that gets this callback. It prepares and batches the test data, and
            the callback checks its evaluation against the trainer's before the first update. For
            a further task with another trainer, set the attribute `trainer`.
        own_loss: True records the trainer's own loss, and False the plain cross-entropy even if
            the trainer's differs. By default, preferences get the trainer's loss, and all else
            the cross-entropy.

    Example:
        gap = GapCallback({"old": old_test, "new": new_test}, score="loss", trainer=trainer)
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
        if trainer is not None and not isinstance(trainer, Trainer):
            raise InputError(f"trainer must be a Trainer, not a {type(trainer).__name__}.")
        if own_loss and self._settings.score != LOSS:
            raise InputError('own_loss=True needs score="loss".')
        self.trainer = trainer
        self._own_loss = False if self._forward and own_loss is None else own_loss
        self._trainer_state: TrainerState | None = None  # Each training has a new one.

    def summary(self, brief: bool = True, *, tolerance: float | None = None) -> str:
        """Return the verdict and the metrics as text, or "" in a process that does not record."""
        is_other_process = self._trainer_state and not self._trainer_state.is_world_process_zero
        return "" if is_other_process else super().summary(brief, tolerance=tolerance)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        if self.trainer is not None and self.trainer.state is not state:
            raise InputError(
                "This callback was made for another trainer. Tell it of this one before you "
                "train: gap.trainer = trainer."
            )
        if self._log and not isinstance(self._logging_trainer(), Trainer):
            raise InputError(
                "To log, the callback needs the trainer. Pass trainer= or log=trainer."
            )
        if args.fsdp or args.deepspeed or getattr(args, "parallelism_config", None):
            raise InputError("GapCallback evaluates on one process, so it needs a whole model.")
        self._use_defaults(args.seed, args.per_device_eval_batch_size)
        self._trainer_state = state
        # A callback is not told of the trainer's others, but all get this training's `state`.
        folders = vars(state).setdefault("_gap_folders", {})
        folders[id(self)] = self._plain_folder
        self._refuse_same_folder(folders.values())
        model = given["model"]
        optimizer = given["optimizer"]
        settings = _settings(args, model, optimizer)
        if self._own_loss:
            settings["own_loss"] = True
        if not state.is_world_process_zero:
            self._settings = self._settings.with_trainer(self._settings.trainer or settings)
            return
        loader = given["train_dataloader"]
        fit = Fit(
            model=model,
            optimizers=[optimizer],
            settings=settings,
            step=state.global_step,
            last_step=state.max_steps,
            saved=list(_checkpointed(state).values()),
            batching=TrainerBatching(model, args, loader, self._trainer_copy(), self._own_loss),
        )
        self._begin(fit)
        self._pass_to_loggers(control)  # The other callbacks have yet to read the checkpoint.

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        if self._recorder:
            self._update()
            self._start_due_tasks()
            self._log_and_save(state, control)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        # Early stopping may end the training here, and `on_train_end` then sees other weights.
        if self._recorder and args.load_best_model_at_end and not self._recorder.latest:
            self._recorder.end_task()
            self._log_and_save(state, control)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        if self._recorder:
            self._end()

    def _trainer_copy(self) -> TrainerCopy | None:
        return (
            None
            if self.trainer is None
            else TrainerCopy(self.trainer, smooths=bool(self._own_loss))
        )

    def _predict(self, model: nn.Module, batch: TestBatch, task: int) -> Any:
        if not batch.for_trainer:
            return super()._predict(model, batch, task)
        trainer_copy = self._trainer_copy()
        loss = trainer_copy.loss(model, batch.inputs) if trainer_copy else None
        if loss is None:
            raise InputError(f"The trainer gives no loss for a batch of {list(batch.inputs)}.")
        return loss

    def _check_evaluation(self, tasks: RecordedTasks) -> None:
        trainer_copy = self._trainer_copy()
        score = self._settings.score
        if score != LOSS and any(b.for_trainer for test in self._tests for b in test.batches):
            raise InputError(
                f"These test data have no {score.name}, only the trainer's own loss. "
                'Pass score="loss".'
            )
        if trainer_copy is None or self._forward:
            return
        compares_loss = score in (LOSS, PERPLEXITY) and self._own_loss is None
        for task, test in enumerate(self._tests):
            if test.batches:
                check_task(trainer_copy, tasks, test, f"task {task + 1}", compares_loss)

    def _log_and_save(self, state: TrainerState, control: TrainerControl) -> None:
        """Give this step's scores to the loggers, and the recording to the next checkpoint."""
        _checkpointed(state)[self.folder.name] = self._saved()
        self._pass_to_loggers(control)

    def _logging_trainer(self) -> Any:
        return self.trainer if self._log is True else self._log

    def _pass_to_loggers(self, control: TrainerControl) -> None:
        if logs := self._logs():
            should_log = control.should_log  # Logging clears it, and the training loss is due too.
            Trainer.log(self._logging_trainer(), logs)  # TRL's own would drain its running metrics.
            control.should_log = should_log


def _checkpointed(state: TrainerState) -> Any:
    """Return each callback's `Saved` by its run, in the dict that goes into trainer_state.json.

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
