"""What the callbacks share: drive a `Recorder` from a trainer's begin, update and end."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from torch import nn

from stability_gap.errors import InputError, RunWarning
from stability_gap.integrations.plan import EACH_FIT, Plan, Switches
from stability_gap.integrations.resuming import Saved, after_fit, ended, from_checkpoint, has_ended
from stability_gap.metrics.noise import FIXED
from stability_gap.recording.calling import Forward
from stability_gap.recording.evaluator import Evaluator
from stability_gap.recording.recorder import Recorder
from stability_gap.recording.saved import State
from stability_gap.recording.scoring import UnknownClass
from stability_gap.recording.settings import RecorderSettings
from stability_gap.recording.testset import Collate, TestSet, Transform
from stability_gap.reporting.brief import summarise_briefly
from stability_gap.reporting.summary import summarise
from stability_gap.runs.store import UnreadableRun, read_run
from stability_gap.utils.isolation import preserve_rng_state, seed_global_rngs

# Not every trainer tells its callbacks of an error, so a failed training may still hold a folder.
_UNDER_WAY: WeakValueDictionary[Path, "BaseCallback"] = WeakValueDictionary()


class BaseCallback:
    """The arguments and the results of every `GapCallback`.

    Args:
        test_data: A list, or a dict by name, with the test data of each task in any form that
            `Recorder.start_task` takes. The last task's may be left out.
        switches: The trainer's steps at which the second and each later task start, or
            "each_fit" for a task per call of the trainer. By default the last task starts with
            the training, and the others lie in the past.
        seed: Labels the run. By default it is the trainer's seed, or 0.
        log: Where to pass each evaluation on, under keys such as `gap/loss/english`.

    The other arguments are those of `Recorder`.

    Raises:
        InputError: If an argument is invalid.
    """

    _heads_may_grow = True  # Whether the trainer lets a model change its layers between tasks.

    def __init__(
        self,
        test_data: Any,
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
        log: Any = False,
    ) -> None:
        super().__init__()
        self._plan = Plan(test_data, switches)
        self._seed, self._forward, self._overwrite, self._log = seed, forward, overwrite, log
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
        }
        self._settings = RecorderSettings(**self._options)
        self._tests: list[TestSet] = []
        self._recorder: Recorder | None = None  # None before and after the recording.
        self._recorded_model: nn.Module | None = None
        self._first_step = 0  # The trainer's step at the recording's step 0.
        self._last_step: int | None = None  # The trainer's step at the end of this fit, if known.
        self._kept: Saved | None = None  # As the last fit left it. None during a fit.
        self._logged: set[tuple[int, str]] = set()  # Steps and keys.
        self._is_stored = False

    @property
    def folder(self) -> Path:
        """The run's folder. Its name holds the seed, so it is final once the training has begun."""
        return self._settings.folder

    def summary(self, brief: bool = False) -> str:
        """Measure what has been recorded so far.

        Args:
            brief: Whether to give only the verdict and the main metrics, as `train` prints them.

        Returns:
            The verdict and a table of the metrics, as text.

        Example:
            print(callback.summary())
        """
        if self._recorder:
            return self._recorder.summary(brief)
        run = read_run(self.folder)
        write = summarise_briefly if brief else summarise
        return write(run.curves, [FIXED] * run.curves.tasks, run.record["diverged_at"])

    def close(self) -> None:
        """Store the run. The end of the last task does this, so call it only to stop before.

        Example:
            callback.close()
        """
        if self._recorder:
            self._keep_ended()
            self._recorder.close()
            self._recorder, self._is_stored = None, True

    @property
    def _is_recording(self) -> bool:
        """Whether a fit is under way, and this is the process that records it."""
        return self._recorder is not None and self._kept is None

    def _use_defaults(self, seed: int, batch_size: int | None = None) -> None:
        """Take the trainer's values for the arguments that the user has left open."""
        if self._kept and has_ended(self._kept["recording"]):
            return  # A later fit may have another seed, but the run keeps its folder.
        if self._seed is None and seed != self._options["seed"]:
            self._options["seed"], self._tests = seed, []  # The seed picks the `samples`.
        if self._options["batch_size"] is None:
            self._options["batch_size"] = batch_size
        self._settings = RecorderSettings(**self._options)

    def _refuse_twins(self, callbacks: Iterable[object]) -> None:
        """Raise `InputError` if another of the trainer's callbacks would record the same run."""
        for other in callbacks:
            if (
                isinstance(other, BaseCallback)
                and other is not self
                and other.folder == self.folder
            ):
                raise InputError(f"Two callbacks would record to {self.folder}. Give each a name.")

    def _begin(
        self,
        model: nn.Module,
        step: int,
        last_step: int | None,
        saved: Sequence[Saved] = (),
        collate: Collate | None = None,
        transform: Transform | None = None,
    ) -> None:
        """Begin a fit that takes the trainer from `step` to `last_step`, which may be unknown.

        `saved` is what `_saved` returned, in each callback, for the checkpoint that it resumes.
        """
        self._plan.check_length(last_step)
        if not self._tests:
            self._read_tests(model, collate, transform)
        state = self._state_to_continue(saved, step)
        if state is None or not self._kept:
            self._try_out(model, state)
        self._first_step, self._last_step = step - (state["step"] if state else 0), last_step
        if not self._plan.each_fit:
            self._plan.starts(self._first_step)  # Refuses before the folder is touched.
        try:
            if not self._holds(model, state):
                self._open(model, state)
            if not self._plan.each_fit:
                self._start_due_tasks()
            elif state is None:
                for _ in range(self._plan.past + 1):
                    self._start_task()
            elif has_ended(state) and step != last_step:
                self._start_task()
        except BaseException as error:
            self._abort(error)
            raise
        self._kept, self._is_stored = None, False

    def _update(self) -> None:
        """Take in an update of the optimizer, and start the task that follows it, if one does."""
        assert self._recorder
        self._recorder.step()
        self._start_due_tasks()

    def _end(self) -> None:
        """End a fit, and store the run unless further fits are to come."""
        state = self._state()
        trained = sum(start < state["step"] for start in state["starts"])
        if self._plan.each_fit and len(state["starts"]) < len(self._tests):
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
            recorder, self._recorder = self._recorder, None
            recorder.abort(error)

    def _saved(self) -> Saved | None:
        """Return what a checkpoint of this moment is to hold."""
        if self._kept or not self._recorder:
            return self._kept
        return Saved(first_step=self._first_step, recording=self._state())

    def _logs(self, steps_back: int = 0) -> dict[str, float]:
        """Return the scores of this step, or of an earlier one, that the logger has not had."""
        if not (self._recorder and self._log):
            return {}
        state, logs = self._state(), {}
        step = state["step"] - steps_back
        for name, value in zip(self._plan.names, state["rows"].get(step, []), strict=False):
            key = f"gap/{self._settings.score.name}/{name}"
            if value is not None and (step, key) not in self._logged:
                self._logged.add((step, key))
                logs[key] = value
        return logs

    def _logs_by_step(self) -> dict[int, dict[str, float]]:
        """Return `_logs` by the number of updates. A task's last steps may be evaluated late."""
        updates = max(self._first_step, 0) + self._state()["step"]  # Of all trainers so far.
        backs = reversed(range(self._settings.rule.final_steps))
        return {updates - back: logs for back in backs if (logs := self._logs(back))}

    def _forward_function(self) -> Forward | None:
        """Return how to call the model. A subclass adds its trainer's precision, for example."""
        return self._forward

    def _trial_forward(self) -> Forward | None:
        """Return how to call the model for a task that has not started."""
        return self._forward_function()

    def _read_tests(
        self, model: nn.Module, collate: Collate | None, transform: Transform | None
    ) -> None:
        """Read every task's test data, so that none fails after hours of training."""
        tests = []
        for task, data in enumerate(self._plan.test_data):
            with preserve_rng_state(p.device for p in model.parameters()):
                seed_global_rngs(task)  # A resumed run must shuffle and mask them alike.
                tests.append(self._settings.read(data, task, collate, transform))
        self._tests = tests

    def _try_out(self, model: nn.Module, state: State | None) -> None:
        """Evaluate the tasks that start later once now, to find what is wrong with them."""
        if self._forward and self._heads_may_grow:  # It may choose one that does not exist yet.
            return
        evaluator = Evaluator(model, self._trial_forward(), self._settings.score)
        has_diverged = state is not None and state["diverged_at"] is not None
        for task in self._plan.later_tasks():
            with suppress(UnknownClass) if self._heads_may_grow else nullcontext():
                evaluator.evaluate_new(self._tests[task], task, must_be_finite=not has_diverged)

    def _state_to_continue(self, saved: Sequence[Saved], step: int) -> State | None:
        """Return the recording that this fit goes on with, or None if it begins a new one."""
        loaded = from_checkpoint(saved, step, self._plan, self._settings, self._tests)
        if self._is_stored and not loaded:
            advice = (
                "Every task needs test data."
                if self._plan.each_fit
                else f'For a task per call of the trainer, pass switches="{EACH_FIT}".'
            )
            raise InputError(
                f"This callback has stored its run in {self.folder}. {advice} For another run, "
                "make a new callback with another name."
            )
        if self._plan.each_fit and not self._is_stored and (earlier := self._saved()):
            return after_fit(earlier["recording"], loaded)
        return loaded

    def _holds(self, model: nn.Module, state: State | None) -> bool:
        """Say whether the recorder of the last fit is still open, at `state` and on `model`."""
        is_kept = self._kept is not None and state is self._kept["recording"]
        return is_kept and self._recorder is not None and model is self._recorded_model

    def _open(self, model: nn.Module, state: State | None) -> None:
        for earlier in (self, _UNDER_WAY.get(self.folder)):
            if earlier:
                earlier._abort(InterruptedError("the training was started again"))
        overwrite = self._overwrite or (state is not None and state["run"] == self.folder.name)
        if state and overwrite and not self._overwrite:
            _warn_of_replacing(self.folder, state["step"])
        self._recorder = Recorder(
            model, forward=self._forward_function(), overwrite=overwrite, **self._options
        )
        self._recorded_model, _UNDER_WAY[self.folder] = model, self
        self._logged.clear()
        if state is None:
            return
        tasks = len(state["starts"])
        end = self._plan.end_of(tasks - 1, self._first_step, self._last_step)
        if end == state["step"] or (self._plan.each_fit and has_ended(state)):
            end = None  # So that this step, the task's last, is evaluated if it has not been.
        self._recorder.load_state_dict({**state, "end": end}, self._tests[:tasks])
        self._logs_by_step()  # The logger had these before the checkpoint.

    def _state(self) -> State:
        assert self._recorder
        return self._recorder.timeline.state()

    def _keep_ended(self) -> None:
        """End the task, and keep the recording for the next fit and for checkpoints."""
        if self._is_recording:
            assert self._recorder
            self._recorder.end_task()
            self._kept = Saved(first_step=self._first_step, recording=ended(self._state()))

    def _start_due_tasks(self) -> None:
        if self._plan.each_fit:
            return
        state = self._state()
        for start in self._plan.starts(self._first_step)[len(state["starts"]) :]:
            if start == state["step"]:
                self._start_task()

    def _start_task(self) -> None:
        assert self._recorder
        state = self._state()
        task = len(state["starts"])
        if task == len(self._tests):
            raise InputError(f"This training would be task {task + 1}, which has no test data.")
        end = self._plan.end_of(task, self._first_step, self._last_step)
        self._recorder.start_task(self._tests[task], None if end is None else end - state["step"])


def _warn_of_replacing(folder: Path, step: int) -> None:
    with suppress(UnreadableRun):
        if (stored := read_run(folder).record["steps"]) > step:
            message = (
                f"The run in {folder} has {stored} steps, and is resumed from step {step}, so it "
                "will be replaced. To keep both, give the callback another name."
            )
            warnings.warn(message, RunWarning, stacklevel=2)
