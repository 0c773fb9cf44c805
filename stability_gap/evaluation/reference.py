"""The reference engine: plain PyTorch, for any model on any device."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from stability_gap.data.examples import Examples, Rows, as_inputs, mask_logits
from stability_gap.models.perceptron import linear_layers

BATCH = 2048
IMAGE_BATCH = 128  # For models other than perceptrons, whose activations are far larger.


class ReferenceEngine:
    name = "reference"
    fallback: str | None = None  # Why a quicker engine has left its work to this one's methods.

    def __init__(self, tests: Sequence[Examples]) -> None:
        self.tests = tests
        self._applied: dict[Examples, Examples] = {}
        self.tasks_are_equal = all(test is tests[0] for test in tests)  # As in a control run.

    def test(self, task: int) -> Examples:
        """Return a task's test set with its pixels in place, made when it is first needed."""
        test = self.tests[task]
        if test not in self._applied:
            self._applied.setdefault(test, test.applied())
        return self._applied[test]

    def predict(self, model: nn.Module, picks: Sequence[Rows]) -> list[Tensor]:
        """Classify the picked images of the first `len(picks)` tasks."""
        return [self.classes(model, task, pick) for task, pick in enumerate(picks)]

    def correct(self, model: nn.Module, picks: Sequence[Rows]) -> Tensor:
        """Count each task's right predictions."""
        counts = []
        for found, test, pick in zip(self.predict(model, picks), self.tests, picks, strict=False):
            rows = torch.from_numpy(pick).to(found.device)
            counts.append((found == test.labels.index_select(0, rows)).sum())
        return torch.stack(counts)

    def classes(self, model: nn.Module, task: int, pick: Rows) -> Tensor:
        test = self.test(task)
        size = IMAGE_BATCH if test.labels.is_cpu and linear_layers(model) is None else BATCH
        batches = torch.from_numpy(pick).to(test.labels.device).split(size)
        logits = [model(as_inputs(test.take(rows))) for rows in batches]
        return mask_logits(torch.cat(logits), test.outputs).argmax(-1)
