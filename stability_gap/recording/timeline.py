"""Count a loop's tasks and updates, and evaluate where the schedule says.

A task's last steps are known to be its last only when it has ended, so they are evaluated late.
"""

import math
import time
import warnings

from stability_gap.errors import InputError, RunWarning
from stability_gap.evaluation.evaluator import Evaluation
from stability_gap.evaluation.testset import TestSet
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.scores import ACCURACY
from stability_gap.recording.partial import PartialCurves
from stability_gap.recording.saved import STATE_VERSION, State
from stability_gap.recording.settings import RecorderSettings
from stability_gap.recording.tasks import LabelChecks, RecordedTasks
from stability_gap.runs.store import without_nan
from stability_gap.utils.isolation import Snapshot

_CAUSE = (
    "The predictions depend on something that changes and is no layer, parameter or buffer of "
    "the model, so the recorder cannot go back to an earlier step."
)


class Timeline:
    """All of a recording that changes as it goes on."""

    def __init__(self, tasks: RecordedTasks, settings: RecorderSettings) -> None:
        self.tasks = tasks
        self.partial = PartialCurves(settings.folder, settings.score)
        self.labels = LabelChecks()
        self.step = 0
        self.skipped = SkippedSteps(tasks)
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
        task = len(self.tasks.tests)
        evaluation = self.tasks.evaluate_new(test, task, self.diverged_at is None)
        self.tasks.tests.append(test)
        if self._settings.score == ACCURACY and test.batches:
            self.labels.watch(task, test.batches)
        self._inspect(self.step, task, evaluation)
        self.partial.start_task(self.step, evaluation.value, name)
        self.skipped_updates.append(0)
        self.tasks.optimizers.note_task_start()
        self._end = None if steps is None else self.step + steps

    def advance(self) -> None:
        """Count an update, and evaluate it now, or keep it in case it is among the task's last."""
        if self.tasks.optimizers.take_skipped():
            self._skip_update()
            return
        self.step += 1
        self.tasks.note_update()
        rule = self._settings.rule
        self.skipped.forget(self.step - rule.final_steps)
        if rule.is_due(self.step, self.partial.starts[-1], self._end):
            self._add(self.step, self.tasks.evaluate_all())
        elif self._end is None or self.step > self._end:
            self.skipped.add(self.step)

    def end_task(self) -> None:
        """Evaluate the task's last steps, as far as that is still to do."""
        for step, evaluations in self.skipped.take().items():
            self._add(step, evaluations)
        if self.ends_early:
            self._add(self.step, self.tasks.evaluate_all())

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
            tests=[test.fingerprint for test in self.tasks.tests],
            names=list(self.partial.names),
            keys=[test.key for test in self.tasks.tests],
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
            evaluation_time_s=self.tasks.evaluator.seconds,
        )

    def resume(self, state: State, tests: list[TestSet]) -> None:
        """Go on from `state`. The model must have the weights of that step."""
        self.step = state["step"]
        self._end = state["end"]
        self.partial.diverged_at = state["diverged_at"]
        self.skipped_updates = list(state["skipped_updates"])
        self.tasks.tests = tests
        self.tasks.evaluator.seconds = state["evaluation_time_s"]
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

    def _skip_update(self) -> None:
        """Leave out an update that was skipped. The task's announced end comes a step nearer."""
        self.skipped_updates[-1] += 1
        if self._end is None or self._end <= self.step:
            return
        self._end -= 1
        is_due = self._settings.rule.is_due(self.step, self.partial.starts[-1], self._end)
        if is_due and self.step not in self.partial.rows:
            self._add(self.step, self.tasks.evaluate_all())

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


class SkippedSteps:
    """Keep snapshots of the latest steps that were not evaluated. The metrics read them.

    A snapshot misses what lies outside the model, such as a head that only `forward` knows. So
    each task's first snapshot is kept as a control, with the predictions of that moment. Once it
    gives others, no snapshot is trusted, and each step is evaluated as it comes.
    """

    def __init__(self, tasks: RecordedTasks) -> None:
        self._tasks = tasks
        self._kept: dict[int, Snapshot | list[Evaluation]] = {}
        self._control: tuple[Snapshot, list[list[float]]] | None = None
        self._count = 0  # Of the skipped steps since the control.
        self._trusted = True

    def forget(self, step: int) -> None:
        """Drop `step`, if it was skipped."""
        self._kept.pop(step, None)

    def add(self, step: int) -> None:
        """Keep what it takes to evaluate the model of this moment later."""
        if self._trusted and self._control is None:
            self._control = self._tasks.evaluator.snapshot(), self._tasks.first_predictions()
            self._count = 0
        elif self._count.bit_count() == 1:  # Ever more rarely: after 1, 2, 4, 8, ... steps.
            self._check_control()
        self._count += 1
        if self._trusted:
            self._kept[step] = self._tasks.evaluator.snapshot()
        else:
            self._kept[step] = self._tasks.evaluate_all()

    @property
    def evaluated(self) -> dict[int, list[Evaluation]]:
        """The kept steps that have their scores already."""
        return {step: kept for step, kept in self._kept.items() if not isinstance(kept, Snapshot)}

    def restore(self, evaluated: dict[int, list[Evaluation]]) -> None:
        self._kept = dict(evaluated)

    def evaluate(self) -> None:
        """Replace each snapshot by its scores."""
        if self._kept:
            self._check_control()
        for step, kept in list(self._kept.items()):
            if isinstance(kept, Snapshot) and self._trusted:
                self._kept[step] = self._tasks.evaluate_all(kept)
            elif isinstance(kept, Snapshot):
                self.forget(step)
                message = (
                    f"Step {step} is left out of the curves: ACC and FORG take an earlier value "
                    "for it, or are undefined. With every=1, no step is left out."
                )
                warnings.warn(message, RunWarning, stacklevel=5)

    def take(self) -> dict[int, list[Evaluation]]:
        """Return the scores of the steps that are kept, and start afresh for the next task."""
        self.evaluate()
        scores = self.evaluated
        self._kept = {}
        self._control = None
        return scores

    def _check_control(self) -> None:
        if self._control is None:
            return
        snapshot, predictions = self._control
        try:
            self._trusted = self._tasks.first_predictions(snapshot) == predictions
        except Exception:  # The old model need not even run with what has changed around it.
            self._trusted = False
        if not self._trusted:
            self._control = None
            message = f"{_CAUSE} From now on it evaluates after every update, which is slower."
            warnings.warn(message, RunWarning, stacklevel=5)
