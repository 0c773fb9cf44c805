"""Evaluate a user's model on each task's test data, without a trace on its training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from stability_gap.errors import InputError
from stability_gap.recording.state import Structure
from stability_gap.recording.testset import Batch
from stability_gap.utils.isolation import evaluating

Forward = Callable[[nn.Module, Any, int], Any]


@dataclass(frozen=True)
class Score:
    """One evaluation of one task."""

    accuracy: float  # In percent.
    diverged: bool  # Whether an output was NaN.
    outputs: int | None  # Scores per example, or None where `forward` returns class numbers.
    largest_prediction: int


class Evaluator:
    """Hold the test data of the tasks so far, and score the model on them."""

    def __init__(self, model: nn.Module, forward: Forward | None) -> None:
        self.model = model
        self.tests: list[list[Batch]] = []
        self._forward = forward or (lambda model, inputs, task: model(inputs))

    def add_task(self, batches: list[Batch]) -> Score:
        """Add a task and score it. If that fails, the task is not added."""
        with self._isolated():
            score = self._score(batches, len(self.tests))
        self.tests.append(batches)
        return score

    def scores(self) -> list[Score]:
        """Score every task."""
        with self._isolated():
            return [self._score(batches, task) for task, batches in enumerate(self.tests)]

    def first_predictions(self) -> list[list[int]]:
        """Predict the classes of each task's first batch."""
        with self._isolated():
            return [
                self._predict(test[0], task)[1].tolist() for task, test in enumerate(self.tests)
            ]

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        # Pruning, weight norm and many hooks set attributes during a forward pass.
        with Structure(self.model).restored(), evaluating(self.model):
            for module in self.model.modules():
                if isinstance(module, DistributedDataParallel):
                    # Its own forward broadcasts the buffers, which the other ranks do not expect.
                    vars(module)["forward"] = module.module
            yield

    def _score(self, batches: list[Batch], task: int) -> Score:
        correct = total = largest = 0
        diverged = False
        for inputs, labels in batches:
            output, predicted = self._predict((inputs, labels), task)
            correct += int((predicted == labels.cpu()).sum())
            total += len(labels)
            largest = max(largest, int(predicted.max()))
            diverged = diverged or bool(output.isnan().any())
        outputs = output.shape[1] if _are_scores(output) else None
        return Score(100 * correct / total, diverged, outputs, largest)

    def _predict(self, batch: Batch, task: int) -> tuple[Tensor, Tensor]:
        """Return the model's output, and the classes that it stands for."""
        inputs, labels = batch
        device = next((p.device for p in self.model.parameters()), None)
        copied = tree_map_only(Tensor, lambda x: x.to(device, copy=True), inputs)
        output = self._forward(self.model, copied, task)
        return output, _classes(output, len(labels))


def _are_scores(output: Tensor) -> bool:
    return output.ndim == 2 and output.shape[1] > 1


def _classes(output: Any, examples: int) -> Tensor:
    if isinstance(output, Tensor) and output.shape[:1] == (examples,):
        if _are_scores(output):
            return output.argmax(1).cpu()
        if output.numel() == examples and not output.is_floating_point():
            return output.flatten().cpu()
    found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
    raise InputError(
        f"For {examples} examples the model gave {found}, not scores [examples, classes]. Pass "
        "forward=lambda model, inputs, task: ..., which returns such scores or class numbers."
    )
