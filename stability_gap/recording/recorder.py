"""The recorder: a score per task after each update of anyone's PyTorch loop."""

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from torch import nn

from stability_gap.errors import InputError, RunWarning
from stability_gap.evaluation.batch_engine import Evaluate, task_name
from stability_gap.evaluation.predictions import Forward, predict
from stability_gap.evaluation.testset import Batching, TestSet
from stability_gap.metrics.budget import Budget, check_budget
from stability_gap.recording.budget import BudgetStop, BudgetWatch
from stability_gap.recording.ranks import Ranks
from stability_gap.recording.recording import Recording, summary_of
from stability_gap.recording.settings import OnBreach, RecorderSettings
from stability_gap.recording.sharding import sharded_modules
from stability_gap.recording.state import State
from stability_gap.recording.tasks import RecordedTasks
from stability_gap.utils.checks import check_int

MEETING_SECONDS = 30  # How long rank 0 waits for the other ranks' recorders.


class Recorder:
    """Record a model's score on every task during your own training loop, and store the run.

    Training goes on exactly as it would without the recorder. Each evaluation goes to
    `partial.csv` in the run's folder at once, where `stability-gap measure` reads it
    even if the process is killed.

    Args:
        model: The model in training. If FSDP2 has sharded it, record on every rank.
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
            to every 50th step, or to `every` if that is above 1. "light" thins out sooner.
        new_every: If set, the task in training is evaluated only at this spacing and at its last
            six steps. The old tasks, which the gap is measured on, keep their schedule.
        evaluate: `evaluate(model)` returns a score for each task by its name, in place of test
            data. `score` says what these numbers are.
        ignore_index: A label that does not count, such as 255 for pixels without a class.
        optimizer: Needed only for a schedule-free optimizer that has trained before.
        budget: By how much an old task's score may get worse after a switch, in the score's unit:
            one number for all, or a dict by name or by number from 1.
        on_breach: "warn"; "stop", which stores the run and leaves the `with` block; or a function,
            which gets each `Breach` and stops by returning True.
        distributed: Whether every rank has this recorder, and evaluates a share of the test data.
            Without it, record a model of `DistributedDataParallel` on rank 0 only.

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
        new_every: int | None = None,
        evaluate: Evaluate | None = None,
        ignore_index: int | None = None,
        optimizer: Any = None,
        budget: Budget | None = None,
        on_breach: OnBreach = "warn",
        distributed: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
        if optimizer is not None and not hasattr(optimizer, "param_groups"):
            raise InputError(f"The optimizer cannot be a {type(optimizer).__name__}.")
        ranks = Ranks(distributed or bool(sharded_modules(model)))
        ranks.meet(MEETING_SECONDS)
        self._settings = RecorderSettings(
            output_dir=output_dir,
            name=name,
            seed=ranks.first("the seed", seed),
            settings=settings,
            every=every,
            samples=samples,
            batch_size=batch_size,
            forward=forward,
            overwrite=overwrite,
            score=score,
            schedule=schedule,
            new_every=new_every,
            evaluate=evaluate,
            ignore_index=ignore_index,
            budget=budget,
            on_breach=on_breach,
        )
        self._tasks = RecordedTasks(model, self._settings, partial(predict, forward), ranks)
        self._tasks.optimizers.use([] if optimizer is None else [optimizer])
        self._recording = Recording(self._tasks, self._settings)
        self._score_names: set[str] = set()  # Those that `evaluate` returns.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if error is None or isinstance(error, BudgetStop):
            self.close()
            return self.budget.should_stop  # Another recorder's `BudgetStop` goes on to that one.
        try:
            with suppress(Exception):  # What stopped the loop may have broken the model.
                if self._tasks.ranks.count == 1:  # Other ranks may be anywhere.
                    self.end_task()
        finally:
            self.abort(error)
        return False

    @property
    def budget(self) -> BudgetWatch:
        """The breaches of the budget so far, and the last weights within it."""
        return self._recording.budget

    @property
    def folder(self) -> Path:
        """The run's folder."""
        return self._recording.folder.path

    @property
    def latest(self) -> dict[int, float]:
        """The score of each task, counted from 0, that was evaluated at this step."""
        state = self._recording.state
        row = state.rows.get(state.step, [])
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
        recording = self._open_recording()
        steps = None if steps is None else check_int("steps", steps, 0)
        if recording.ends_early:
            message = (
                f"Task {len(self._tasks.tests)} ends before its announced steps, so its last value "
                "is that of the model as it is now. Call end_task() before you change the model."
            )
            warnings.warn(message, RunWarning, stacklevel=2)
        name = task_name(name)
        tasks = self._tasks
        scores = tasks.named_scores() if self._settings.evaluate else {}
        self._score_names = set(scores)
        if test_data is None and name in scores:
            test_data = TestSet([], key=name)
        elif not tasks.tests:  # Then each of the scores is of a task in the past.
            for key in scores:
                recording.start_task(TestSet([], key=key), 0, key)
        recording.start_task(tasks.read(test_data, len(tasks.tests), Batching()), steps, name)
        self._stop_if_asked()

    def step(self) -> None:
        """Count one update of the optimizer, and evaluate every task so far if that is due.

        An update that a `GradScaler` has skipped is not counted.

        Raises:
            BudgetStop: If a breach of the budget stops the training.

        Example:
            optimizer.step()
            recorder.step()
        """
        if not self._open_recording().state.starts:
            raise InputError("Call start_task() before the first update, and step() after each.")
        self._recording.advance()
        self._stop_if_asked()

    def end_task(self) -> None:
        """Evaluate the task's last steps now. `start_task` and `close` do this by themselves.

        Example:
            recorder.end_task()  # The task was stopped before its announced steps.
            model.load_state_dict(best_weights)
        """
        self._open_recording().end_task()

    def close(self) -> None:
        """End the recording and store the run. Leaving the `with` block does this.

        Raises:
            OSError: If the run cannot be written. It is still in memory, and an earlier run in
                the folder is untouched, so `close` can be called again.

        Example:
            recorder.close()
            runs = stability_gap.load_runs(recorder.folder)
        """
        if self._recording.status in ("stored", "aborted"):
            return
        self._recording.store()
        if unused := self._score_names.difference(self._recording.state.keys):
            message = f"No task was started under the names {sorted(unused)} of evaluate."
            warnings.warn(f"{message} Their scores are not stored.", RunWarning, stacklevel=2)
        if self._settings.budget is not None and not self.budget.should_stop:
            try:  # Only now are all the tasks' names known.
                check_budget(self._settings.budget, self._recording.state.names)
            except InputError as error:
                warnings.warn(str(error), RunWarning, stacklevel=2)
        self._tasks.tests.clear()

    def abort(self, error: BaseException) -> None:
        """End the recording without storing a run. An error in the `with` block does this.

        Args:
            error: The cause, which is noted in the folder beside `partial.csv`.

        Example:
            recorder.abort(error)
        """
        self._recording.abort(error)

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
        recording = self._recording
        return summary_of(recording.curves(), recording.state.diverged_at, brief, tolerance)

    def state_dict(self) -> dict[str, Any]:
        """Return the recording so far, to save with your checkpoint.

        Returns:
            A dict of plain values.

        Example:
            torch.save({"model": model.state_dict(), "gap": recorder.state_dict()}, path)
        """
        self._open_recording().last_steps.evaluate()  # The task may end here.
        return self._recording.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], test_data: Sequence[Any] = ()) -> None:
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
        if self._open_recording().state.starts:
            raise InputError("Only a new recorder can load a state.")
        loaded = State.from_dict(state)
        if any(loaded.keys) and not self._settings.evaluate:
            raise InputError("The saved recording cannot go on here without its evaluate=.")
        tests = self._tests_of(loaded, test_data)
        if reason := loaded.mismatch(self._settings.evaluation, tests):
            raise InputError(f"The saved recording cannot go on here: {reason}.")
        settings = self._settings.with_trainer({}, loaded)
        self._recording.pause()
        self._recording.folder.discard(settings.folder)
        self._tasks.tests = tests
        self._recording = Recording(self._tasks, settings, loaded)
        self._recording.folder.save(loaded)

    def _open_recording(self) -> Recording:
        if self._recording.status != "open":
            raise InputError("This recorder is closed.")
        return self._recording

    def _stop_if_asked(self) -> None:
        if self.budget.should_stop:
            self.close()
            raise BudgetStop(" ".join(map(str, self.budget.breaches)))

    def _tests_of(self, state: State, test_data: Sequence[Any]) -> list[TestSet]:
        """Return a test set for each of `test_data`, and for each task of `state` that has none."""
        given = list(test_data)
        if len(given) == len(state.keys):  # The tasks of `evaluate` have a place in the list too.
            given = [data for data, key in zip(given, state.keys, strict=True) if key is None]
        tests: list[TestSet] = []
        for key, (label_count, *_) in zip(state.keys, state.tests, strict=True):
            if key is None and given:
                tests.append(self._tasks.read(given.pop(0), len(tests), Batching()))
            elif key is not None or label_count == 0:
                tests.append(TestSet([], key=key))
        return tests + [TestSet([])] * len(given)  # Too few or too many are refused afterwards.
