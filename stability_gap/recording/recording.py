"""A recording under way, which `Recorder` and the callbacks drive.

It counts tasks and updates, evaluates where the schedule says, and hands the values to its folder.
"""

import math
import time
import warnings
from contextlib import nullcontext
from typing import Any, Literal

import torch

from stability_gap.errors import InputError, RunWarning
from stability_gap.evaluation.batch_engine import device_of
from stability_gap.evaluation.evaluator import Evaluation
from stability_gap.evaluation.testset import TestSet, digest
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.noise import FIXED
from stability_gap.recording.budget import BudgetWatch
from stability_gap.recording.folder import RunFolder
from stability_gap.recording.last_steps import LastSteps
from stability_gap.recording.settings import RecorderSettings
from stability_gap.recording.state import State
from stability_gap.recording.tasks import RecordedTasks, warn_of_unknown_labels
from stability_gap.reporting.brief import summarise_briefly
from stability_gap.reporting.summary import summarise
from stability_gap.runs.record import Record
from stability_gap.runs.store import without_nan
from stability_gap.utils import hardware

Status = Literal["open", "paused", "stored", "aborted"]


class Recording:
    """Record `tasks`, from the start or on from `state`. `RunFolder` explains `reentrant`.

    To go on from a state, the model must have the weights of its step, and `tasks` its tests.

    The recording is "open" while it holds the folder's lock. One that is "paused" has let go of the
    lock, and can still be stored. It ends as "stored" or "aborted".
    """

    def __init__(
        self,
        tasks: RecordedTasks,
        settings: RecorderSettings,
        state: State | None = None,
        reentrant: bool = False,
    ) -> None:
        self.tasks = tasks
        self.settings = settings
        self.folder = RunFolder(settings, tasks.ranks.rank == 0, reentrant)
        self.state = state = state or State("", settings.evaluation, {})
        self.budget = BudgetWatch(tasks, settings, state, self.folder)
        self.budget.resume(state.run)
        state.run = settings.folder.name
        state.trainer = settings.trainer_settings
        self.new_values: list[tuple[int, int, float]] = []  # Step, task and value, for a logger.
        evaluated = {
            step: [Evaluation(math.nan if value is None else value) for value in row]
            for step, row in state.skipped.items()
        }
        self.last_steps = LastSteps(tasks, evaluated)
        if state.end is None and not state.is_evaluated and state.step not in evaluated:
            self.last_steps.add(state.step)
        self._began = time.perf_counter() - state.wall_time_s
        tasks.evaluator.seconds += state.evaluation_time_s
        # For the labels of the current task: its number of logits, and its largest prediction.
        self._outputs: int | None = None
        self._predicted: int | None = None
        with tasks.ranks.together():
            self.folder.lock()
        tasks.optimizers.start()
        self.status: Status = "open"

    @property
    def ends_early(self) -> bool:
        """Whether the task is short of its announced length, at a step that was not evaluated."""
        return self.state.step < (self.state.end or 0) and not self.state.is_evaluated

    def start_task(self, test: TestSet, steps: int | None, name: str | None) -> None:
        """End the current task, and add one that is to last `steps`, if that is known."""
        state = self.state
        if state.step and state.starts[-1] == state.step:
            raise InputError("The last task had no update. Call step() after each optimizer step.")
        self.end_task()
        if self.budget.should_stop:
            return
        self._warn_of_labels()
        task = len(state.starts)
        evaluation = self.tasks.evaluate_new(test, task, must_be_finite=state.diverged_at is None)
        self.tasks.tests.append(test)
        self.tasks.optimizers.note_task_start()
        state.starts.append(state.step)
        state.names.append(name)
        state.tests.append(test.fingerprint)
        state.keys.append(test.key)
        state.skipped_updates.append(0)
        state.end = None if steps is None else state.step + steps
        state.rows.setdefault(state.step, [None] * task).append(without_nan(evaluation.value))
        self._note(state.step, task, evaluation)
        self.folder.save(state)
        self.budget.start_window()

    def advance(self) -> None:
        """Count an update, and evaluate it now, or keep it in case it is among the task's last."""
        state = self.state
        rule = self.settings.rule
        if self.tasks.optimizers.take_skipped():
            state.skipped_updates[-1] += 1
            if state.end is None or state.task_has_ended:
                return
            state.end -= 1  # The announced steps included this one.
        else:
            state.step += 1
            self.tasks.note_update()
            self.last_steps.forget(state.step - rule.final_steps)
        due = rule.due_tasks(state.step, state.starts[-1], state.end, len(state.starts))
        if due > len(state.rows.get(state.step, [])):
            self._add_row(state.step, self.tasks.evaluate_first(due))
        if not state.is_evaluated and (state.end is None or state.step > state.end):
            self.last_steps.add(state.step)

    def end_task(self) -> None:
        """Evaluate the task's last steps, as far as that is still to do."""
        for step, evaluations in self.last_steps.take().items():
            self._add_row(step, evaluations, is_current=False)
        if self.ends_early:
            self._add_row(self.state.step, self.tasks.evaluate_all())

    def curves(self) -> Curves:
        return self.state.curves(self.settings.score, self.state.step)

    def state_dict(self) -> dict[str, Any]:
        """Return the saved form of the state, without the steps that have only a snapshot."""
        self.state.skipped = {
            step: without_nan([evaluation.value for evaluation in evaluations])
            for step, evaluations in self.last_steps.evaluated.items()
        }
        self.state.wall_time_s = time.perf_counter() - self._began
        self.state.evaluation_time_s = self.tasks.evaluator.seconds
        return self.state.to_dict()

    def pause(self) -> None:
        """Let go of the folder after a task's end."""
        self._release("paused")
        self._warn_of_labels()

    def store(self) -> None:
        """End the task and store the run. If that fails, it can be tried again."""
        if self.status in ("stored", "aborted"):
            return
        is_paused = self.status == "paused"  # Then rank 0 may store it without the others.
        if is_paused:
            self.folder.lock()
        try:
            self.end_task()
            with nullcontext() if is_paused else self.tasks.ranks.together():
                self.folder.store(self.curves(), self._record())
        except BaseException as error:
            self.folder.save(self.state, error)
            self._release("paused")
            raise
        self._release("stored")
        self._warn_of_labels()

    def abort(self, error: BaseException) -> None:
        """Leave the curves so far and the cause in the folder, and let go of it."""
        if self.status == "open":
            try:
                self.folder.save(self.state, error)
            finally:
                self._release("aborted")

    def _release(self, status: Status) -> None:
        self.status = status
        self.tasks.optimizers.stop()
        self.folder.unlock()

    def _add_row(self, step: int, evaluations: list[Evaluation], is_current: bool = True) -> None:
        """Add a step's evaluations. Those of the old tasks may be there already, and then stay."""
        known = self.state.rows.get(step, [])
        added = evaluations[len(known) :]
        self.state.rows[step] = known + without_nan([evaluation.value for evaluation in added])
        self.folder.add_row(self.state, step)
        for task, evaluation in enumerate(added, len(known)):
            self._note(step, task, evaluation)
        if not known:
            self.budget.check(step, evaluations, is_current)

    def _note(self, step: int, task: int, evaluation: Evaluation) -> None:
        """Take in what an evaluation shows beside its place in the curves."""
        if math.isfinite(evaluation.value):
            self.new_values.append((step, task, evaluation.value))
        if task == len(self.state.starts) - 1 and evaluation.largest_prediction is not None:
            self._outputs = evaluation.outputs
            self._predicted = max(self._predicted or 0, evaluation.largest_prediction)
        diverged_at = self.state.diverged_at
        if evaluation.diverged and (diverged_at is None or step < diverged_at):
            self.state.diverged_at = step
            self.folder.save(self.state)
            if not math.isfinite(evaluation.value):
                message = (
                    f"The {self.settings.score.name} of task {task + 1} is {evaluation.value} at "
                    f"step {step}. Such values are left out, and the run is marked as diverged."
                )
                warnings.warn(message, RunWarning, stacklevel=5)

    def _warn_of_labels(self) -> None:
        """Check the labels of the task that has ended. A head may have grown to them meanwhile."""
        predicted = self._predicted
        self._predicted = None
        if predicted is not None:
            task = len(self.tasks.tests) - 1
            warn_of_unknown_labels(task, self.tasks.tests[task], self._outputs, predicted)

    def _record(self) -> Record:
        state = self.state
        trained = sum(start < state.step for start in state.starts)
        tests = self.tasks.tests[:trained]
        record: Record = {
            "diverged_at": state.diverged_at,
            "test_sizes": [test.size for test in tests],
            "test_sha256": [digest([test.fingerprint]) if test.batches else None for test in tests],
            "versions": hardware.versions(),
            "hardware": hardware.describe(device_of(self.tasks.model) or torch.device("cpu")),
            "wall_time_s": round(time.perf_counter() - self._began, 2),
            "evaluation_time_s": round(self.tasks.evaluator.seconds, 2),
        }
        if sources := [test.source for test in tests if test.source]:
            record["data_sha256"] = digest(sources)
        if any(state.skipped_updates):
            record["skipped_updates"] = state.skipped_updates[:trained]
        if breaches := self.budget.breaches:
            record["breaches"] = [breach.record() for breach in breaches]
        return record


def summary_of(
    curves: Curves, diverged_at: int | None, brief: bool, tolerance: float | None
) -> str:
    """Return a recording's verdict and metrics. Its test data are fixed, so it has no floor."""
    write = summarise_briefly if brief else summarise
    return write(curves, [FIXED] * curves.tasks, diverged_at, tolerance=tolerance)
