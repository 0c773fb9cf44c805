"""The callback for Hugging Face's `Trainer`."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from stability_gap.errors import InputError
from stability_gap.integrations.base import BaseCallback
from stability_gap.recording.batches import LABEL_KEYS
from stability_gap.recording.calling import unwrapped
from stability_gap.recording.testset import Collate


class GapCallback(BaseCallback, TrainerCallback):
    """Record the stability gap while a `Trainer` trains. `BaseCallback` lists the arguments.

    Datasets are batched by the trainer's own collator. With `log=trainer`, each evaluation also
    goes to the loggers that the trainer reports to.

    Example:
        trainer.add_callback(GapCallback({"old": old_test, "new": new_test}, score="loss"))
    """

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        if self._log and not hasattr(self._log, "callback_handler"):
            raise InputError("A callback cannot reach the trainer's loggers. Pass log=trainer.")
        if args.fsdp or args.deepspeed or getattr(args, "parallelism_config", None):
            raise InputError("GapCallback evaluates on one process, so it needs a whole model.")
        self._use_defaults(args.seed, args.per_device_eval_batch_size)
        if not state.is_world_process_zero:
            return
        model = given["model"]
        collate = _collator(given["train_dataloader"], model, args)
        saved = _checkpointed(state).get(self._key)
        self._begin(model, state.global_step, state.max_steps, saved, collate)
        self._pass_on(state, control)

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

    @property
    def _key(self) -> str:
        """Tell this callback's state from that of one with another score."""
        return f"stability_gap/{self._settings.score.name}"

    def _pass_on(self, state: TrainerState, control: TrainerControl) -> None:
        """Give this step's scores to the loggers, and the recording to the next checkpoint."""
        _checkpointed(state)[self._key] = self._saved()
        if logs := self._logs():
            should_log = control.should_log  # Logging clears it, and the training loss is due too.
            self._log.log(logs)
            control.should_log = should_log


def _checkpointed(state: TrainerState) -> Any:
    """Return the dict that goes into trainer_state.json.

    `ExportableState` would not do: it rebuilds a callback from JSON, which cannot hold test data.
    """
    return state.stateful_callbacks


def _collator(loader: Any, model: nn.Module, args: TrainingArguments) -> Collate:
    """Return a function that batches examples as the trainer does."""
    base = getattr(model, "get_base_model", lambda: unwrapped(model))()
    used = {*inspect.signature(base.forward).parameters, *LABEL_KEYS, "label_ids"}
    used |= set(args.label_names or [])

    def trimmed(example: Any) -> Any:
        if args.remove_unused_columns and isinstance(example, Mapping):
            return {key: value for key, value in example.items() if key in used}
        return example

    collator = copy.deepcopy(loader.collate_fn)  # One that masks tokens has a random state.
    return lambda examples: collator([trimmed(example) for example in examples])
