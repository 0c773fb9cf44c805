"""The callback for Lightning's `Trainer`, from the package `lightning` or `pytorch_lightning`."""

from __future__ import annotations

import copy
import math
import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stability_gap.errors import InputError
from stability_gap.evaluation.batches import TestBatch, map_tensors
from stability_gap.evaluation.predictions import FORWARD_ADVICE
from stability_gap.evaluation.testset import Batching
from stability_gap.integrations.base import BaseCallback, Fit, folders_of
from stability_gap.integrations.lightning_validation import ValidatedOutputs, watch_first_layer
from stability_gap.integrations.plan import EACH_FIT, Switches
from stability_gap.integrations.resuming import CHECKPOINT_KEY, Saved, ended, read_saved
from stability_gap.integrations.trainer_settings import (
    TrainerSettings,
    arguments_of,
    optimizer_settings,
    relevant,
)
from stability_gap.utils.isolation import Weights, eval_mode, isolated, tensors

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
except ModuleNotFoundError:
    from pytorch_lightning import Callback, LightningModule, Trainer  # type: ignore[assignment]


class GapCallback(BaseCallback, Callback):
    """Record the stability gap while a `Trainer` fits. `BaseCallback` lists the arguments.

    A step is one of `trainer.global_step`. The module is evaluated as in a validation: with the
    trainer's precision and averaged weights, on batches that have passed its transfer hooks, and
    by the outputs that its `validation_step` scores. With `log=True`, each evaluation also goes
    to the trainer's loggers.

    Example:
        trainer = Trainer(callbacks=[GapCallback({"old": old_test, "new": new_test})])
    """

    def __init__(self, test_data: Any = None, switches: Switches = None, **options: Any) -> None:
        super().__init__(test_data, switches, **options)
        self._use_defaults(_global_seed())
        self._precision: Any = None  # The trainer's plugin.
        self._loaded: dict[str, Saved] = {}  # From the checkpoint that this fit resumes.
        self._has_begun = False  # Whether this fit has reached its first batch.
        self._had_last_batch = False
        self._module: Any = None
        self._averaging: Any = None  # The trainer's `WeightAveraging`.
        self._fit_settings: TrainerSettings = {}
        self._outputs = ValidatedOutputs()
        self._watching = ExitStack()  # Holds a hook during a fit's first training step.
        # The name of the run's folder, where the process that has spawned this one can read it.
        self._shared_name = torch.zeros(255, dtype=torch.uint8).share_memory_()

    @property
    def folder(self) -> Path:
        """The run's folder. Its name follows from the trainer's settings, so read it afterwards."""
        name = bytes(self._shared_name.tolist()).rstrip(b"\0").decode()
        return self._settings.folder.with_name(name) if name else self._settings.folder

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._loaded = {}
        self._has_begun = False
        self._had_last_batch = False
        if stage != "fit":
            return
        _check_strategy(trainer)
        if self._test_data is not None and not self._forward and _has_no_forward(pl_module):
            raise InputError(
                f"{type(pl_module).__name__} has no forward method to evaluate it with. Add one, "
                f"or tell the callback. {FORWARD_ADVICE} the model's output."
            )
        if self._log and not trainer.loggers:
            raise InputError("log=True needs a logger, and the Trainer has none.")
        if _is_instance(trainer.strategy.launcher, "_MultiProcessingLauncher"):
            self._check_as_copy()
        self._use_defaults(_global_seed())
        self._precision = trainer.precision_plugin
        self._module = pl_module
        self._outputs = ValidatedOutputs()
        self._averaging = next(iter(_callbacks(trainer, "WeightAveraging")), None)
        if self._averaging:
            _move_behind(trainer, self, self._averaging)  # It updates the average in the same hook.

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fit_settings = _settings(trainer)  # Before a checkpoint restores the optimizers.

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
            is_plain_call = self._test_data is not None and not self._forward
            if self._is_recording and is_plain_call and not self._outputs.are_verified:
                self._watching = watch_first_layer(pl_module, args[0])
        if self._is_recording:
            self._start_due_tasks()
            self._log_scores(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        self._watching.close()
        in_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        self._had_last_batch = trainer.is_last_batch and in_last_epoch
        self._record_update(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_begun and not (pl_module.automatic_optimization or trainer.global_step):
            raise InputError(
                "trainer.global_step is still 0 after an epoch, so the updates cannot be counted. "
                "Step an optimizer that self.optimizers() returns."
            )
        self._record_update(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._record_update(trainer)  # Whoever saves may be ahead of this callback.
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
            self._log_scores(trainer)
            self._end()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        states = (read_saved(saved)["recording"] for saved in self._loaded.values())
        if not self._has_begun and any(map(self._settings.has_made, states)):  # From its very end.
            self._has_begun = True
            self._begin_fit(trainer, trainer.global_step)
            self.on_train_end(trainer, pl_module)
        trainer.strategy.barrier()  # Any process may now read the run.

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._watching.close()
        if self._is_recording:
            self._abort(exception)

    def _check_as_copy(self) -> None:
        """Refuse what would have to get back to the callback in the main process."""
        if self._each_fit:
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
        self._shared_name.zero_()
        try:
            self._refuse_same_folder(folders_of(trainer.callbacks))  # type: ignore[attr-defined]
            if not self._evaluate:  # Its tasks are not known yet.
                self._plan.check_length(last_step)
            if _callbacks(trainer, "EarlyStopping", "Timer") and last_step != trainer.global_step:
                last_step = None
            if trainer.is_global_zero:
                self._begin(self._fit(trainer, last_step))
        except InputError as error:
            refusal = error
        outcome = (refusal and str(refusal), self._settings.folder.name)
        message, name = trainer.strategy.broadcast(outcome)
        self._shared_name[: len(name)] = torch.tensor(list(name.encode()))
        if message:
            raise refusal or InputError(message)

    def _fit(self, trainer: Trainer, last_step: int | None) -> Fit:
        batch_size = getattr(trainer.train_dataloader, "batch_size", None)
        return Fit(
            model=trainer.lightning_module,
            optimizers=trainer.optimizers,
            settings=self._fit_settings | ({"batch_size": batch_size} if batch_size else {}),
            step=trainer.global_step,
            last_step=last_step,
            saved=list(self._loaded.values()),
            batching=_LightningBatching(trainer),
        )

    def _record_update(self, trainer: Trainer) -> None:
        """Take in the update since the last call, if there was one."""
        if not self._is_recording:
            return
        assert self._recorder
        updates = trainer.global_step - self._clock.trainer_step(self._state()["step"])
        if updates not in (0, 1):
            raise InputError(
                f"One batch moved trainer.global_step by {updates}, and the model can be "
                "evaluated only between batches. If its optimizers make one update together, "
                "step all but one as `optimizer.optimizer.step()`, which Lightning does not count."
            )
        if updates:
            self._update()
        if self._is_over(trainer):  # Before a checkpoint is written, or weights are averaged.
            self._recorder.end_task()
        self._log_scores(trainer)

    def _is_over(self, trainer: Trainer) -> bool:
        """Say whether this fit has made its last update. One that is out of time is to go on."""
        timers = _callbacks(trainer, "Timer")
        is_out_of_time = any((timer.time_remaining() or 0) < 0 for timer in timers)
        stops_early = trainer.should_stop and trainer.fit_loop._can_stop_early
        is_complete = self._had_last_batch or trainer.global_step == trainer.max_steps
        return is_complete or (stops_early and not is_out_of_time)

    def _log_scores(self, trainer: Trainer) -> None:
        for step, logs in self._logs_by_step().items():
            for logger in trainer.loggers:
                logger.log_metrics(logs, step)

    def _predict(self, model: nn.Module, batch: TestBatch, task: int) -> Any:
        batch = replace(batch, inputs=self._precision.convert_input(batch.inputs))
        with self._precision.val_step_context():
            if self._forward:
                return self._forward(model, batch.inputs, task)
            return self._outputs.predict(model, batch, task)

    def _averaged_weights(self) -> Weights:
        if not self._averaging:
            return ()
        average = tensors(self._averaging._average_model.module)
        pairs = zip(tensors(self._module), average, strict=False)
        return [(tensor, values.detach().to(tensor)) for tensor, values in pairs]


@dataclass
class _LightningBatching(Batching):
    """Pass each test batch through the hooks that a validation batch passes."""

    trainer: Trainer

    def kept(self, batch: Any) -> Any:
        trainer = self.trainer
        module = self.trainer.lightning_module
        # A hook may write into the batch, which from a data loader is a list.
        batch = map_tensors(Tensor.clone, list(batch) if type(batch) is tuple else batch)
        stage = trainer.state.stage
        trainer.validating = True
        try:
            with isolated(module, undo_hooks=False), eval_mode(module):
                batch = trainer.precision_plugin.convert_input(batch)
                batch = module._on_before_batch_transfer(batch)
                batch = trainer.strategy.batch_to_device(batch, module.device)
                return map_tensors(Tensor.cpu, batch)
        finally:
            trainer.state.stage = stage


def _settings(trainer: Trainer) -> TrainerSettings:
    """Return what affects the training, of the trainer, its optimizers and its schedulers."""
    names = ["max_epochs", "max_steps", "accumulate_grad_batches", "precision", "world_size"]
    names += ["gradient_clip_val", "gradient_clip_algorithm", "limit_train_batches"]
    settings = relevant({name: getattr(trainer, name) for name in names})
    optimizers = [optimizer_settings(o, has_stepped=False) for o in trainer.optimizers]
    schedulers = [
        {"name": type(config.scheduler).__name__, **arguments_of(config.scheduler)}
        for config in trainer.lr_scheduler_configs
    ]
    averaging = _callbacks(trainer, "WeightAveraging", "StochasticWeightAveraging")
    parts = {
        "optimizer": optimizers,
        "scheduler": schedulers,
        "averaging": list(map(_averaging_settings, averaging)),
    }
    for kind, found in parts.items():
        settings[kind] = found[0] if found else None
        settings |= {f"{kind}_{number}": part for number, part in enumerate(found[1:], 2)}
    return settings


def _averaging_settings(callback: Any) -> TrainerSettings:
    settings = {"name": type(callback).__name__, **arguments_of(callback)}
    if _is_instance(
        callback, "EMAWeightAveraging"
    ):  # It keeps its decay only inside this function.
        one = torch.ones((), dtype=torch.float64)
        zero = torch.zeros((), dtype=torch.float64)
        settings["decay"] = float(callback._kwargs["avg_fn"](one, zero, 1))
    return settings


def _move_behind(trainer: Any, callback: Any, other: Any) -> None:
    """Make a new list, since Lightning is going through the old one."""
    callbacks = list(trainer.callbacks)
    if callbacks.index(callback) < callbacks.index(other):
        callbacks.remove(callback)
        callbacks.insert(callbacks.index(other) + 1, callback)
        trainer.callbacks = callbacks


def _global_seed() -> int:
    """Return the seed of `seed_everything`, or 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def _is_instance(thing: Any, *names: str) -> bool:
    """Like `isinstance`, by name, since each of Lightning's two packages has its own classes."""
    return any(kind.__name__ in names for kind in type(thing).__mro__)


def _callbacks(trainer: Any, *names: str) -> list[Any]:
    return [callback for callback in trainer.callbacks if _is_instance(callback, *names)]


def _has_no_forward(module: LightningModule) -> bool:
    return getattr(module.forward, "__qualname__", None) == "LightningModule.forward"


def _check_strategy(trainer: Trainer) -> None:
    strategy = trainer.strategy
    has_whole_model = _is_instance(strategy, "SingleDeviceStrategy", "DDPStrategy")
    if not has_whole_model or _is_instance(strategy, "DeepSpeedStrategy", "XLAStrategy"):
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
