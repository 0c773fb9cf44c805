"""The callback for Lightning's `Trainer`, from the package `lightning` or `pytorch_lightning`."""

from __future__ import annotations

import copy
import math
import os
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from stability_gap.errors import InputError
from stability_gap.integrations.base import BaseCallback
from stability_gap.integrations.plan import EACH_FIT, Switches
from stability_gap.integrations.resuming import CHECKPOINT_KEY, Saved, ended
from stability_gap.recording.batches import map_tensors
from stability_gap.recording.calling import FORWARD_ADVICE, Forward, call
from stability_gap.utils.isolation import evaluating

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
except ModuleNotFoundError:
    from pytorch_lightning import Callback, LightningModule, Trainer  # type: ignore[assignment]


class GapCallback(BaseCallback, Callback):
    """Record the stability gap while a `Trainer` fits. `BaseCallback` lists the arguments.

    A step is one of `trainer.global_step`. The module is called as in a validation: with the
    trainer's precision, on batches that have passed its transfer hooks. With `log=True`, each
    evaluation also goes to the trainer's loggers.

    Example:
        trainer = Trainer(callbacks=[GapCallback({"old": old_test, "new": new_test})])
    """

    def __init__(self, test_data: Any, switches: Switches = None, **options: Any) -> None:
        super().__init__(test_data, switches, **options)
        self._use_defaults(_global_seed())
        self._precision: Any = None  # The trainer's plugin.
        self._loaded: dict[str, Saved] = {}  # From the checkpoint that this fit resumes.
        self._has_begun = False  # Whether this fit has reached its first batch.
        self._had_last_batch = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._loaded, self._has_begun, self._had_last_batch = {}, False, False
        if stage != "fit":
            return
        _check_strategy(trainer)
        if not self._forward and _has_no_forward(pl_module):
            raise InputError(
                f"{type(pl_module).__name__} has no forward method to evaluate it with. Add one, "
                f"or tell the callback. {FORWARD_ADVICE} the model's output."
            )
        if self._log and not trainer.loggers:
            raise InputError("log=True needs a logger, and the Trainer has none.")
        if _is_a(trainer.strategy.launcher, "_MultiProcessingLauncher"):
            self._check_as_copy()
        self._use_defaults(_global_seed())
        self._precision = trainer.precision_plugin

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._loaded = checkpoint.get(CHECKPOINT_KEY, {})

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any
    ) -> None:
        # Tasks start as late as this, since the module may grow a head when an epoch starts.
        if not self._has_begun and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._has_begun = True
            self._begin_fit(trainer, _last_step(trainer, batch_index=args[1]))
        if self._is_recording:
            self._start_due_tasks()
            self._pass_on(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        in_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        self._had_last_batch = trainer.is_last_batch and in_last_epoch
        self._catch_up(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_begun and not (pl_module.automatic_optimization or trainer.global_step):
            raise InputError(
                "trainer.global_step is still 0 after an epoch, so the updates cannot be counted. "
                "Step an optimizer that self.optimizers() returns."
            )
        self._catch_up(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._catch_up(trainer)  # Whoever saves may be ahead of this callback.
        if self._loaded and not self._has_begun:
            checkpoint[CHECKPOINT_KEY] = self._loaded
            return
        if self._recorder:
            self._recorder.timeline.skipped.evaluate()
        if saved := copy.deepcopy(self._saved()):
            if self._is_recording and self._is_over(trainer):
                saved["recording"] = ended(saved["recording"])
            checkpoint.setdefault(CHECKPOINT_KEY, {})[saved["recording"]["run"]] = saved

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_recording:
            self._keep_ended()
            self._pass_on(trainer)
            self._end()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.folder.name in self._loaded and not self._has_begun:  # Resumed from its very end.
            self._has_begun = True
            self._begin_fit(trainer, trainer.global_step)
            self.on_train_end(trainer, pl_module)
        trainer.strategy.barrier()  # Any process may now read the run.

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self._is_recording:
            self._abort(exception)

    def _check_as_copy(self) -> None:
        """Refuse what would have to get back to the callback in the main process."""
        if self._plan.each_fit:
            raise InputError(
                f'switches="{EACH_FIT}" cannot work with a strategy that spawns or forks: each fit '
                'gets a copy of the callback. Use strategy="ddp", or a list of switches.'
            )
        if self._seed is None and self._settings.seed != _global_seed():
            raise InputError(
                "With a strategy that spawns or forks, call seed_everything before you make the "
                "callback, or pass it seed=..."
            )

    def _begin_fit(self, trainer: Trainer, last_step: int | None) -> None:
        """Begin on the first process. A refusal is raised in all, or the others would wait."""
        refusal = None
        try:
            self._refuse_twins(trainer.callbacks)  # type: ignore[attr-defined]
            self._plan.check_length(last_step)
            if _callbacks(trainer, "EarlyStopping", "Timer") and last_step != trainer.global_step:
                last_step = None
            if trainer.is_global_zero:
                model, transform = trainer.lightning_module, partial(_transferred, trainer)
                saved = list(self._loaded.values())
                self._begin(model, trainer.global_step, last_step, saved, None, transform)
        except InputError as error:
            refusal = error
        if message := trainer.strategy.broadcast(refusal and str(refusal)):
            raise refusal or InputError(message)

    def _catch_up(self, trainer: Trainer) -> None:
        """Take in the update since the last call, if there was one."""
        if not self._is_recording:
            return
        assert self._recorder
        updates = trainer.global_step - self._first_step - self._state()["step"]
        if updates not in (0, 1):
            raise InputError(
                f"One batch moved trainer.global_step by {updates}, and the model can be "
                "evaluated only between batches. If its optimizers make one update together, "
                "step all but one as `optimizer.optimizer.step()`, which Lightning does not count."
            )
        if updates:
            self._recorder.step()
        if self._is_over(trainer):  # Before a checkpoint is written, or weights are averaged.
            self._recorder.end_task()
        self._pass_on(trainer)

    def _is_over(self, trainer: Trainer) -> bool:
        """Say whether this fit has made its last update. One that is out of time is to go on."""
        timers = _callbacks(trainer, "Timer")
        is_out_of_time = any((timer.time_remaining() or 0) < 0 for timer in timers)
        stops_early = trainer.should_stop and trainer.fit_loop._can_stop_early
        is_complete = self._had_last_batch or trainer.global_step == trainer.max_steps
        return is_complete or (stops_early and not is_out_of_time)

    def _pass_on(self, trainer: Trainer) -> None:
        for step, logs in self._logs_by_step().items():
            for logger in trainer.loggers:
                logger.log_metrics(logs, step)

    def _forward_function(self) -> Forward:
        def forward(model: nn.Module, inputs: Any, task: int) -> Any:
            inputs = self._precision.convert_input(inputs)
            with self._precision.val_step_context():
                if self._forward:
                    return self._forward(model, inputs, task)
                return call(model, replace(self._tests[task].batches[0], inputs=inputs))

        return forward


def _global_seed() -> int:
    """Return the seed of `seed_everything`, or 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def _is_a(thing: Any, *names: str) -> bool:
    """Like `isinstance`, by name, since each of Lightning's two packages has its own classes."""
    return any(kind.__name__ in names for kind in type(thing).__mro__)


def _callbacks(trainer: Any, *names: str) -> list[Any]:
    return [callback for callback in trainer.callbacks if _is_a(callback, *names)]


def _has_no_forward(module: LightningModule) -> bool:
    return getattr(module.forward, "__qualname__", None) == "LightningModule.forward"


def _check_strategy(trainer: Trainer) -> None:
    strategy = trainer.strategy
    has_whole_model = _is_a(strategy, "SingleDeviceStrategy", "DDPStrategy")
    if not has_whole_model or _is_a(strategy, "DeepSpeedStrategy", "XLAStrategy"):
        raise InputError(
            "GapCallback evaluates on one process, so it needs a whole model there: one device "
            f"or DDP, not {type(strategy).__name__}."
        )


def _last_step(trainer: Trainer, batch_index: int) -> int | None:
    """Return the step at which the fit ends unless it is stopped, or None if that is unknown.

    `estimated_stepping_batches` takes every epoch, those of earlier fits too, to be like this one.
    """
    max_steps = None if trainer.max_steps == -1 else trainer.max_steps
    if trainer.max_epochs in (None, -1):
        return max_steps
    if (
        not trainer.lightning_module.automatic_optimization
        or math.isinf(trainer.num_training_batches)
        or trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        or _callbacks(trainer, "GradientAccumulationScheduler")
    ):
        return None
    per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
    epoch_start = trainer.global_step - batch_index // trainer.accumulate_grad_batches
    last_step = epoch_start + per_epoch * (trainer.max_epochs - trainer.current_epoch)
    return min(last_step, max_steps or last_step)


def _transferred(trainer: Trainer, batch: Any) -> Any:
    """Pass a test batch through the hooks that a validation batch passes."""
    module = trainer.lightning_module
    # A hook may write into the batch, which from a data loader is a list.
    batch = map_tensors(Tensor.clone, list(batch) if type(batch) is tuple else batch)
    stage, trainer.validating = trainer.state.stage, True
    try:
        with evaluating(module):
            batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
            return map_tensors(Tensor.cpu, trainer.strategy.batch_to_device(batch, module.device))
    finally:
        trainer.state.stage = stage
