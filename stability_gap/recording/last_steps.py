"""Keep the means to evaluate a task's last steps, when its length is not known beforehand.

The metrics read those steps, and a sparse schedule skips most of them. So the recording keeps a
snapshot of the model for each of the latest skipped steps, and evaluates these when the task ends.

A snapshot misses what lies outside the model, such as a head that only `forward` knows. So each
task's first snapshot is kept as a control, with the predictions of that moment. Once the control
gives other predictions, no snapshot is trusted, and each step is evaluated as it comes.
"""

import warnings

from stability_gap.errors import RunWarning
from stability_gap.evaluation.evaluator import Evaluation
from stability_gap.recording.tasks import RecordedTasks
from stability_gap.utils.isolation import Snapshot


class LastSteps:
    """The latest steps that were skipped: `evaluated` has scores, and the others a snapshot."""

    def __init__(self, tasks: RecordedTasks, evaluated: dict[int, list[Evaluation]]) -> None:
        self.evaluated = evaluated
        self._tasks = tasks
        self._snapshots: dict[int, Snapshot] = {}
        self._control: tuple[Snapshot, list[list[float]]] | None = None
        self._added = 0  # The steps since the control was taken.
        self._is_trusted = True

    def add(self, step: int) -> None:
        """Keep what it takes to evaluate the model of this moment later."""
        if self._is_trusted and self._control is None:
            self._control = (self._tasks.snapshot(), self._tasks.first_predictions())
            self._added = 0
        elif self._added.bit_count() == 1:  # Ever more rarely: after 1, 2, 4, 8, ... steps.
            self._check_control()
        self._added += 1
        if self._is_trusted:
            self._snapshots[step] = self._tasks.snapshot()
        else:
            self.evaluated[step] = self._tasks.evaluate_all()

    def forget(self, step: int) -> None:
        """Drop `step`, which cannot be among the last any more."""
        self._snapshots.pop(step, None)
        self.evaluated.pop(step, None)

    def evaluate(self) -> None:
        """Replace each snapshot by its scores."""
        if self._snapshots:
            self._check_control()
        for step in list(self._snapshots):
            snapshot = self._snapshots.pop(step)
            if self._is_trusted:
                self.evaluated[step] = self._tasks.evaluate_all(snapshot)
            else:
                message = (
                    f"Step {step} is left out of the curves: ACC and FORG take an earlier value "
                    "for it, or are undefined. With every=1, no step is left out."
                )
                warnings.warn(message, RunWarning, stacklevel=5)

    def take(self) -> dict[int, list[Evaluation]]:
        """Return the scores of the kept steps, and start afresh for the next task."""
        self.evaluate()
        scores = dict(sorted(self.evaluated.items()))
        self.evaluated = {}
        self._control = None
        return scores

    def _check_control(self) -> None:
        if self._control is None:
            return
        snapshot, predictions = self._control
        try:
            self._is_trusted = self._tasks.first_predictions(snapshot) == predictions
        except Exception:  # The old model need not even run with what has changed around it.
            self._is_trusted = False
        if not self._is_trusted:
            self._control = None
            message = (
                "The predictions depend on something that changes and is no layer, parameter or "
                "buffer of the model, so the recorder cannot go back to an earlier step. From now "
                "on it evaluates after every update, which is slower."
            )
            warnings.warn(message, RunWarning, stacklevel=5)
