"""The callback for Hugging Face's `Trainer`."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from stability_gap.errors import InputError
from stability_gap.integrations.base import BaseCallback
from stability_gap.integrations.resuming import CHECKPOINT_KEY
from stability_gap.recording.batches import LABEL_KEYS
from stability_gap.recording.calling import unwrapped
from stability_gap.recording.testset import Collate

_BEGUN: WeakSet["GapCallback"] = WeakSet()  # A callback is not told of the trainer's others.


class GapCallback(BaseCallback, TrainerCallback):
    """Record the stability gap while a `Trainer` trains. `BaseCallback` lists the arguments.

    Datasets are batched by the trainer's own collator. With `log=trainer`, each evaluation also
    goes to the loggers that the trainer reports to.

    Example:
        trainer.add_callback(GapCallback({"old": old_test, "new": new_test}, score="loss"))
    """

    _heads_may_grow = False
    _trainer_state: TrainerState | None = None  # The trainer makes a new one for each training.

    def summary(self, brief: bool = False) -> str:
        """Return the verdict and the metrics as text, or "" in a process that does not record."""
        is_other_process = self._trainer_state and not self._trainer_state.is_world_process_zero
        return "" if is_other_process else super().summary(brief)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        if self._log and not hasattr(self._log, "callback_handler"):
            raise InputError("A callback cannot reach the trainer's loggers. Pass log=trainer.")
        if args.fsdp or args.deepspeed or getattr(args, "parallelism_config", None):
            raise InputError("GapCallback evaluates on one process, so it needs a whole model.")
        self._use_defaults(args.seed, args.per_device_eval_batch_size)
        self._trainer_state = state
        self._refuse_twins(other for other in _BEGUN if other._trainer_state is state)
        _BEGUN.add(self)
        if not state.is_world_process_zero:
            return
        model = given["model"]
        collate = _collator(given["train_dataloader"], model, args)
        saved = list(_checkpointed(state).values())
        self._begin(model, state.global_step, state.max_steps, saved, collate)
        self._pass_to_loggers(control)  # The other callbacks have yet to read the checkpoint.

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        if self._recorder:
            self._update()
            self._pass_on(state, control)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        # Early stopping may end the training here, and `on_train_end` then sees other weights.
        if self._recorder and args.load_best_model_at_end and not self._recorder.latest:
            self._recorder.end_task()
            self._pass_on(state, control)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        if self._recorder:
            self._end()

    def _pass_on(self, state: TrainerState, control: TrainerControl) -> None:
        """Give this step's scores to the loggers, and the recording to the next checkpoint."""
        _checkpointed(state)[self.folder.name] = self._saved()
        self._pass_to_loggers(control)

    def _pass_to_loggers(self, control: TrainerControl) -> None:
        if logs := self._logs():
            should_log = control.should_log  # Logging clears it, and the training loss is due too.
            self._log.log(logs)
            control.should_log = should_log


def _checkpointed(state: TrainerState) -> Any:
    """Return each callback's `Saved` by its run, in the dict that goes into trainer_state.json.

    `ExportableState` would not do: it rebuilds a callback from JSON, which cannot hold test data.
    """
    states: Any = state.stateful_callbacks
    return states.setdefault(CHECKPOINT_KEY, {})


def _collator(loader: Any, model: nn.Module, args: TrainingArguments) -> Collate:
    """Return a function that batches examples as the trainer does."""
    base = getattr(model, "get_base_model", lambda: unwrapped(model))()
    used = {*inspect.signature(base.forward).parameters, *LABEL_KEYS, "label_ids"}
    used |= set(args.label_names or [])

    def trimmed(example: Any) -> Any:
        if args.remove_unused_columns and isinstance(example, Mapping):
            return {key: value for key, value in example.items() if key in used}
        return example

    # One that masks tokens has a random state, and one for translations may hold the model.
    collator = copy.deepcopy(loader.collate_fn, {id(part): part for part in model.modules()})
    masking = getattr(collator, "data_collator", collator)
    if getattr(masking, "seed", None) is not None and hasattr(masking, "generator"):
        masking.generator = None  # It starts afresh from its seed, whatever it has masked before.
    return lambda examples: collator([trimmed(example) for example in examples])
