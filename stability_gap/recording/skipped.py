"""Evaluate a task's last steps, which are known to be its last only when it has ended."""

import warnings

from stability_gap.errors import RunWarning
from stability_gap.recording.evaluator import Evaluator
from stability_gap.recording.scoring import Evaluation
from stability_gap.recording.state import Snapshot

_CAUSE = (
    "The predictions depend on something that changes and is no layer, parameter or buffer of "
    "the model, so the recorder cannot go back to an earlier step."
)


class SkippedSteps:
    """Keep snapshots of the latest steps that were not evaluated. The metrics read them.

    A snapshot misses what lies outside the model, such as a head that only `forward` knows. So
    each task's first snapshot is kept as a control, with the predictions of that moment. Once it
    gives others, no snapshot is trusted, and each step is evaluated as it comes.
    """

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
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
            self._control = self._evaluator.snapshot(), self._evaluator.first_predictions()
            self._count = 0
        elif self._count.bit_count() == 1:  # Ever more rarely: after 1, 2, 4, 8, ... steps.
            self._check_control()
        self._count += 1
        if self._trusted:
            self._kept[step] = self._evaluator.snapshot()
        else:
            self._kept[step] = self._evaluator.evaluate_all()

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
                with self._evaluator.at(kept):
                    self._kept[step] = self._evaluator.evaluate_all()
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
        scores, self._kept, self._control = self.evaluated, {}, None
        return scores

    def _check_control(self) -> None:
        if self._control is None:
            return
        snapshot, predictions = self._control
        try:
            with self._evaluator.at(snapshot):
                self._trusted = self._evaluator.first_predictions() == predictions
        except Exception:  # The old model need not even run with what has changed around it.
            self._trusted = False
        if not self._trusted:
            self._control = None
            message = f"{_CAUSE} From now on it evaluates after every update, which is slower."
            warnings.warn(message, RunWarning, stacklevel=5)
