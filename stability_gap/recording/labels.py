"""Notice test labels that the model cannot predict, such as labels that count from 1."""

from stability_gap.recording.evaluator import Score
from stability_gap.recording.testset import Batch


class LabelCheck:
    """Compare one task's labels with what the model puts out for it."""

    def __init__(self, batches: list[Batch]) -> None:
        self._smallest = min(int(labels.min()) for _, labels in batches)
        self._largest = max(int(labels.max()) for _, labels in batches)
        self._outputs: int | None = None
        self._largest_prediction = 0

    def update(self, score: Score) -> None:
        """Take in an evaluation. The latest number of outputs counts, since a head may grow."""
        self._outputs = score.outputs
        self._largest_prediction = max(self._largest_prediction, score.largest_prediction)

    def problem(self) -> str | None:
        """Say why some labels cannot be predicted, or return None."""
        labels = f"go from {self._smallest} to {self._largest}"
        if self._outputs is not None:
            if self._largest >= self._outputs:
                return f"{labels}, but the model scores only the classes 0 to {self._outputs - 1}"
        elif self._smallest > 0 and self._largest > self._largest_prediction:
            return f"{labels}, but the model never predicted more than {self._largest_prediction}"
        return None
