"""Count a loop's tasks and updates, and evaluate where the schedule says."""

import math
import time
import warnings

from stability_gap.errors import InputError, RunWarning
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.scores import ACCURACY
from stability_gap.recording.evaluator import Evaluator
from stability_gap.recording.labels import LabelChecks
from stability_gap.recording.partial import PartialCurves
from stability_gap.recording.saved import STATE_VERSION, State
from stability_gap.recording.scoring import Evaluation
from stability_gap.recording.settings import RecorderSettings
from stability_gap.recording.skipped import SkippedSteps
from stability_gap.recording.testset import TestSet
from stability_gap.runs.store import without_nan


class Timeline:
    """All of a recording that changes as it goes on."""

    def __init__(self, evaluator: Evaluator, settings: RecorderSettings) -> None:
        self.evaluator = evaluator
        self.partial = PartialCurves(settings.folder, settings.score)
        self.labels = LabelChecks()
        self.step = 0
        self.skipped = SkippedSteps(evaluator)
        self.skipped_updates: list[int] = []  # By task, how many a gradient scaler skipped.
        self._settings = settings
        self._end: int | None = None  # Of the current task, if it was announced.
        self._began = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    @property
    def diverged_at(self) -> int | None:
        return self.partial.diverged_at

    @property
    def ends_early(self) -> bool:
        """Whether ending the task now would end it before its announced length, unevaluated."""
        return self.step < (self._end or 0) and self.step not in self.partial.rows

    def start_task(self, test: TestSet, steps: int | None, name: str | None) -> None:
        """Add a task and evaluate it. If that fails, the task is not added."""
        task = len(self.evaluator.tests)
        evaluation = self.evaluator.evaluate_new(test, task, self.diverged_at is None)
        self.evaluator.tests.append(test)
        if self._settings.score == ACCURACY and test.batches:
            self.labels.watch(task, test.batches)
        self._inspect(self.step, task, evaluation)
        self.partial.start_task(self.step, evaluation.value, name)
        self.skipped_updates.append(0)
        self.evaluator.optimizers.note_task_start()
        self._end = None if steps is None else self.step + steps

    def advance(self) -> None:
        """Count an update, and evaluate it now, or keep it in case it is among the task's last."""
        if self.evaluator.optimizers.take_skipped():
            self._pass_over_update()
            return
        self.step += 1
        self.evaluator.note_update()
        rule = self._settings.rule
        self.skipped.forget(self.step - rule.final_steps)
        if rule.is_due(self.step, self.partial.starts[-1], self._end):
            self._add(self.step, self.evaluator.evaluate_all())
        elif self._end is None or self.step > self._end:
            self.skipped.add(self.step)

    def end_task(self) -> None:
        """Evaluate the task's last steps, as far as that is still to do."""
        for step, evaluations in self.skipped.take().items():
            self._add(step, evaluations)
        if self.ends_early:
            self._add(self.step, self.evaluator.evaluate_all())

    def curves(self) -> Curves:
        if not self.step:
            raise InputError("Nothing was recorded. Call step() after each optimizer step.")
        return self.partial.curves(self.step)

    def state(self) -> State:
        return State(
            format_version=STATE_VERSION,
            run=self._settings.folder.name,
            eval=self._settings.evaluation,
            trainer=self._settings.trainer,
            tests=[test.fingerprint for test in self.evaluator.tests],
            names=list(self.partial.names),
            keys=[test.key for test in self.evaluator.tests],
            step=self.step,
            starts=list(self.partial.starts),
            skipped_updates=list(self.skipped_updates),
            end=self._end,
            rows=self.partial.rows,
            skipped={
                step: without_nan([evaluation.value for evaluation in evaluations])
                for step, evaluations in self.skipped.evaluated.items()
            },
            diverged_at=self.diverged_at,
            wall_time_s=self.seconds,
            evaluation_time_s=self.evaluator.seconds,
        )

    def resume(self, state: State, tests: list[TestSet]) -> None:
        """Go on from `state`. The model must have the weights of that step."""
        self.step = state["step"]
        self._end = state["end"]
        self.partial.diverged_at = state["diverged_at"]
        self.skipped_updates = list(state["skipped_updates"])
        self.evaluator.tests = tests
        self.evaluator.seconds = state["evaluation_time_s"]
        self._began = time.perf_counter() - state["wall_time_s"]
        self.partial.starts = list(state["starts"])
        self.partial.names = list(state["names"])
        # The rows are shared with the recorder that made the state, which may have gone on.
        rows = ((int(step), row) for step, row in state["rows"].items())
        self.partial.rows = {step: row[: len(tests)] for step, row in rows if step <= self.step}
        skipped = {
            int(step): [Evaluation(math.nan if value is None else value) for value in row]
            for step, row in state["skipped"].items()
        }
        self.skipped.restore(skipped)
        if self._end is None and tests and self.step not in {*self.partial.rows, *skipped}:
            self.skipped.add(self.step)

    def _pass_over_update(self) -> None:
        """Leave out an update that was skipped. The task's announced end comes a step nearer."""
        self.skipped_updates[-1] += 1
        if self._end is None or self._end <= self.step:
            return
        self._end -= 1
        is_due = self._settings.rule.is_due(self.step, self.partial.starts[-1], self._end)
        if is_due and self.step not in self.partial.rows:
            self._add(self.step, self.evaluator.evaluate_all())

    def _add(self, step: int, evaluations: list[Evaluation]) -> None:
        for task, evaluation in enumerate(evaluations):
            self._inspect(step, task, evaluation)
        self.partial.add(step, [evaluation.value for evaluation in evaluations])

    def _inspect(self, step: int, task: int, evaluation: Evaluation) -> None:
        """Note what an evaluation shows beside its value."""
        self.labels.update(task, evaluation)
        if not evaluation.diverged or (self.diverged_at is not None and self.diverged_at <= step):
            return
        self.partial.diverged_at = step
        if not math.isfinite(evaluation.value):
            message = (
                f"The {self._settings.score.name} of task {task + 1} is {evaluation.value} at step "
                f"{step}. Such values are left out, and the run is marked as diverged."
            )
            warnings.warn(message, RunWarning, stacklevel=5)
