"""The callback for Lightning's `Trainer`, from the package `lightning` or `pytorch_lightning`."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stability_gap.errors import InputError
from stability_gap.evaluation.batches import TestBatch, map_tensors
from stability_gap.evaluation.predictions import FORWARD_ADVICE
from stability_gap.evaluation.testset import Batching
from stability_gap.integrations.base import BaseCallback, Fit
from stability_gap.integrations.lightning_validation import (
    FirstLayerCheck,
    Validation,
    is_own,
    validating,
)
from stability_gap.integrations.plan import EACH_FIT, Switches
from stability_gap.integrations.resuming import CHECKPOINT_KEY, Saved
from stability_gap.integrations.trainer_settings import (
    TrainerSettings,
    arguments_of,
    optimizer_settings,
    relevant,
    remedy_settings,
)
from stability_gap.recording.tasks import RecordedTasks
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
        self._module: Any = None
        self._loaded: dict[str, Any] = {}  # From the checkpoint that this fit resumes.
        self._fit_settings: TrainerSettings = {}
        self._has_begun = False  # Whether this fit has reached its first batch.
        self._had_last_batch = False
        self._validation: Validation | None = None
        self._first_layer: FirstLayerCheck | None = None  # Until a fit's first backward pass.
        # The name of the run's folder, where the process that has spawned this one can read it.
        self._shared_name = torch.zeros(255, dtype=torch.uint8).share_memory_()

    @property
    def folder(self) -> Path:
        """The run's folder. Its name follows from the trainer's settings, so read it afterwards."""
        name = bytes(self._shared_name.tolist()).rstrip(b"\0").decode()
        return super().folder.with_name(name) if name and not self._recording else super().folder

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._loaded = {}
        self._has_begun = False
        self._had_last_batch = False
        self._first_layer = None
        if stage != "fit":
            return
        _check_strategy(trainer)
        if self._calls_forward and not is_own(pl_module.forward):
            raise InputError(
                f"{type(pl_module).__name__} has no forward method to evaluate it with. Add one, "
                f"or tell the callback. {FORWARD_ADVICE} the model's output."
            )
        if self._log and not trainer.loggers:
            raise InputError("log=True needs a logger, and the Trainer has none.")
        spawns = _is_instance(trainer.strategy.launcher, "_MultiProcessingLauncher")
        if spawns and self._switches == EACH_FIT:
            raise InputError(
                f'switches="{EACH_FIT}" cannot work with a strategy that spawns or forks: each fit '
                'gets a copy of the callback. Use strategy="ddp", or a list of switches.'
            )
        self._module = pl_module
        for averaging in _callbacks(trainer, "WeightAveraging"):
            _move_behind(trainer, self, averaging)  # It updates the average in the same hook.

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
            is_validated = self._validation and self._validation.is_known
            if self._open and self._calls_forward and not is_validated:
                self._first_layer = FirstLayerCheck(self._open.tasks, args[0])
        self._start_due_tasks()
        self._log_scores(trainer)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Any) -> None:
        if self._open and (check := self._first_layer):
            self._first_layer = None
            with self._open.tasks.ranks.together():
                check.finish()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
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
        if self._open:
            self._open.last_steps.evaluate()
        if saved := self._saved():
            state = saved["recording"]
            state["rows"] = {step: list(row) for step, row in state["rows"].items()}
            if self._open and self._is_over(trainer):
                state["end"] = state["step"]
            checkpoint.setdefault(CHECKPOINT_KEY, {})[state["run"]] = saved

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._open:
            self._end(self._open)
            self._log_scores(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        states = (Saved.from_dict(saved).state for saved in self._loaded.values())
        settings = replace(self._settings, seed=self._seed_for(_global_seed()))
        # A fit that is resumed from its last checkpoint has no batch, but must store its run.
        if not self._has_begun and any(map(settings.has_made, states)):
            self._has_begun = True
            self._begin_fit(trainer, trainer.global_step)
            self.on_train_end(trainer, pl_module)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self._first_layer:
            self._first_layer.stop()
        self._abort(exception)

    @property
    def _calls_forward(self) -> bool:
        return self._test_data is not None and not self._settings.forward

    def _begin_fit(self, trainer: Trainer, last_step: int | None) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        loader = trainer.train_dataloader
        remedies = remedy_settings(callbacks, getattr(loader, "dataset", None))
        settings = self._fit_settings | {"remedies": remedies}
        if batch_size := getattr(loader, "batch_size", None):
            settings["batch_size"] = batch_size
        fit = Fit(
            model=trainer.lightning_module,
            optimizers=trainer.optimizers,
            settings=settings,
            batching=_LightningBatching(trainer),
            step=trainer.global_step,
            last_step=last_step,
            saved=self._loaded.values(),
            callbacks=callbacks,
            is_distributed=trainer.world_size > 1,
            seed=_global_seed(),
            may_stop_early=bool(_callbacks(trainer, "EarlyStopping", "Timer")),
        )
        self._begin(fit)
        if trainer.is_global_zero:
            name = self.folder.name.encode().ljust(len(self._shared_name), b"\0")
            self._shared_name.copy_(torch.tensor(list(name)))

    def _record_update(self, trainer: Trainer) -> None:
        """Take in the update since the last call, if there was one."""
        recording = self._open
        if not recording:
            return
        updates = trainer.global_step - self._trainer_step
        if updates not in (0, 1):
            raise InputError(
                f"One batch moved trainer.global_step by {updates}, and the model can be "
                "evaluated only between batches. If its optimizers make one update together, "
                "step all but one as `optimizer.optimizer.step()`, which Lightning does not count."
            )
        if updates:
            recording.advance()
        if self._should_stop:
            trainer.should_stop = True
            trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
        if self._is_over(trainer):  # Before a checkpoint is written, or weights are averaged.
            recording.end_task()
        self._log_scores(trainer)

    def _is_over(self, trainer: Trainer) -> bool:
        """Say whether this fit's task has had its last update.

        A task that has run out of time or of its budget has not, and goes on from its checkpoint.
        """
        if self._had_last_batch or trainer.global_step == trainer.max_steps:
            return True
        if self._should_stop or not (trainer.should_stop and trainer.fit_loop._can_stop_early):
            return False
        timers = _callbacks(trainer, "Timer")
        is_out_of_time = any((timer.time_remaining() or 0) < 0 for timer in timers)
        return not trainer.strategy.broadcast(is_out_of_time)  # Each rank has its own clock.

    def _log_scores(self, trainer: Trainer) -> None:
        for step, logs in self._take_logs().items():
            for logger in trainer.loggers:
                logger.log_metrics(logs, step)

    def _check_evaluation(self, tasks: RecordedTasks) -> None:
        self._validation = None
        batch = next((test.batches[0] for test in self._tests if test.batches), None)
        if batch and self._calls_forward:
            precision = self._module.trainer.precision_plugin
            batch = replace(batch, inputs=precision.convert_input(batch.inputs))
            with tasks.measuring(), precision.val_step_context():
                self._validation = Validation(self._module, batch)

    def _predict(self, model: nn.Module, batch: TestBatch, task: int) -> Any:
        precision = self._module.trainer.precision_plugin
        batch = replace(batch, inputs=precision.convert_input(batch.inputs))
        with precision.val_step_context():
            if self._validation and self._validation.differs:
                return self._validation.outputs(batch)
            return super()._predict(model, batch, task)

    def _averaged_weights(self) -> Weights:
        for averaging in _callbacks(self._module.trainer, "WeightAveraging"):
            average = tensors(averaging._average_model.module)
            pairs = zip(tensors(self._module), average, strict=False)
            return [(tensor, values.detach().to(tensor)) for tensor, values in pairs]
        return ()


@dataclass
class _LightningBatching(Batching):
    """Pass each test batch through the hooks that a validation batch passes."""

    trainer: Trainer

    def kept(self, batch: Any) -> Any:
        trainer = self.trainer
        module = self.trainer.lightning_module
        # A hook may write into the batch, which from a data loader is a list.
        batch = map_tensors(Tensor.clone, list(batch) if type(batch) is tuple else batch)
        with validating(module), isolated(module, undo_hooks=False), eval_mode(module):
            batch = trainer.precision_plugin.convert_input(batch)
            batch = module._on_before_batch_transfer(batch)
            batch = trainer.strategy.batch_to_device(batch, module.device)
            return map_tensors(Tensor.cpu, batch)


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
    if _is_instance(callback, "EMAWeightAveraging"):  # It keeps its decay only inside a function.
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


def _check_strategy(trainer: Trainer) -> None:
    strategy = trainer.strategy
    is_served = _is_instance(strategy, "SingleDeviceStrategy", "DDPStrategy")
    if _is_instance(strategy, "ModelParallelStrategy"):
        is_served = vars(strategy)["_tensor_parallel_size"] == 1
    if not is_served or _is_instance(strategy, "DeepSpeedStrategy", "XLAStrategy"):
        raise InputError(
            "GapCallback serves one device, DDP, and FSDP2 by ModelParallelStrategy with "
            f"tensor_parallel_size=1, and not this {type(strategy).__name__}."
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
