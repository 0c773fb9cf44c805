"""Notice test labels that the model cannot predict, such as labels that count from 1."""

import warnings

import torch

from stability_gap.errors import InputError, RunWarning
from stability_gap.recording.batches import IGNORED, Batch
from stability_gap.recording.scoring import Evaluation

_VOID = 255  # What datasets for segmentation give a pixel without a class.


def refuse_void_label(batches: list[Batch], evaluation: Evaluation) -> None:
    """Raise `InputError` if an accuracy would count unlabelled pixels as wrong."""
    if evaluation.largest_prediction is None:
        return
    labels = torch.cat([batch.labels.unique() for batch in batches]).unique().tolist()
    if evaluation.outputs is not None:
        classes = evaluation.outputs
    elif batches[0].labels.ndim > 2:  # The model gives class numbers, for each pixel.
        classes = max([evaluation.largest_prediction, *labels[:-1]]) + 1
    else:
        return
    if labels[-1] == _VOID > classes and all(label < classes for label in labels[:-1]):
        raise InputError(
            f"A test label is {_VOID}, and the model has only the classes 0 to {classes - 1}. If "
            f"it marks what has no class, pass ignore_index={_VOID}."
        )


class LabelChecks:
    """Watch each task's labels until it has had its warning."""

    def __init__(self) -> None:
        self._checks: dict[int, _LabelCheck] = {}

    def watch(self, task: int, batches: list[Batch]) -> None:
        self._checks[task] = _LabelCheck(batches)

    def update(self, task: int, evaluation: Evaluation) -> None:
        if task in self._checks:
            self._checks[task].update(evaluation)

    def warn(self) -> None:
        for task, check in list(self._checks.items()):
            if problem := check.problem():
                del self._checks[task]
                message = (
                    f"Task {task + 1}'s test labels {problem}, so its accuracy may be wrong. "
                    "Labels must count from 0, as the model's outputs do."
                )
                warnings.warn(message, RunWarning, stacklevel=3)


class _LabelCheck:
    """Compare one task's labels with what the model puts out for it."""

    def __init__(self, batches: list[Batch]) -> None:
        labels = torch.cat([batch.labels[batch.labels != IGNORED] for batch in batches])
        self._smallest, self._largest = int(labels.min()), int(labels.max())
        self._outputs: int | None = None
        self._largest_prediction = 0

    def update(self, evaluation: Evaluation) -> None:
        """Take in an evaluation. The latest number of outputs counts, since a head may grow."""
        self._outputs = evaluation.outputs
        self._largest_prediction = max(self._largest_prediction, evaluation.largest_prediction or 0)

    def problem(self) -> str | None:
        """Say why some labels cannot be predicted, or return None."""
        labels = f"go from {self._smallest} to {self._largest}"
        if self._outputs is not None:
            if self._largest >= self._outputs:
                return f"{labels}, but the model scores only the classes 0 to {self._outputs - 1}"
        elif self._smallest > 0 and self._largest > self._largest_prediction:
            return f"{labels}, but the model never predicted more than {self._largest_prediction}"
        return None
