"""The recorder: a score per task after each update of anyone's PyTorch loop."""

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from stability_gap.errors import InputError, RunWarning
from stability_gap.evaluation.batch_engine import BatchEngine, Evaluate, device_of, task_name
from stability_gap.evaluation.predictions import Forward, predict
from stability_gap.evaluation.testset import TestSet, digest
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.noise import FIXED
from stability_gap.recording.saved import State, mismatch, read_state
from stability_gap.recording.settings import RecorderSettings
from stability_gap.recording.tasks import RecordedTasks
from stability_gap.recording.timeline import Timeline
from stability_gap.reporting.brief import summarise_briefly
from stability_gap.reporting.summary import summarise
from stability_gap.runs import store
from stability_gap.runs.record import Record
from stability_gap.runs.writer import Busy, RunWriter
from stability_gap.utils import hardware
from stability_gap.utils.checks import check_int


class Recorder:
    """Record a model's score on every task during your own training loop, and store the run.

    Training goes on exactly as it would without the recorder. Each evaluation goes to
    `partial.csv` in the run's folder at once, where `stability-gap measure` reads it
    even if the process is killed.

    Args:
        model: The model in training. With `DistributedDataParallel`, record on rank 0 only.
        output_dir: The run gets a folder in it, which the attribute `folder` names.
        name: Runs with one name and equal `settings` are pooled over their seeds.
        seed: Labels the run and picks the subset of `samples`. It does not seed your training.
        settings: What else tells this run from others, such as `{"lr": 0.1}`. What may be
            a secret is left out.
        every: Steps between evaluations. Each task's last two steps are evaluated too.
        samples: The size of a fixed subset of each test set, or None for all of it.
        batch_size: For tensors and datasets: by default 1024, or 8 for texts with `input_ids`.
            A data loader keeps its own batches.
        forward: `forward(model, inputs, task)` returns the model's output. Tasks count from 0.
            By default it is `model(inputs)`, or for a batch that is a dict, `model(**inputs)`.
        overwrite: Whether a stored run of this name, seed and settings may be replaced.
        score: "accuracy", "loss", "perplexity", a torchmetrics metric, or a `Score`.
        schedule: "regular", or "near_switch": dense around each switch, and then thinning out
            to every 50th step, or to `every` if that is above 1.
        evaluate: `evaluate(model)` returns a score for each task by its name, in place of test
            data. `score` says what these numbers are.
        ignore_index: A label that does not count, such as 255 for pixels without a class.
        optimizer: Needed only for a schedule-free optimizer that has trained before.

    Raises:
        InputError: If an argument is invalid, or the run's folder is taken.

    Example:
        with Recorder(model, "outputs", name="mine") as recorder:
            for train_loader, test_data in tasks:
                recorder.start_task(test_data)
                for inputs, labels in train_loader:
                    ...
                    optimizer.step()
                    recorder.step()
        print(recorder.summary())
    """

    def __init__(
        self,
        model: nn.Module,
        output_dir: str | os.PathLike[str] = "outputs",
        *,
        name: str = "recorded",
        seed: int = 0,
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
        optimizer: Any = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
        if evaluate is not None and not callable(evaluate):
            raise InputError("evaluate must be a function from the model to a dict of scores.")
        if optimizer is not None and not hasattr(optimizer, "param_groups"):
            raise InputError(f"The optimizer cannot be a {type(optimizer).__name__}.")
        checked = RecorderSettings(
            output_dir=output_dir,
            name=name,
            seed=seed,
            settings=settings,
            every=every,
            samples=samples,
            batch_size=batch_size,
            score=score,
            schedule=schedule,
            ignore_index=ignore_index,
        )
        tasks = RecordedTasks(
            model, BatchEngine(partial(predict, forward), checked.score, evaluate)
        )
        tasks.optimizers.use([] if optimizer is None else [optimizer])
        self._open(tasks, checked, overwrite)

    @classmethod
    def _from_parts(cls, tasks: RecordedTasks, settings: RecorderSettings, overwrite: bool) -> Self:
        """Make a callback's recorder, which evaluates and names the run as its trainer says."""
        recorder = cls.__new__(cls)
        recorder._open(tasks, settings, overwrite)
        return recorder

    def _open(self, tasks: RecordedTasks, settings: RecorderSettings, overwrite: bool) -> None:
        self.folder: Path = settings.folder
        self.timeline = Timeline(tasks, settings)
        self._settings = settings
        self._overwrite = overwrite
        self._writer = RunWriter(self.folder, settings.config, wait=False)
        self._lock: ExitStack | None = self._take_folder()  # None once recording has ended.
        self._can_store = True
        self._unused: set[str] = set()  # The names from `evaluate` that no task has yet.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self.close()
        elif self._lock is not None:
            try:
                with suppress(Exception):  # What stopped the loop may have broken the model.
                    self.timeline.end_task()
            finally:
                self.abort(error)

    @property
    def latest(self) -> dict[int, float]:
        """The score of each task, counted from 0, if this step was evaluated. Else it is empty."""
        row = self.timeline.partial.rows.get(self.timeline.step, [])
        return {task: value for task, value in enumerate(row) if value is not None}

    def start_task(
        self, test_data: Any = None, steps: int | None = None, *, name: str | None = None
    ) -> None:
        """Begin a new task, and evaluate the model on it. Call it before the task's first update.

        A task that gets no update before the next one starts lies in the past, as a pretrained
        model's does. Only the first tasks can.

        With `evaluate`, a task without test data has the score of its `name`. If the first task
        is none of those, each of them becomes a task that lies in the past.

        Args:
            test_data: A pair `(inputs, labels)`, a dict of tensors, a dataset, a data loader, or
                any iterable of batches. It is read once and kept in memory. A task after the
                first may have None, and is then not evaluated.
            steps: How many updates the task will have. This spares the copies of the weights
                that a sparse schedule otherwise keeps.
            name: What outputs call the task.

        Raises:
            InputError: If the data or the model's output cannot be used, or the score is not
                finite.

        Example:
            recorder.start_task((test_images, test_labels), name="digits")
        """
        self._check_open()
        timeline = self.timeline
        starts = self.timeline.partial.starts
        steps = None if steps is None else check_int("steps", steps, 0)
        if timeline.step and starts[-1] == timeline.step:
            raise InputError("The last task had no update. Call step() after each optimizer step.")
        if timeline.ends_early:
            message = (
                f"Task {len(starts)} ends before its announced steps, so its last value is that of "
                "the model as it is now. Call end_task() before you change the model."
            )
            warnings.warn(message, RunWarning, stacklevel=2)
        timeline.end_task()
        timeline.labels.warn()
        name = task_name(name)
        test = self._named_test(test_data, name)
        if test is None:
            test = self._settings.read(test_data, len(starts), timeline.tasks.model)
        timeline.start_task(test, steps, name)
        self._note_progress()
        timeline.partial.save()

    def step(self) -> None:
        """Count one update of the optimizer, and evaluate every task so far if that is due.

        An update that a `GradScaler` has skipped is not counted.

        Example:
            optimizer.step()
            recorder.step()
        """
        self._check_open()
        if not self.timeline.partial.starts:
            raise InputError("Call start_task() before the first update, and step() after each.")
        had_diverged = self.timeline.diverged_at is not None
        self.timeline.advance()
        if self.timeline.diverged_at is not None and not had_diverged:
            self._note_progress()

    def end_task(self) -> None:
        """Evaluate the task's last steps now. `start_task` and `close` do this by themselves.

        Example:
            recorder.end_task()  # The task was stopped before its announced steps.
            model.load_state_dict(best_weights)
        """
        self._check_open()
        self.timeline.end_task()

    def close(self) -> None:
        """End the recording and store the run. Leaving the `with` block does this.

        Raises:
            OSError: If the run cannot be written. It is still in memory, and an earlier run in
                the folder is untouched, so `close` can be called again.

        Example:
            recorder.close()
            runs = stability_gap.load_runs(recorder.folder)
        """
        if not self._can_store:
            return
        timeline = self.timeline
        lock = self._lock or self._take_folder()
        self._lock = None
        self._can_store = timeline.step > 0  # Else a second attempt is of no use.
        with lock:
            try:
                timeline.end_task()
                self._writer.finish(timeline.curves(), self._record())
            except BaseException as error:
                self._note_failure(error)
                raise
            self._can_store = False
            timeline.partial.remove()
        timeline.tasks.tests.clear()
        timeline.labels.warn()
        if self._unused:
            message = f"No task was started under the names {sorted(self._unused)} of evaluate."
            warnings.warn(f"{message} Their scores are not stored.", RunWarning, stacklevel=2)

    def abort(self, error: BaseException) -> None:
        """End the recording without storing a run. An error in the `with` block does this.

        Args:
            error: The cause, which is noted in the folder beside `partial.csv`.

        Example:
            recorder.abort(error)
        """
        if self._lock is not None:
            lock = self._lock
            self._lock = None
            self._can_store = False
            with lock:
                self._note_failure(error)

    def summary(self, brief: bool = True, *, tolerance: float | None = None) -> str:
        """Measure what has been recorded so far. It may be called during or after training.

        Args:
            brief: Whether to give only the verdict and the main metrics, as `train` prints them.
            tolerance: The size of a gap that "no gap" must rule out, in the score's unit. By
                default it is 3 points of accuracy, or 5% of another score's level.

        Returns:
            The verdict and a table of the metrics, as text.

        Example:
            print(recorder.summary())
        """
        return summary_of(self.timeline.curves(), self.timeline.diverged_at, brief, tolerance)

    def state_dict(self) -> State:
        """Return the recording so far, to save with your checkpoint.

        Returns:
            A dict of plain values.

        Example:
            torch.save({"model": model.state_dict(), "gap": recorder.state_dict()}, path)
        """
        self._check_open()
        self.timeline.skipped.evaluate()  # The task may end here, and snapshots are not saved.
        return self.timeline.state()

    def load_state_dict(self, state: State, test_data: Sequence[Any] = ()) -> None:
        """Go on from a checkpoint, in a new recorder whose model has that checkpoint's weights.

        Args:
            state: What `state_dict` returned.
            test_data: A list with the test data of each task that had begun by then, but for
                those that `evaluate` scores.

        Raises:
            InputError: If the state was recorded with another score, schedule or test data.

        Example:
            recorder.load_state_dict(checkpoint["gap"], [first_test_data, second_test_data])
        """
        self._check_open()
        if self.timeline.partial.starts:
            raise InputError("Only a new recorder can load a state.")
        state = read_state(state)
        if any(state["keys"]) and not self.timeline.tasks.engine.function:
            raise InputError("The saved recording cannot go on here without its evaluate=.")
        self._resume(state, self._tests_of(state, test_data))

    def _resume(self, state: State, tests: list[TestSet]) -> None:
        if reason := mismatch(state, self._settings.evaluation, tests):
            raise InputError(f"The saved recording cannot go on here: {reason}.")
        settings = self._settings.with_trainer(self._settings.trainer, state)
        if settings.folder != self.folder:  # It began under another name, which it keeps.
            self._discard()
            self._open(self.timeline.tasks, settings, self._overwrite)
        self.timeline.resume(state, tests)
        self._note_progress()

    def _tests_of(self, state: State, test_data: Sequence[Any]) -> list[TestSet]:
        """Read the test data of the tasks that `state` has begun, and whatever is given beyond."""
        left = list(test_data)
        tests = []
        if len(left) == len(state["keys"]):  # With a place for those of `evaluate` too.
            left = [data for data, key in zip(left, state["keys"], strict=True) if key is None]
        for key, (labels, *_) in zip(state["keys"], state["tests"], strict=True):
            if key is not None or not (left or labels):
                tests.append(TestSet([], key=key))
            elif left:
                model = self.timeline.tasks.model
                tests.append(self._settings.read(left.pop(0), len(tests), model))
        return tests + [TestSet([])] * len(left)

    def _named_test(self, test_data: Any, name: str | None) -> TestSet | None:
        """Return the test by `evaluate` of the task that starts, if it has one."""
        tasks = self.timeline.tasks
        if not tasks.engine.function or isinstance(test_data, TestSet):
            return None
        scores = tasks.starting_scores()
        test = TestSet([], key=name) if test_data is None and name in scores else None
        if test is None and not tasks.tests:
            for key in scores:
                self.timeline.start_task(TestSet([], key=key), 0, key)
        self._unused = scores.keys() - {t.key for t in [*tasks.tests, test] if t}
        return test

    def _discard(self) -> None:
        """End the recording and remove its traces, since it goes on in another folder."""
        if self._lock is not None:
            self._lock.close()
        self._lock = None
        self._can_store = False
        self.timeline.partial.remove()
        traces = [self.folder / store.UNFINISHED, self.folder / store.LOCK]
        with suppress(OSError):
            if set(self.folder.iterdir()) <= set(traces):  # Else another attempt needs them.
                for path in traces:
                    path.unlink(missing_ok=True)
                self.folder.rmdir()

    def _take_folder(self) -> ExitStack:
        """Lock the run's folder until the returned stack is closed."""
        with ExitStack() as stack:
            try:
                stack.enter_context(self._writer)
            except Busy:
                raise InputError(
                    f"Another recorder is writing to {self.folder}. In distributed training, "
                    "record on rank 0 only."
                ) from None
            if self._writer.has_run() and not self._overwrite:
                raise InputError(
                    f"{self.folder} already holds a run with this name, seed and settings. "
                    "Change one of them, or pass overwrite=True."
                )
            self._writer.begin()
            self.timeline.tasks.optimizers.start()
            stack.callback(self.timeline.tasks.optimizers.stop)
            return stack.pop_all()

    def _check_open(self) -> None:
        if self._lock is None:
            raise InputError("This recorder is closed.")

    def _record(self) -> Record:
        timeline = self.timeline
        trained = sum(start < timeline.step for start in timeline.partial.starts)
        tests = timeline.tasks.tests[:trained]
        record: Record = {
            "diverged_at": timeline.diverged_at,
            "test_sizes": [test.size for test in tests],
            "versions": hardware.versions(),
            "hardware": hardware.describe(device_of(timeline.tasks.model) or torch.device("cpu")),
            "wall_time_s": round(timeline.seconds, 2),
            "evaluation_time_s": round(timeline.tasks.evaluator.seconds, 2),
        }
        if sources := [test.source for test in tests if test.source]:
            record["data_sha256"] = digest(sources)
        if any(timeline.skipped_updates):
            record["skipped_updates"] = timeline.skipped_updates[:trained]
        return record

    def _note_progress(self, error: str | None = None) -> None:
        """Write down what partial.csv does not show, as far as the disk allows."""
        timeline = self.timeline
        with suppress(OSError):
            self._writer.mark_unfinished(
                error,
                switches=timeline.partial.starts[1:],
                task_names=timeline.partial.names,
                diverged_at=timeline.diverged_at,
            )

    def _note_failure(self, error: BaseException) -> None:
        """Leave the curves and the cause in the folder."""
        self._note_progress(f"{type(error).__name__}: {error}")
        self.timeline.partial.save()


def summary_of(
    curves: Curves, diverged_at: int | None, brief: bool, tolerance: float | None
) -> str:
    """Return a recording's verdict and metrics. Its test data are fixed, so it has no floor."""
    write = summarise_briefly if brief else summarise
    return write(curves, [FIXED] * curves.tasks, diverged_at, tolerance=tolerance)
