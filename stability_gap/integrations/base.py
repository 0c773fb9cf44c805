"""What the callbacks share. Each fit, which is one call of a trainer, opens a `Recording`.

A subclass calls `_begin` before a fit's first update, `_recording.advance()` after each update,
`_start_due_tasks` before the next, and `_end` after the last. It puts `_saved()` into checkpoints.
"""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from stability_gap.errors import InputError, RunWarning
from stability_gap.evaluation.batches import TestBatch
from stability_gap.evaluation.predictions import predict
from stability_gap.evaluation.scoring import UnknownClass, checked_score
from stability_gap.evaluation.testset import Batching, TestSet
from stability_gap.integrations.plan import (
    EACH_FIT,
    Switches,
    checked_switches,
    plan_scores,
    plan_test_data,
)
from stability_gap.integrations.resuming import Saved, after_fit, from_checkpoint, trainer_steps
from stability_gap.integrations.trainer_settings import TrainerSettings, with_changes
from stability_gap.metrics.budget import check_budget
from stability_gap.recording.budget import BudgetWatch
from stability_gap.recording.ranks import Ranks
from stability_gap.recording.recording import Recording, summary_of
from stability_gap.recording.settings import RecorderSettings
from stability_gap.recording.state import State
from stability_gap.recording.tasks import RecordedTasks
from stability_gap.runs.store import UnreadableRun, read_run
from stability_gap.utils.isolation import Weights

# How long rank 0 waits for the other ranks' callbacks, whose first batch may be slow to load.
MEETING_SECONDS = 300


@dataclass(frozen=True)
class Fit:
    """What a trainer tells its callback when it is called."""

    model: nn.Module
    optimizers: Sequence[Any]
    settings: TrainerSettings
    batching: Batching
    step: int  # The trainer's count of updates now.
    last_step: int | None  # Its count at the end of this fit, if that is known.
    saved: Iterable[Mapping[str, Any]]  # By each callback, in the checkpoint that it resumes.
    callbacks: Sequence[object]  # All that the trainer has.
    is_distributed: bool  # Whether several processes train one model.
    seed: int = 0
    may_stop_early: bool = False


class BaseCallback:
    """The arguments and the results of every `GapCallback`.

    Args:
        test_data: A list, or a dict by name, with the test data of each task in any form that
            `Recorder.start_task` takes. The last task's may be left out.
        switches: The trainer's steps at which the second and each later task start, or
            "each_fit" for a task per call of the trainer. By default the last task starts with
            the training, and the others lie in the past.
        seed: Labels the run. By default it is the trainer's seed, or 0.
        log: Whether to pass each evaluation on to the trainer's loggers, under keys such as
            `gap/loss/english`.
        **options: The arguments of `Recorder`, other than `model`, `optimizer` and `distributed`.
            The scores of `evaluate` take the place of test data. Without `switches`, each is of a
            task in the past. `on_breach="stop"` tells the trainer to stop.

    Raises:
        InputError: If an argument is invalid.
    """

    _heads_may_grow = True  # Whether the trainer lets a model change its layers between tasks.

    def __init__(
        self,
        test_data: Any = None,
        switches: Switches = None,
        *,
        seed: int | None = None,
        log: Any = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self._settings = RecorderSettings(seed=0 if seed is None else seed, **options)
        self._switches = checked_switches(switches)
        if not self._settings.evaluate:
            if test_data is None:
                raise InputError("Pass test data, or evaluate=, a function that gives the scores.")
            checked_score(self._settings.score)
            self._plan = plan_test_data(test_data, self._switches)
        elif test_data is not None and switches is not None:
            raise InputError("With switches, pass test data or evaluate, to one callback each.")
        self._test_data = test_data
        self._has_own_seed = seed is not None
        self._log = log
        self._tests: list[TestSet] = []
        self._recording: Recording | None = None  # That of the latest fit.
        self._first_step = 0  # The trainer's step at the recording's step 0.
        self._last_step: int | None = None

    @property
    def folder(self) -> Path:
        """The run's folder. Its name follows from the trainer's settings, so read it afterwards."""
        return (self._recording.settings if self._recording else self._settings).folder

    @property
    def budget(self) -> BudgetWatch:
        """The breaches of the budget so far, and the last weights within it."""
        if not self._recording:
            raise InputError("Nothing was recorded in this process. See the run's folder.")
        return self._recording.budget

    def summary(self, brief: bool = True, *, tolerance: float | None = None) -> str:
        """Measure what has been recorded so far. The arguments are those of `Recorder.summary`.

        Returns:
            The verdict and a table of the metrics, as text.

        Example:
            print(callback.summary())
        """
        if recording := self._recording:
            return summary_of(recording.curves(), recording.state.diverged_at, brief, tolerance)
        if not self.folder.exists():
            raise InputError("Nothing was recorded. Add the callback to the trainer, and train.")
        run = read_run(self.folder)  # Another process has recorded it.
        return summary_of(run.curves, run.record["diverged_at"], brief, tolerance)

    def close(self) -> None:
        """Store the run. The end of the last task does this, so call it only to stop before.

        Example:
            callback.close()
        """
        if self._recording:
            self._recording.store()

    @property
    def _open(self) -> Recording | None:
        """The recording, while a fit is under way."""
        return self._recording if self._recording and self._recording.status == "open" else None

    @property
    def _should_stop(self) -> bool:
        return self._recording is not None and self._recording.budget.should_stop

    @property
    def _trainer_step(self) -> int:
        """The trainer's step that the recording has got to."""
        return self._first_step + (trainer_steps(self._recording.state) if self._recording else 0)

    def _predict(self, model: nn.Module, batch: TestBatch, task: int) -> Any:
        """Call the model. A subclass adds its trainer's precision, for example."""
        return predict(self._settings.forward, model, batch, task)

    def _averaged_weights(self) -> Weights:
        """Return the weights that the trainer evaluates in place of the model's own, if any."""
        return ()

    def _check_evaluation(self, tasks: RecordedTasks) -> None:
        """Raise `InputError` if the trainer itself evaluates the test data differently."""

    def _begin(self, fit: Fit) -> None:
        """Begin a fit. What can be refused is refused before the run's folder is touched."""
        self._abort(InterruptedError("the training was started again"))
        ranks = Ranks(fit.is_distributed)
        ranks.meet(MEETING_SECONDS)
        fit = replace(fit, settings=ranks.first("the trainer's settings", fit.settings))
        seed = ranks.first("the seed", self._seed_for(fit.seed))
        if seed != self._settings.seed:
            self._settings = replace(self._settings, seed=seed)
            self._tests = []  # The seed picks the `samples`.
        tasks = RecordedTasks(
            fit.model, self._settings, self._predict, ranks, self._averaged_weights
        )
        tasks.optimizers.use(fit.optimizers)
        self._read_tests(fit, tasks)
        saved = list(map(Saved.from_dict, fit.saved))
        loaded = from_checkpoint(saved, fit.step, self._plan, self._settings, self._tests)
        state = self._state_to_continue(loaded.state if loaded else None)
        self._check_evaluation(tasks)
        if not (state and self._recording):  # Or this callback's first fit has tried them.
            self._try_later_tasks(tasks, must_be_finite=not (state and state.diverged_at))
        self._first_step = fit.step - (trainer_steps(state) if state else 0)
        self._last_step = None if fit.may_stop_early else fit.last_step
        self._open_recording(fit, tasks, state)

    def _read_tests(self, fit: Fit, tasks: RecordedTasks) -> None:
        """Read every task's test data now, so that none fails after hours of training."""
        if self._settings.evaluate and not self._tests:
            self._plan = plan_scores(list(tasks.named_scores()), self._test_data, self._switches)
        self._plan.check_length(fit.last_step)
        if self._settings.budget is not None:
            check_budget(self._settings.budget, self._plan.names)
        self._tests = self._tests or [
            tasks.read(data, task, fit.batching) for task, data in enumerate(self._plan.test_data)
        ]

    def _seed_for(self, trainer_seed: int) -> int:
        """Take the trainer's seed, unless the user has given one or a task has been recorded."""
        has_task = self._recording and self._recording.state.task_has_ended
        return self._settings.seed if self._has_own_seed or has_task else trainer_seed

    def _state_to_continue(self, loaded: State | None) -> State | None:
        """Return the recording that this fit goes on with, or None if it begins a new one."""
        earlier = self._recording
        if earlier and earlier.status == "stored" and not loaded:
            advice = f'For a task per call of the trainer, pass switches="{EACH_FIT}".'
            if self._should_stop:
                advice = "A breach of its budget has stopped it."
            elif self._switches == EACH_FIT:
                advice = "Every task needs test data."
            raise InputError(
                f"This callback has stored its run in {self.folder}. {advice} For another run, "
                "make a new callback with another name."
            )
        if earlier and earlier.status != "stored" and self._switches == EACH_FIT:
            return after_fit(State.from_dict(earlier.state_dict()), loaded)
        return loaded

    def _try_later_tasks(self, tasks: RecordedTasks, must_be_finite: bool) -> None:
        """Evaluate the tasks that start later once now, to find what is wrong with them."""
        if self._settings.forward and self._heads_may_grow:  # A later task's head may not exist.
            return
        for task in self._plan.later_tasks():
            if self._tests[task].batches:
                with suppress(UnknownClass) if self._heads_may_grow else nullcontext():
                    tasks.evaluate_new(self._tests[task], task, must_be_finite)

    def _open_recording(self, fit: Fit, tasks: RecordedTasks, state: State | None) -> None:
        """Go on from `state` or begin anew, and start the tasks that start with this fit."""
        settings = self._settings_for(fit, state)
        ours = (callback for callback in fit.callbacks if isinstance(callback, BaseCallback))
        if any(callback._open and callback.folder == settings.folder for callback in ours):
            raise InputError("Two callbacks would record to one folder. Give each a name.")
        new_tasks = 0  # Those that no switch starts.
        if self._switches != EACH_FIT:
            self._plan.starts(self._first_step)  # It refuses a switch that has passed.
        elif not state:
            new_tasks = self._plan.past + 1
        elif state.task_has_ended and fit.step != fit.last_step:
            new_tasks = 1
        if state:
            begun = len(state.starts)
            tasks.tests = self._tests[:begun]
            state.names = self._plan.names[:begun]
            steps_left = None if new_tasks else self._steps_left(begun - 1, fit.step)
            state.end = state.step + steps_left if steps_left else None
        earlier = self._recording
        self._recording = Recording(tasks, settings, state, reentrant=True)
        if earlier and state and earlier.state.step == state.step:
            earlier.folder.discard(settings.folder)  # The new recording has all its curves.
        try:
            self._recording.folder.save(self._recording.state)
            for _ in range(new_tasks):
                self._start_task(self._recording)
            self._start_due_tasks()
        except BaseException as error:
            self._abort(error)
            raise

    def _settings_for(self, fit: Fit, state: State | None) -> RecorderSettings:
        """Name the run by the trainer's settings that it began under, and by their changes."""
        trainer = fit.settings
        if state and (state.trainer or self._settings.has_made(state)):
            trainer = with_changes(state.trainer, fit.settings, state.step)
        settings = self._settings.with_trainer(trainer, state)
        if state and state.run == settings.folder.name and not settings.overwrite:
            _warn_of_replacing(settings.folder, state)
            return replace(settings, overwrite=True)
        return settings

    def _start_due_tasks(self) -> None:
        if self._open and self._switches != EACH_FIT:
            for start in self._plan.starts(self._first_step)[len(self._open.state.starts) :]:
                if start == self._trainer_step:
                    self._start_task(self._open)

    def _start_task(self, recording: Recording) -> None:
        task = len(recording.state.starts)
        if task == len(self._tests):
            raise InputError(f"This training would be task {task + 1}, which has no test data.")
        steps = self._steps_left(task, self._trainer_step)
        recording.start_task(self._tests[task], steps, self._plan.names[task])

    def _steps_left(self, task: int, step: int) -> int | None:
        """Return how long `task` lasts from the trainer's `step` on, if that is known."""
        if self._switches != EACH_FIT and task + 1 < len(self._tests):
            return self._plan.starts(self._first_step)[task + 1] - step
        return None if self._last_step is None else self._last_step - step

    def _end(self, recording: Recording) -> None:
        """End a fit, and store the run unless further fits are to come."""
        recording.end_task()
        state = recording.state
        state.end = state.step
        has_further_fits = self._switches == EACH_FIT and len(state.starts) < len(self._tests)
        if has_further_fits and not self._should_stop:
            recording.pause()
            return
        recording.store()
        trained = sum(start < state.step for start in state.starts)
        if trained < len(self._tests) and not self._should_stop:
            message = f"The training ended before task {trained + 1}, so the run lacks its switch."
            warnings.warn(message, RunWarning, stacklevel=2)

    def _abort(self, error: BaseException) -> None:
        if self._recording:
            self._recording.abort(error)

    def _saved(self) -> dict[str, Any] | None:
        """Return what a checkpoint of this moment is to hold."""
        if not self._recording:
            return None
        return {"first_step": self._first_step, "recording": self._recording.state_dict()}

    def _take_logs(self) -> dict[int, dict[str, float]]:
        """Return the scores that the loggers have not had, by the number of updates so far."""
        logs: dict[int, dict[str, float]] = {}
        if recording := self._recording:
            # A new trainer counts from 0 again, and the logs go on counting.
            offset = max(self._trainer_step - recording.state.step, 0)
            for step, task, value in recording.new_values if self._log else ():
                name = self._plan.names[task] or f"task_{task + 1}"
                key = f"gap/{self._settings.score.name}/{name}"
                logs.setdefault(step + offset, {})[key] = value
            recording.new_values.clear()
        return logs


def _warn_of_replacing(folder: Path, state: State) -> None:
    """Warn unless the stored run is known to have the same settings, and is no longer."""
    with suppress(UnreadableRun):
        stored = read_run(folder).record["steps"]
        if stored > state.step or not state.trainer:
            message = (
                f"The run in {folder} has {stored} steps, and is resumed from step {state.step}, "
                "so it will be replaced. To keep both, give the callback another name."
            )
            warnings.warn(message, RunWarning, stacklevel=2)
