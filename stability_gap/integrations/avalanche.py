"""The callback for Avalanche's strategies, which call it a plugin."""

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from avalanche.benchmarks import CLExperience, CLStream, OnlineCLExperience
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.core import SupervisedPlugin
from avalanche.distributed import DistributedHelper
from avalanche.evaluation.metric_results import MetricValue
from avalanche.models import FeCAMClassifier, NCMClassifier
from avalanche.models.utils import is_multi_task_module
from avalanche.training import JointTraining
from avalanche.training.plugins import BiCPlugin, EvaluationPlugin
from avalanche.training.templates.problem_type import SupervisedProblem
from avalanche.training.templates.update_type import MetaUpdate
from torch import nn
from torch.utils.data import default_collate

from stability_gap.errors import InputError, RunWarning
from stability_gap.evaluation.batches import TestBatch
from stability_gap.evaluation.predictions import FORWARD_ADVICE
from stability_gap.evaluation.testset import Batching, Collate, collated
from stability_gap.integrations.base import BaseCallback, Fit
from stability_gap.integrations.plan import EACH_FIT
from stability_gap.integrations.resuming import Saved, trainer_steps
from stability_gap.integrations.trainer_settings import (
    TrainerSettings,
    arguments_of,
    optimizer_settings,
    relevant,
)
from stability_gap.recording.state import State

# Loading a checkpoint replaces a strategy's plugins, so nothing but this set leads from a `StandIn`
# to the callback that the user has made, which has the test data.
_CALLBACKS: WeakSet["GapCallback"] = WeakSet()


class GapCallback(BaseCallback, SupervisedPlugin, supports_distributed=True):  # type: ignore[call-arg]
    """Record the stability gap of a strategy, with a task per experience.

    `BaseCallback` lists the arguments, of which `switches` is not needed. The test data may also
    be a stream, or hold experiences. With `log=True`, each evaluation also goes to the loggers of
    the strategy's evaluator.

    Example:
        strategy = Naive(model=model, ..., plugins=[GapCallback(benchmark.test_stream)])
    """

    def __init__(self, test_data: Any = None, **options: Any) -> None:
        if options.pop("switches", EACH_FIT) != EACH_FIT:
            raise InputError("In Avalanche each experience is a task, so leave switches out.")
        self._numbers: list[int] = []  # Of a test stream's experiences.
        if isinstance(test_data, CLStream):
            test_data = list(test_data)
            self._numbers = [experience.logging().current_experience for experience in test_data]
        super().__init__(_datasets(test_data), EACH_FIT, **options)
        self._loaded: dict[str, Any] | None = None  # From the checkpoint of the strategy.
        self._is_distributed = False
        self._is_task_due = False
        self._parts = 0  # How many experiences of an online stream this task has had.
        self._task = 0  # The task in training.
        self._task_label: int | None = None  # Its label, if the model takes task labels.
        self._optimizer_steps = 0  # Since the last update that was recorded.
        self._counter: Any = None  # The hook that counts them.
        self._must_compare = False  # Whether a task has ended since `_compare_final_scores`.
        _CALLBACKS.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return StandIn, (str(self.folder), self._loaded or self._saved(), self._parts)

    def __deepcopy__(self, memo: dict[int, Any]) -> "StandIn":
        return StandIn(None, None, 0)

    def before_train_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        # Without the wrapper each process trains its own model, and that of the first is recorded.
        self._is_distributed = isinstance(strategy.model, nn.parallel.DistributedDataParallel)
        if self._should_stop or not (self._is_distributed or DistributedHelper.is_main_process):
            return
        self._compare_final_scores()
        _check_strategy(strategy, self._test_data is not None and not self._settings.forward)
        experience = strategy.experience.logging()
        if not isinstance(experience, OnlineCLExperience):
            self._is_task_due = True
        elif experience.is_first_subexp:
            if self._open and experience.sub_stream_length is None:
                self._end_task(strategy)  # Its end could not be foreseen.
            self._is_task_due = not self._should_stop
            self._parts = 0
        elif self._loaded or not self._recording:
            self._is_task_due = True

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        if self._should_stop:  # Avalanche goes on to the next experience after a stop.
            strategy.stop_training()

    def before_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        # Tasks start as late as this, since every plugin may adapt the model until now.
        if self._is_task_due:
            self._begin_task(strategy)
        self._stop_counting()
        if self._open and not isinstance(strategy, MetaUpdate):
            self._counter = strategy.optimizer.register_step_post_hook(self._count)

    def after_update(self, strategy: Any, **kwargs: Any) -> None:
        self._record_update(strategy)

    def after_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        if isinstance(strategy, MetaUpdate):  # Its inner steps are trials, and are taken back.
            self._optimizer_steps = 1
        self._stop_counting()
        self._record_update(strategy)

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        experience = strategy.experience.logging()
        if isinstance(experience, OnlineCLExperience):
            self._parts += 1  # Avalanche does not mark the last part if it is of full size.
            is_last = experience.is_last_subexp or self._parts == experience.sub_stream_length
            if not (is_last or self._should_stop):
                return
        if self._is_task_due or self._open:
            self._end_task(strategy)

    def after_training(self, strategy: Any, **kwargs: Any) -> None:
        self._compare_final_scores()

    def _load(self, saved: dict[str, Any] | None, parts: int) -> None:
        """Drop what has been recorded, and go on from a checkpoint's `StandIn`."""
        self._abort(InterruptedError("a checkpoint was loaded"))
        self._recording = None
        self._loaded = saved
        self._parts = parts

    def _begin_task(self, strategy: Any) -> None:
        if self._log and DistributedHelper.is_main_process and not strategy.evaluator.loggers:
            raise InputError("log=True needs a logger, and the strategy's evaluator has none.")
        step = strategy.clock.train_iterations
        state = None
        self._task = 0
        if saved := self._loaded or self._saved():
            earlier = Saved.from_dict(saved)
            state = earlier.state
            step = earlier.first_step + trainer_steps(state)
            self._task = len(state.starts) if state.task_has_ended else len(state.starts) - 1
        self._check_order(strategy.experience.logging(), state)
        if is_multi_task_module(strategy.model) and not self._settings.forward:
            self._task_label = int(strategy.mb_task_id[0])
        fit = Fit(
            model=strategy.model,
            optimizers=[strategy.optimizer] if strategy.optimizer else [],
            # A strategy changes its own settings as it goes, so only the first ones name the run.
            settings=state.trainer if state else _settings(strategy),
            batching=_AvalancheBatching(self._collate),
            step=step,
            last_step=None,
            saved=[self._loaded] if self._loaded else [],
            callbacks=strategy.plugins,
            is_distributed=self._is_distributed,
        )
        self._begin(fit)
        self._loaded = None
        self._is_task_due = False
        self._optimizer_steps = 0
        self._log_scores(strategy)

    def _check_order(self, experience: Any, state: State | None) -> None:
        """Refuse an experience that is not the test stream's next. The first may be any."""
        if isinstance(experience, OnlineCLExperience):
            if experience.origin_experience is None:
                raise InputError("This online stream blends its tasks, so it has no switches.")
            experience = experience.origin_experience.logging()
        if not self._numbers:
            return
        number = experience.current_experience
        if len(self._numbers) == 1 and len(experience.origin_stream) > 1:
            raise InputError("The test stream has one experience. Pass a list of each task's data.")
        if not (state and state.step) and number in self._numbers:
            self._task = self._plan.past = self._numbers.index(number)
        elif number not in self._numbers or self._numbers.index(number) != self._task:
            raise InputError(
                f"The strategy trains on experience {number}, which is not the next of the test "
                f"stream's {self._numbers}. Pass test data in the order of the training."
            )

    def _collate(self, examples: list[Any]) -> Any:
        """Batch examples as Avalanche does, with the task labels among the inputs if needed."""
        batch = getattr(self._plan.test_data[0], "collate_fn", default_collate)(examples)
        if self._task_label is not None and isinstance(batch, list | tuple) and batch[2:]:
            return (batch[0], batch[-1]), batch[1]
        return batch

    def _predict(self, model: nn.Module, batch: TestBatch, task: int) -> Any:
        if self._task_label is None:
            return super()._predict(model, batch, task)
        if not (isinstance(batch.inputs, tuple) and len(batch.inputs) == 2):
            raise InputError(
                "The model needs task labels: pass experiences or datasets that have them, or "
                f"choose the head yourself. {FORWARD_ADVICE} its output."
            )
        inputs, task_labels = batch.inputs
        if task > self._task:  # It is only tried, and its own head does not exist yet.
            task_labels = torch.full_like(task_labels, self._task_label)
        return model(inputs, task_labels)

    def _count(self, *args: Any) -> None:
        self._optimizer_steps += 1

    def _stop_counting(self) -> None:
        if self._counter:
            self._counter.remove()
            self._counter = None

    def _record_update(self, strategy: Any) -> None:
        """Take in the update since the last call, if there was one."""
        steps = self._optimizer_steps
        self._optimizer_steps = 0
        if not (steps and self._open):
            return
        if steps > 1:
            raise InputError(
                f"The strategy made {steps} updates in a row without telling its plugins. Let it "
                "call self._after_update() after each."
            )
        if strategy.model is not self._open.tasks.model:
            raise InputError("The strategy has replaced its model within a task.")
        self._open.advance()
        if self._should_stop:
            strategy.stop_training()
        self._log_scores(strategy)

    def _end_task(self, strategy: Any) -> None:
        recording = self._open
        if not recording or self._is_task_due or recording.state.step == recording.state.starts[-1]:
            raise InputError("The strategy's optimizer made no update during this experience.")
        self._end(recording)
        self._log_scores(strategy)
        self._must_compare = True

    def _compare_final_scores(self) -> None:
        """Warn if the model was changed after a task's last update, as CWR* does."""
        recording = self._recording
        if not (recording and self._must_compare):
            return
        self._must_compare = False
        recorded = recording.state.rows.get(recording.state.step, [])
        pairs = zip(recorded, recording.tasks.evaluate_all(), strict=False)
        for task, (then, now) in enumerate(pairs):
            if then is not None and not math.isclose(then, now.value, rel_tol=1e-4):
                message = (
                    f"The model was changed after the last update of task {len(recorded)}: the "
                    f"{self._settings.score.name} of task {task + 1} went from {then:.4g} to "
                    f"{now.value:.4g}. The curves and their metrics hold the former."
                )
                warnings.warn(message, RunWarning, stacklevel=2)
                return

    def _log_scores(self, strategy: Any) -> None:
        for step, logs in self._take_logs().items():
            values = [MetricValue(self, key, value, step) for key, value in logs.items()]
            for logger in strategy.evaluator.loggers:
                logger.log_metrics(values)


class StandIn(SupervisedPlugin, supports_distributed=True):  # type: ignore[call-arg]
    """A callback in a checkpoint: its curves, without the test data. Checkpoints hold this name.

    Loading a checkpoint replaces the plugins of a new strategy. When that strategy trains, this
    hands the curves and its place back to the callback that the strategy was made with.
    """

    def __init__(self, folder: str | None, saved: dict[str, Any] | None, parts: int) -> None:
        super().__init__()
        self._folder = folder
        self._saved = saved
        self._parts = parts
        self._callback = None if folder is None else _callback_for(Path(folder), saved)

    def __reduce__(self) -> tuple[Any, ...]:
        return StandIn, (self._folder, self._saved, self._parts)

    def __deepcopy__(self, memo: dict[int, Any]) -> "StandIn":
        return StandIn(None, None, 0)

    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        if self._folder is None:
            raise InputError("A copy of a strategy cannot record. Remove this plugin from it.")
        if (callback := self._callback) is None:
            raise InputError(
                f"The checkpoint was recording to {self._folder}. Before you load it, make the "
                "GapCallback with the same arguments, or remove this plugin afterwards."
            )
        callback._load(self._saved, self._parts)
        strategy.plugins[strategy.plugins.index(self)] = callback


@dataclass
class _AvalancheBatching(Batching):
    collate: Collate

    def batches(self, dataset: Any, size: int | None) -> Iterable[Any]:
        return collated(dataset, size, self.collate)


def _settings(strategy: Any) -> TrainerSettings:
    """Return what affects the training, of the strategy, its optimizer and its plugins."""
    sizes = {name: getattr(strategy, name, None) for name in ("train_mb_size", "train_epochs")}
    settings = {"strategy": type(strategy).__name__, **relevant(sizes), **arguments_of(strategy)}
    if strategy.optimizer:
        settings["optimizer"] = optimizer_settings(strategy.optimizer)
    for plugin in strategy.plugins:
        name = type(plugin).__name__
        only_watches = isinstance(plugin, BaseCallback | EvaluationPlugin)
        if not only_watches and name not in ("Clock", "PeriodicEval", "StandIn"):
            settings[name] = arguments_of(plugin) or True
    return settings


def _callback_for(folder: Path, saved: dict[str, Any] | None) -> GapCallback | None:
    """Return the callback of a checkpoint's run. A new one may have another `output_dir`."""
    state = Saved.from_dict(saved).state if saved else State(folder.name, {}, {})
    namesakes = [callback for callback in _CALLBACKS if callback._settings.has_made(state)]
    unused = [callback for callback in namesakes if not callback._recording]
    in_place = [c for c in unused or namesakes if c.folder.parent == folder.parent]
    return unused[0] if len(unused) == 1 else next(iter(in_place), None)


def _datasets(test_data: Any) -> Any:
    """Replace each experience by its dataset, with the transforms for evaluation."""
    if isinstance(test_data, Mapping):
        return {name: _dataset(data) for name, data in test_data.items()}
    return list(map(_dataset, test_data)) if isinstance(test_data, list) else _dataset(test_data)


def _dataset(data: Any) -> Any:
    data = data.dataset if isinstance(data, CLExperience) else data
    return data.eval() if isinstance(data, AvalancheDataset) else data


def _check_strategy(strategy: Any, calls_model: bool) -> None:
    if isinstance(strategy, JointTraining):
        raise InputError("JointTraining learns all experiences at once, so it has no switches.")
    if not calls_model:
        return
    has_own_forward = type(strategy).forward is not SupervisedProblem.forward
    if has_own_forward or any(isinstance(plugin, BiCPlugin) for plugin in strategy.plugins):
        raise InputError(
            f"The predictions of this {type(strategy).__name__} are not simply its model's "
            f"outputs. {FORWARD_ADVICE} them."
        )
    if any(isinstance(part, NCMClassifier | FeCAMClassifier) for part in strategy.model.modules()):
        raise InputError(
            "The model predicts by class means, which do not follow each update. "
            f"{FORWARD_ADVICE} the outputs to score, such as those of its train_classifier."
        )
