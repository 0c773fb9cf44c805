"""What the callbacks share: drive a `Recorder` from a trainer's begin, update and end."""

import math
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from torch import nn

from stability_gap.errors import InputError, RunWarning
from stability_gap.evaluation.batch_engine import BatchEngine, Evaluate
from stability_gap.evaluation.batches import TestBatch
from stability_gap.evaluation.predictions import Forward, Predict, predict
from stability_gap.evaluation.scoring import UnknownClass, checked_score
from stability_gap.evaluation.testset import Batching, TestSet
from stability_gap.integrations.plan import (
    EACH_FIT,
    Clock,
    Plan,
    Switches,
    checked_switches,
    is_each_fit,
)
from stability_gap.integrations.resuming import (
    Saved,
    after_fit,
    clock_of,
    ended,
    from_checkpoint,
    has_ended,
)
from stability_gap.integrations.trainer_settings import TrainerSettings, with_changes
from stability_gap.recording.recorder import Recorder, summary_of
from stability_gap.recording.saved import State
from stability_gap.recording.settings import RecorderSettings
from stability_gap.recording.tasks import RecordedTasks
from stability_gap.recording.timeline import Timeline
from stability_gap.runs.store import UnreadableRun, read_run
from stability_gap.utils.isolation import Weights

# The callback that records to each folder. Hugging Face and Avalanche tell no callback of an error,
# so that of a failed training still holds its lock when a notebook's cell is run again.
_FOLDER_HOLDERS: WeakValueDictionary[Path, "BaseCallback"] = WeakValueDictionary()


@dataclass(frozen=True)
class Fit:
    """One call of a trainer, which takes it from `step` to `last_step`, if that is known.

    `saved` is what `_saved` returned, in each callback, for the checkpoint that it resumes.
    """

    model: nn.Module
    optimizers: Sequence[Any]
    settings: TrainerSettings
    step: int
    last_step: int | None
    saved: Sequence[Saved] = ()
    batching: Batching = field(default_factory=Batching)


class BaseCallback:
    """The arguments and the results of every `GapCallback`.

    Args:
        test_data: A list, or a dict by name, with the test data of each task in any form that
            `Recorder.start_task` takes. The last task's may be left out.
        switches: The trainer's steps at which the second and each later task start, or
            "each_fit" for a task per call of the trainer. By default the last task starts with
            the training, and the others lie in the past.
        evaluate: `evaluate(model)` returns scores by name, which take the place of test data.
            Without `switches`, each is of a task that lies in the past.
        seed: Labels the run. By default it is the trainer's seed, or 0.
        log: Where to pass each evaluation on, under keys such as `gap/loss/english`.

    The other arguments are those of `Recorder`.

    Raises:
        InputError: If an argument is invalid.
    """

    _heads_may_grow = True  # Whether the trainer lets a model change its layers between tasks.

    def __init__(
        self,
        test_data: Any = None,
        switches: Switches = None,
        *,
        output_dir: str | os.PathLike[str] = "outputs",
        name: str = "recorded",
        seed: int | None = None,
        settings: Mapping[str, Any] | None = None,
        every: int = 1,
        samples: int | None = None,
        batch_size: int | None = None,
        forward: Forward | None = None,
        overwrite: bool = False,
        score: Any = "accuracy",
        schedule: str = "regular",
        evaluate: Evaluate | None = None,
        ignore_index: int | None = None,
        log: Any = False,
    ) -> None:
        super().__init__()
        if evaluate is None:
            if test_data is None:
                raise InputError("Pass test data, or evaluate=, a function that gives the scores.")
            checked_score(score)
            self._plan = Plan(test_data, switches)
        elif not callable(evaluate):
            raise InputError("evaluate must be a function from the model to a dict of scores.")
        elif test_data is not None and switches is not None:
            raise InputError(
                "With switches, pass either test data or evaluate, to one callback each."
            )
        self._each_fit = is_each_fit(switches)
        self._switches = EACH_FIT if self._each_fit else checked_switches(switches)
        self._test_data = test_data
        self._evaluate = evaluate
        self._seed = seed
        self._forward = forward
        self._overwrite = overwrite
        self._log = log
        self._options: dict[str, Any] = {
            "output_dir": Path(output_dir).expanduser().absolute(),
            "name": name,
            "seed": 0 if seed is None else seed,
            "settings": settings,
            "every": every,
            "samples": samples,
            "batch_size": batch_size,
            "score": score,
            "schedule": schedule,
            "ignore_index": ignore_index,
        }
        self._settings = RecorderSettings(**self._options)
        self._tests: list[TestSet] = []
        self._recorder: Recorder | None = None  # None before and after the recording.
        self._recorded_model: nn.Module | None = None
        self._clock = Clock()
        self._last_step: int | None = None  # The trainer's step at the end of this fit, if known.
        self._kept: Saved | None = None  # As the last fit left it. None during a fit.
        self._logged: set[tuple[int, str]] = set()  # Steps and keys.
        self._is_stored = False

    @property
    def folder(self) -> Path:
        """The run's folder. Its name follows from the trainer's settings, so read it afterwards."""
        return self._settings.folder

    def summary(self, brief: bool = True, *, tolerance: float | None = None) -> str:
        """Measure what has been recorded so far. The arguments are those of `Recorder.summary`.

        Returns:
            The verdict and a table of the metrics, as text.

        Example:
            print(callback.summary())
        """
        if self._recorder:
            return self._recorder.summary(brief, tolerance=tolerance)
        if not self.folder.exists():
            raise InputError("Nothing was recorded. Add the callback to the trainer, and train.")
        run = read_run(self.folder)
        return summary_of(run.curves, run.record["diverged_at"], brief, tolerance)

    def close(self) -> None:
        """Store the run. The end of the last task does this, so call it only to stop before.

        Example:
            callback.close()
        """
        if self._recorder:
            self._keep_ended()
            self._recorder.close()
            self._recorder = None
            self._is_stored = True

    @property
    def _is_recording(self) -> bool:
        """Whether a fit is under way, and this is the process that records it."""
        return self._recorder is not None and self._kept is None

    def _use_defaults(self, seed: int, batch_size: int | None = None) -> None:
        """Take the trainer's values for the arguments that the user has left open."""
        if self._kept and has_ended(self._kept["recording"]):
            return  # A later fit may have another seed, but the run keeps its folder.
        if self._seed is None and seed != self._options["seed"]:
            self._options["seed"] = seed
            self._tests = []  # The seed picks the `samples`, so they are read again.
        if self._options["batch_size"] is None:
            self._options["batch_size"] = batch_size
        self._settings = RecorderSettings(**self._options)

    @property
    def _plain_folder(self) -> Path:
        """The folder that follows from the user's arguments alone, without the trainer's."""
        return self._settings.with_trainer({}).folder

    def _refuse_same_folder(self, folders: Iterable[Path]) -> None:
        """Raise `InputError` if this callback's is twice among the `folders` of all callbacks."""
        if list(folders).count(self._plain_folder) > 1:
            raise InputError("Two callbacks would record to one folder. Give each a name.")

    def _begin(self, fit: Fit) -> None:
        """Begin a fit. What can be refused is refused before the run's folder is touched."""
        tasks = self._recorded_tasks(fit)
        is_first = not self._tests
        if is_first and self._evaluate:
            names = tasks.starting_scores()
            self._plan = Plan.of_scores(names, self._test_data, self._switches)
        self._plan.check_length(fit.last_step)
        if is_first:  # Every task's test data now, so that none fails after hours of training.
            self._tests = [
                self._settings.read(data, task, fit.model, fit.batching)
                for task, data in enumerate(self._plan.test_data)
            ]
        loaded = from_checkpoint(fit.saved, fit.step, self._plan, self._settings, self._tests)
        state = self._state_to_continue(loaded["recording"] if loaded else None)
        if state is None or not self._kept:
            self._check_later_tasks(fit, state)
        self._check_evaluation(tasks)
        if loaded and not self._each_fit:
            self._clock = clock_of(loaded)
        else:
            self._clock = Clock(fit.step - (state["step"] if state else 0))
        self._last_step = fit.last_step
        if not self._each_fit:
            self._plan.starts(self._clock)
        self._settings = self._settings.with_trainer(self._trainer_settings(fit, state), state)
        try:
            self._open(tasks, fit, state)
            if not self._each_fit:
                self._start_due_tasks()
            elif state is None:
                for _ in range(self._plan.past + 1):
                    self._start_task()
            elif has_ended(state) and fit.step != fit.last_step:
                self._start_task()
        except BaseException as error:
            self._abort(error)
            raise
        self._kept = None
        self._is_stored = False

    def _update(self) -> None:
        """Take in a step of the trainer, whose update a gradient scaler may have skipped."""
        assert self._recorder
        step = self._recorder.timeline.step
        self._recorder.step()
        if self._recorder.timeline.step == step:
            skipped = (*self._clock.skipped, self._clock.trainer_step(step) + 1)
            self._clock = replace(self._clock, skipped=skipped)

    def _end(self) -> None:
        """End a fit, and store the run unless further fits are to come."""
        state = self._state()
        trained = sum(start < state["step"] for start in state["starts"])
        if self._each_fit and len(state["starts"]) < len(self._tests):
            self._keep_ended()
            return
        self.close()
        if trained < len(self._tests):
            message = f"The training ended before task {trained + 1}, so the run lacks its switch."
            warnings.warn(message, RunWarning, stacklevel=2)

    def _abort(self, error: BaseException) -> None:
        """Free the folder, and leave the curves so far and the cause in it."""
        if self._recorder:
            self._kept = self._saved()  # The trainer may yet write a checkpoint.
            recorder = self._recorder
            self._recorder = None
            recorder.abort(error)

    def _saved(self) -> Saved | None:
        """Return what a checkpoint of this moment is to hold."""
        if self._kept or not self._recorder:
            return self._kept
        return self._with_clock(self._state())

    def _with_clock(self, state: State) -> Saved:
        skipped = list(self._clock.skipped)
        return Saved(first_step=self._clock.first, skipped_steps=skipped, recording=state)

    def _logs(self, steps_back: int = 0) -> dict[str, float]:
        """Return the scores of this step, or of an earlier one, that the logger has not had."""
        if not (self._recorder and self._log):
            return {}
        state = self._state()
        logs = {}
        step = state["step"] - steps_back
        for task, value in enumerate(state["rows"].get(step, [])):
            name = self._plan.names[task] or f"task_{task + 1}"
            key = f"gap/{self._settings.score.name}/{name}"
            if value is not None and (step, key) not in self._logged:
                self._logged.add((step, key))
                logs[key] = value
        return logs

    def _logs_by_step(self) -> dict[int, dict[str, float]]:
        """Return `_logs` by the number of updates. A task's last steps may be evaluated late."""
        step = self._state()["step"]
        updates = max(self._clock.trainer_step(step), step)  # Of all trainers so far.
        by_step = {}
        for steps_back in reversed(range(self._settings.rule.final_steps)):
            if logs := self._logs(steps_back):
                by_step[updates - steps_back] = logs
        return by_step

    def _predict(self, model: nn.Module, batch: TestBatch, task: int) -> Any:
        """Call the model. A subclass adds its trainer's precision, for example."""
        return predict(self._forward, model, batch, task)

    def _trial_predict(self, model: nn.Module, batch: TestBatch, task: int) -> Any:
        """Call the model for a task that has not started."""
        return self._predict(model, batch, task)

    def _averaged_weights(self) -> Weights:
        """Return the weights that the trainer evaluates in place of the model's own, if any."""
        return ()

    def _check_evaluation(self, tasks: RecordedTasks) -> None:
        """Raise `InputError` if the trainer itself evaluates the test data differently."""

    def _recorded_tasks(self, fit: Fit, call: Predict | None = None) -> RecordedTasks:
        engine = BatchEngine(call or self._predict, self._settings.score, self._evaluate)
        tasks = RecordedTasks(fit.model, engine, self._averaged_weights)
        tasks.optimizers.use(fit.optimizers)
        return tasks

    def _check_later_tasks(self, fit: Fit, state: State | None) -> None:
        """Evaluate the tasks that start later once now, to find what is wrong with them."""
        if self._forward and self._heads_may_grow:  # It may choose one that does not exist yet.
            return
        tasks = self._recorded_tasks(fit, self._trial_predict)
        has_diverged = state is not None and state["diverged_at"] is not None
        for task in self._plan.later_tasks():
            if self._tests[task].batches:
                with suppress(UnknownClass) if self._heads_may_grow else nullcontext():
                    tasks.evaluate_new(self._tests[task], task, not has_diverged)

    def _state_to_continue(self, loaded: State | None) -> State | None:
        """Return the recording that this fit goes on with, or None if it begins a new one."""
        if self._is_stored and not loaded:
            advice = (
                "Every task needs test data."
                if self._each_fit
                else f'For a task per call of the trainer, pass switches="{EACH_FIT}".'
            )
            raise InputError(
                f"This callback has stored its run in {self.folder}. {advice} For another run, "
                "make a new callback with another name."
            )
        if self._each_fit and not self._is_stored and (earlier := self._saved()):
            return after_fit(earlier["recording"], loaded)
        return loaded

    def _trainer_settings(self, fit: Fit, state: State | None) -> TrainerSettings:
        """Return the settings that the recording began under, with what has changed since."""
        if state and state["trainer"]:
            return with_changes(state["trainer"], fit.settings, state["step"])
        began_without = state is not None and self._settings.has_made(state)
        return {} if began_without else fit.settings

    def _open(self, tasks: RecordedTasks, fit: Fit, state: State | None) -> None:
        """Have a recorder at `state`: that of the last fit if it will do, or else a new one."""
        earlier = self._recorder
        is_at_state = earlier and state and earlier.timeline.step == state["step"]
        # Changed settings of the trainer give the run another name, and its curves move with it.
        moves = bool(earlier and is_at_state and earlier.folder != self.folder)
        is_kept = self._kept is not None and state is self._kept["recording"]
        if earlier and is_kept and fit.model is self._recorded_model and not moves:
            earlier.timeline.tasks.optimizers.use(fit.optimizers)
            return
        restart = InterruptedError("the training was started again")
        if not moves:
            self._abort(restart)
        holder = _FOLDER_HOLDERS.get(self.folder)
        if holder and holder._recorder and holder._recorder.folder == self.folder:
            holder._abort(restart)
        overwrite = self._overwrite or (state is not None and state["run"] == self.folder.name)
        if state and overwrite and not self._overwrite:
            _warn_of_replacing(self.folder, state)
        self._recorder = Recorder._from_parts(tasks, self._settings, overwrite)
        self._recorded_model = fit.model
        _FOLDER_HOLDERS[self.folder] = self
        self._logged.clear()
        if state is not None:
            self._resume(state)
        if earlier and moves:
            self._recorder.timeline.partial.save()
            earlier._discard()

    def _resume(self, state: State) -> None:
        assert self._recorder
        tasks = len(state["starts"])
        end = self._plan.end_of(tasks - 1, self._clock, self._last_step)
        if end == state["step"] or (self._each_fit and has_ended(state)):
            end = None  # So that this step, the task's last, is evaluated if it has not been.
        pairs = zip(self._plan.names, state["names"], strict=False)
        names = [planned or saved for planned, saved in pairs]
        self._recorder._resume({**state, "end": end, "names": names}, self._tests[:tasks])
        self._logs_by_step()  # The logger had these before the checkpoint.
        if not state["trainer"] and not has_ended(state):
            _warn_if_evaluated_otherwise(self._recorder.timeline)

    def _state(self) -> State:
        assert self._recorder
        return self._recorder.timeline.state()

    def _keep_ended(self) -> None:
        """End the task, and keep the recording for the next fit and for checkpoints."""
        if self._is_recording:
            assert self._recorder
            self._recorder.end_task()
            self._kept = self._with_clock(ended(self._state()))

    def _start_due_tasks(self) -> None:
        if self._each_fit:
            return
        state = self._state()
        for start in self._plan.starts(self._clock)[len(state["starts"]) :]:
            if start == state["step"]:
                self._start_task()

    def _start_task(self) -> None:
        assert self._recorder
        state = self._state()
        task = len(state["starts"])
        if task == len(self._tests):
            raise InputError(f"This training would be task {task + 1}, which has no test data.")
        end = self._plan.end_of(task, self._clock, self._last_step)
        steps = None if end is None else end - state["step"]
        self._recorder.start_task(self._tests[task], steps, name=self._plan.names[task])


def folders_of(callbacks: Iterable[object]) -> list[Path]:
    """Return the folder of each of our callbacks, as its user's arguments name it."""
    ours = {id(callback): callback for callback in callbacks if isinstance(callback, BaseCallback)}
    return [callback._plain_folder for callback in ours.values()]


def _warn_of_replacing(folder: Path, state: State) -> None:
    """Warn unless the stored run is known to have the same settings, and is no longer."""
    with suppress(UnreadableRun):
        stored = read_run(folder).record["steps"]
        if stored > state["step"] or not state["trainer"]:
            message = (
                f"The run in {folder} has {stored} steps, and is resumed from step "
                f"{state['step']}, so it will be replaced. To keep both, give the callback another "
                "name."
            )
            warnings.warn(message, RunWarning, stacklevel=2)


def _warn_if_evaluated_otherwise(timeline: Timeline) -> None:
    """Warn if a recording of state format 1 is not of the outputs or weights that count now."""
    tasks = timeline.tasks
    stored = timeline.partial.rows.get(timeline.step)
    if stored:
        pairs = zip(stored, tasks.evaluate_all(), strict=False)
        differs = any(old and not math.isclose(old, new.value, rel_tol=0.01) for old, new in pairs)
    else:
        differs = bool(tasks.evaluator.weights())
    if differs:
        message = (
            f"The curves until step {timeline.step} are from an earlier release, which did not "
            "evaluate this model as its trainer does. They jump at that step, so record anew."
        )
        warnings.warn(message, RunWarning, stacklevel=2)
