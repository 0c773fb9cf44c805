"""When the remedies act in Lightning's `Trainer`, and how a module takes its loss."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from stability_gap.errors import InputError
from stability_gap.integrations.remedies_base import Remedies

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
except ModuleNotFoundError:
    from pytorch_lightning import Callback, LightningModule, Trainer  # type: ignore[assignment]

_SERVED = {"SingleDeviceStrategy", "DDPStrategy"}
_NOT_SERVED = {"DeepSpeedStrategy", "XLAStrategy", "SingleDeviceXLAStrategy"}  # Their subclasses.
_TRANSFER_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")


def batched(trainer: Trainer, data: Any) -> Any:
    """Return the data as they are. Lightning leaves the batching to the user's loaders."""
    return data


def attach(trainer: Any, remedies: Remedies) -> None:
    if any(isinstance(other, RemedyCallback) for other in trainer.callbacks):
        raise InputError("This trainer has remedies already. Give them all in one call.")
    kinds = _class_names(trainer.strategy)
    if _SERVED.isdisjoint(kinds) or not _NOT_SERVED.isdisjoint(kinds):
        raise InputError(f"Remedies serve one device or DDP, and not {kinds[0]}.")
    trainer.callbacks.insert(0, RemedyCallback(remedies))  # The others see the guarded weights.


class RemedyCallback(Callback):
    """Call the remedies in each update, and keep their state in the trainer's checkpoints."""

    def __init__(self, remedies: Remedies) -> None:
        self._remedies = remedies
        self.recorded_settings = remedies.settings()
        self._saved: dict[str, Any] | None = None  # From the checkpoint that the fit resumes.
        self._step: int | None = None  # The trainer's, after the last update.

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not module.automatic_optimization:
            raise InputError("Remedies need automatic optimization. Use a Guard or a Mitigator.")
        (optimizer,) = trainer.optimizers
        model = trainer.strategy.model
        assert model
        passes = trainer.accumulate_grad_batches
        self._remedies.begin(model, optimizer, _training_loss, passes, _converts_batches(trainer))
        averages = ("WeightAveraging" in _class_names(other) for other in trainer.callbacks)  # type: ignore[attr-defined]
        if self._remedies.guard and any(averages):
            raise InputError("The guard holds the weights in training, and not WeightAveraging's.")
        if self._saved:
            self._remedies.load_state_dict(self._saved)
        self._saved = None
        self._step = trainer.global_step

    def on_after_backward(self, trainer: Trainer, module: LightningModule) -> None:
        # A gradient scaler has not looked for an overflow yet, and so sees one in the replay too.
        if not trainer.fit_loop._should_accumulate():
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            self._remedies.mitigate(scaler.get_scale() if scaler else 1.0)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step != self._step:
            self._step = trainer.global_step
            self._remedies.end_update()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._remedies.guard and trainer.is_global_zero:
            print(self._remedies.guard.summary())

    def state_dict(self) -> dict[str, Any]:
        return {} if self._step is None else self._remedies.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict


def _class_names(part: object) -> list[str]:
    """Name the class and its bases, which may be of `lightning` or of `pytorch_lightning`."""
    return [kind.__name__ for kind in type(part).__mro__]


def _converts_batches(trainer: Any) -> bool:
    """Say whether a batch changes between the loader and `training_step`."""
    owners = [part for part in (trainer.lightning_module, trainer.datamodule) if part is not None]
    hooks = (getattr(owner, name) for owner in owners for name in _TRANSFER_HOOKS)
    has_own_hook = any(
        getattr(hook, "__qualname__", "").split(".")[0] != "DataHooks" for hook in hooks
    )
    return has_own_hook or trainer.precision in ("16-true", "bf16-true", "64-true")


def _training_loss(module: Any, batch: Any) -> Tensor:
    """Run `training_step` as the trainer does, but without what it logs."""
    trainer = module.trainer
    batch = (
        list(batch) if type(batch) is tuple else batch
    )  # As from a loader: a hook may write to it.
    batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
    batch = trainer.strategy.batch_to_device(batch)
    takes_index = len(inspect.signature(module.training_step).parameters) > 1
    module.log = lambda *arguments, **options: None
    try:
        with trainer.precision_plugin.train_step_context():
            output = module.training_step(batch, 0) if takes_index else module.training_step(batch)
    finally:
        del module.log
    return output["loss"] if isinstance(output, Mapping) else output
