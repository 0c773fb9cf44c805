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
            self._control = Snapshot(self._evaluator.model), self._evaluator.first_predictions()
            self._count = 0
        elif self._count.bit_count() == 1:  # Ever more rarely: after 1, 2, 4, 8, ... steps.
            self._check_control()
        self._count += 1
        if self._trusted:
            self._kept[step] = Snapshot(self._evaluator.model)
        else:
            self._kept[step] = self._evaluator.evaluate_all()

    def evaluate(self) -> dict[int, list[Evaluation]]:
        """Return the scores of the steps that are kept, and start afresh for the next task."""
        if self._kept:
            self._check_control()
        scores = {}
        for step, kept in self._kept.items():
            if not isinstance(kept, Snapshot):
                scores[step] = kept
            elif self._trusted:
                with kept.restored():
                    scores[step] = self._evaluator.evaluate_all()
            else:
                message = (
                    f"Step {step} is left out of the curves: ACC and FORG take an earlier value "
                    "for it, or are undefined. With every=1, no step is left out."
                )
                warnings.warn(message, RunWarning, stacklevel=4)
        self._kept, self._control = {}, None
        return scores

    def _check_control(self) -> None:
        if self._control is None:
            return
        snapshot, predictions = self._control
        try:
            with snapshot.restored():
                self._trusted = self._evaluator.first_predictions() == predictions
        except Exception:  # The old model need not even run with what has changed around it.
            self._trusted = False
        if not self._trusted:
            self._control = None
            message = f"{_CAUSE} From now on it evaluates after every update, which is slower."
            warnings.warn(message, RunWarning, stacklevel=5)
