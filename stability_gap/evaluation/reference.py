"""The reference engine for our trainer: plain PyTorch, for any model, data and objective."""

from collections.abc import Sequence
from typing import Generic

import numpy as np
import torch
from torch import Tensor, nn

from stability_gap.data.batches import Rows, Source
from stability_gap.data.examples import Examples, SourceT, as_inputs
from stability_gap.evaluation.evaluator import Evaluation
from stability_gap.evaluation.features import FeatureCache
from stability_gap.models.inspection import examples_per_pass
from stability_gap.models.perceptron import linear_layers
from stability_gap.objectives.classification import mask_logits

BATCH = 2048
IMAGE_BATCH = 128  # For models other than perceptrons, whose activations are far larger.


class ReferenceEngine(Generic[SourceT]):
    """Score the picked rows of each task's test data by the objective of those data."""

    name = "reference"
    fallback: str | None = None  # Why a quicker engine has left its work to plain PyTorch.

    def __init__(self, tests: Sequence[SourceT]) -> None:
        self.tests = tests
        self._applied: dict[int, SourceT] = {}  # By the id of the test set.
        self._features = FeatureCache()

    def test(self, task: int) -> SourceT:
        """Return a task's test set. Images get their pixels in place when they are first needed."""
        test = self.tests[task]
        if id(test) not in self._applied:
            applied = test.applied() if isinstance(test, Examples) else test
            self._applied.setdefault(id(test), applied)  # type: ignore[arg-type]
        return self._applied[id(test)]

    def evaluate(self, model: nn.Module, picks: Sequence[Rows]) -> list[Evaluation]:
        """Score the first `len(picks)` tasks. The tasks of a control run share one score."""
        pairs = zip(self.tests, picks, strict=False)
        if all(test is self.tests[0] and _are_equal(pick, picks[0]) for test, pick in pairs):
            return [Evaluation(self._scores(model, picks[:1])[0])] * len(picks)
        return list(map(Evaluation, self._scores(model, picks)))

    def predict(
        self: "ReferenceEngine[Examples]", model: nn.Module, picks: Sequence[Rows]
    ) -> list[Tensor]:
        """Classify the picked images of the first `len(picks)` tasks."""
        return [self.classes(model, task, pick) for task, pick in enumerate(picks)]

    def classes(
        self: "ReferenceEngine[Examples]", model: nn.Module, task: int, pick: Rows
    ) -> Tensor:
        """Classify the picked images of one task in plain PyTorch."""
        return mask_logits(self.logits(model, task, pick), self.tests[task].outputs).argmax(-1)

    def logits(
        self: "ReferenceEngine[Examples]", model: nn.Module, task: int, pick: Rows
    ) -> Tensor:
        test = self.test(task)
        device = test.labels.device
        batches = (torch.from_numpy(rows).to(device) for rows in _split(pick, model, test))
        return torch.cat([model(as_inputs(test.take(rows))) for rows in batches])

    def _scores(self, model: nn.Module, picks: Sequence[Rows]) -> list[float]:
        scores = []
        for task, pick in enumerate(picks):
            test = self.test(task)
            fetched = (test.fetch(rows, None) for rows in _split(pick, model, test))
            module, batches = self._features.shortcut(model, test, pick, fetched)
            sums, counts = zip(*(test.objective.evaluate(module, b) for b in batches), strict=True)
            scores.append(float(_total(sums) / _total(counts)))
        return scores


class PredictingEngine(ReferenceEngine[Examples]):
    """Score the accuracy on images by `predict`, which the engines of accel/ make quicker."""

    def _scores(self, model: nn.Module, picks: Sequence[Rows]) -> list[float]:
        """Count in NumPy, whose small operations hold up the training thread less than torch's."""
        scores = []
        for classes, test, pick in zip(self.predict(model, picks), self.tests, picks, strict=False):
            is_right = classes.cpu().numpy() == test.labels.cpu().numpy()[pick]
            scores.append(100 * int(np.count_nonzero(is_right)) / len(pick))
        return scores


def _split(pick: Rows, model: nn.Module, test: Source) -> list[Rows]:
    """Split rows into batches whose activations are of a size that suits the model's device."""
    size = BATCH
    if linear_layers(model) is None:
        is_on_cpu = all(parameter.is_cpu for parameter in model.parameters())
        size = examples_per_pass(model, test, IMAGE_BATCH if is_on_cpu else BATCH)
    return np.split(pick, range(size, len(pick), size))


def _are_equal(first: Rows, second: Rows) -> bool:
    return first is second or np.array_equal(first, second)


def _total(values: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(values)).cpu().double().sum()
