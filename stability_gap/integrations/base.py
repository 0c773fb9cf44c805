"""What the callbacks share: drive a `Recorder` from a trainer's begin, update and end."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict
from weakref import WeakValueDictionary

from torch import nn

from stability_gap.errors import InputError
from stability_gap.integrations.plan import EACH_FIT, Plan, Switches
from stability_gap.recording.calling import Forward
from stability_gap.recording.evaluator import Evaluator
from stability_gap.recording.recorder import Recorder
from stability_gap.recording.saved import State, check_state, why_unlike
from stability_gap.recording.scoring import UnknownClass
from stability_gap.recording.settings import RecorderSettings
from stability_gap.recording.testset import Collate, TestSet
from stability_gap.reporting.summary import summarise
from stability_gap.runs.store import read_run
from stability_gap.utils.isolation import preserve_rng_state, seed_global_rngs

# Not every trainer tells its callbacks of an error, so a failed training may still hold a folder.
_UNDER_WAY: WeakValueDictionary[Path, "BaseCallback"] = WeakValueDictionary()


class Saved(TypedDict):
    """What a callback keeps in its trainer's checkpoint."""

    first_step: int  # The trainer's step at the recording's step 0.
    recording: State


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
        output_dir, name, settings, every, samples, batch_size, forward, overwrite, score,
            schedule: As for `Recorder`.

    Raises:
        InputError: If an argument is invalid.
    """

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
            "settings": settings,
            "every": every,
            "samples": samples,
            "batch_size": batch_size,
            "score": score,
            "schedule": schedule,
        }
        self._use_defaults(seed=0)
        self._tests: list[TestSet] = []
        self._recorder: Recorder | None = None  # None before and after the recording.
        self._recorded_model: nn.Module | None = None
        self._first_step = 0
        self._last_step: int | None = None
        self._after_fit: Saved | None = None  # Between two fits.
        self._is_stored = False

    @property
    def folder(self) -> Path:
        """The run's folder. Its name holds the seed, so it is final once the training has begun."""
        return self._settings.folder

    def summary(self) -> str:
        """Measure what has been recorded so far.

        Returns:
            The verdict and a table of the metrics, as text.

        Example:
            print(callback.summary())
        """
        if self._recorder:
            return self._recorder.summary()
        run = read_run(self.folder)
        return summarise(run.curves)

    def close(self) -> None:
        """Store the run. The end of the last task does this, so call it only to stop before.

        Example:
            callback.close()
        """
        if self._recorder:
            self._recorder.close()
            self._recorder, self._is_stored = None, True

    def _use_defaults(self, seed: int, batch_size: int | None = None) -> None:
        """Take the trainer's values for the arguments that the user has left open."""
        self._options["seed"] = seed if self._seed is None else self._seed
        self._options["batch_size"] = self._options["batch_size"] or batch_size
        self._settings = RecorderSettings(**self._options)

    def _begin(
        self,
        model: nn.Module,
        step: int,
        last_step: int | None,
        saved: Saved | None = None,
        collate: Collate | None = None,
    ) -> None:
        """Begin a fit that takes the trainer from `step` to `last_step`, which may be unknown.

        `saved` is what `_saved` returned for the checkpoint that the trainer has resumed from.
        """
        self._plan.check_length(last_step)
        if not self._tests:
            self._read_tests(model, collate)
        saved = self._continued(saved, step)
        if saved is None and self._is_stored:
            raise InputError(
                f"This callback has stored its run in {self.folder}. Make a new one with another "
                f'name, or pass switches="{EACH_FIT}" for a task per call of the trainer.'
            )
        is_next_fit = saved is not None and saved is self._after_fit
        self._first_step = step - saved["recording"]["step"] if saved else step
        self._last_step = last_step
        if not self._plan.each_fit:
            self._plan.starts(self._first_step)  # Refuses before the folder is touched.
        try:
            if not (is_next_fit and self._recorder and model is self._recorded_model):
                self._open(model, saved and saved["recording"], is_next_fit)
            if not self._plan.each_fit:
                self._start_due_tasks()
            elif saved is None or is_next_fit or _has_ended(saved["recording"]):
                self._start_task()
        except BaseException as error:
            self._abort(error)
            raise

    def _update(self) -> None:
        """Take in an update of the optimizer."""
        assert self._recorder
        self._recorder.step()
        if not self._plan.each_fit:
            self._start_due_tasks()

    def _end(self) -> None:
        """End a fit, and store the run unless further fits are to come."""
        assert self._recorder
        self._recorder.end_task()
        if self._plan.each_fit and self._tasks_begun() < len(self._tests):
            self._after_fit = self._saved()
        else:
            self._after_fit = None
            self.close()

    def _abort(self, error: BaseException) -> None:
        """Free the folder, and leave the curves so far and the cause in it."""
        if self._recorder:
            recorder, self._recorder = self._recorder, None
            recorder.abort(error)

    def _saved(self) -> Saved | None:
        """Return what a checkpoint of this moment is to hold."""
        if not self._recorder:
            return None
        return Saved(first_step=self._first_step, recording=self._recorder.state_dict())

    def _logs(self) -> dict[str, float]:
        """Return this step's scores for the user's logger: none if it was not evaluated."""
        scores = self._recorder.latest if self._recorder and self._log else {}
        prefix = f"gap/{self._settings.score.name}"
        return {f"{prefix}/{self._plan.names[task]}": value for task, value in scores.items()}

    def _read_tests(self, model: nn.Module, collate: Collate | None) -> None:
        """Read every task's test data, so that none fails after hours of training."""
        tests = []
        for task, data in enumerate(self._plan.test_data):
            with preserve_rng_state(p.device for p in model.parameters()):
                seed_global_rngs(task)  # A resumed run must shuffle and mask them alike.
                tests.append(self._settings.read(data, task, collate))
        if self._forward is None:  # The user's own may choose a head that does not exist yet.
            self._try_out(model, tests)
        self._tests = tests

    def _try_out(self, model: nn.Module, tests: list[TestSet]) -> None:
        """Evaluate the tasks that start later once now, to find what is wrong with them."""
        evaluator = Evaluator(model, self._forward_function(), self._settings.score)
        for task in self._plan.later_tasks():
            with suppress(UnknownClass):
                evaluator.evaluate_new(tests[task], task)

    def _forward_function(self) -> Forward | None:
        """Return how to call the model. A subclass adds its trainer's precision, for example."""
        return self._forward

    def _continued(self, saved: Saved | None, step: int) -> Saved | None:
        """Return the recording that this fit goes on with, or None if it begins a new one."""
        if saved is None:
            return self._after_fit
        state = saved.get("recording")
        check_state(state)
        if self._after_fit and self._after_fit["recording"]["step"] == state["step"]:
            return self._after_fit
        reason = self._why_unlike(saved)
        if state["run"] == self.folder.name:
            if reason:
                raise InputError(
                    f"The checkpoint's recording cannot go on here: {reason}. For a new recording "
                    "from this checkpoint, give the callback another name."
                )
            return saved
        # Under another name it is a branch, unless the switch is meant to be at this checkpoint.
        is_branch = not reason and (self._plan.each_fit or self._plan.switches is not None)
        return saved if is_branch else None

    def _why_unlike(self, saved: Saved) -> str | None:
        state = saved["recording"]
        tests = [test.fingerprint for test in self._tests[: len(state["starts"])]]
        if reason := why_unlike(state, self._settings.config["eval"], tests):
            return reason
        if self._plan.each_fit:
            return None
        due = [start for start in self._plan.starts(saved["first_step"]) if start <= state["step"]]
        # A checkpoint at the end of a recording may be the start of a further task.
        if state["starts"] not in (due, [start for start in due if start < state["step"]]):
            return f"its tasks started at the steps {state['starts']}, not {due}"
        return None

    def _open(self, model: nn.Module, state: State | None, is_next_fit: bool) -> None:
        for earlier in (self, _UNDER_WAY.get(self.folder)):
            if earlier:
                earlier._abort(InterruptedError("the training was started again"))
        overwrite = self._overwrite or (state is not None and state["run"] == self.folder.name)
        self._recorder = Recorder(
            model, forward=self._forward_function(), overwrite=overwrite, **self._options
        )
        self._recorded_model, _UNDER_WAY[self.folder] = model, self
        if state:
            state = state.copy()
            if not (self._plan.each_fit and (is_next_fit or _has_ended(state))):
                state["end"] = self._end_of(len(state["starts"]) - 1)
            self._recorder.load_state_dict(state, self._tests[: len(state["starts"])])

    def _tasks_begun(self) -> int:
        assert self._recorder
        return len(self._recorder.state_dict()["starts"])

    def _end_of(self, task: int) -> int | None:
        """Return the recording's step at which `task` will end, if that is known."""
        if not self._plan.each_fit and task + 1 < len(self._tests):
            return self._plan.starts(self._first_step)[task + 1]
        return None if self._last_step is None else self._last_step - self._first_step

    def _start_due_tasks(self) -> None:
        assert self._recorder
        step = self._recorder.state_dict()["step"]
        for start in self._plan.starts(self._first_step)[self._tasks_begun() :]:
            if start == step:
                self._start_task()

    def _start_task(self) -> None:
        assert self._recorder
        task, step = self._tasks_begun(), self._recorder.state_dict()["step"]
        if task == len(self._tests):
            raise InputError(f"This fit would be task {task + 1}, which has no test data.")
        end = self._end_of(task)
        self._recorder.start_task(self._tests[task], None if end is None else max(end - step, 0))


def _has_ended(state: State) -> bool:
    return state["end"] is not None and state["step"] >= state["end"]
