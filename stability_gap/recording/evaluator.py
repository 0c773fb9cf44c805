"""Evaluate a user's model on each task's test data, without a trace on its training."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from stability_gap.errors import InputError
from stability_gap.metrics.scores import ACCURACY, Score
from stability_gap.recording.batches import map_tensors
from stability_gap.recording.calling import Forward, call, main_tensor
from stability_gap.recording.predictions import Prediction, line_up
from stability_gap.recording.scoring import Evaluation, evaluate
from stability_gap.recording.state import Structure
from stability_gap.recording.testset import TestSet
from stability_gap.recording.tokens import TokenLayout, find_layout
from stability_gap.utils.isolation import evaluating, tensors


class Evaluator:
    """Hold the test data of the tasks so far, and score the model on them."""

    def __init__(self, model: nn.Module, forward: Forward | None, score: Score) -> None:
        self.model, self._forward, self._score = model, forward, score
        self.tests: list[TestSet] = []
        self.seconds = 0.0  # Spent on evaluating.
        self._layouts: dict[int, TokenLayout] = {}  # By task.

    def evaluate_new(self, test: TestSet, task: int, must_be_finite: bool = True) -> Evaluation:
        """Score a task that is not among `tests` yet, or raise `InputError`."""
        if any(map(nn.parameter.is_lazy, tensors(self.model))):
            raise InputError("The model has lazy layers. Call it once before the first task.")
        self._layouts.pop(task, None)  # That of other data, which were refused.
        with self._isolated():
            evaluation = self._evaluate(test, task)
        if must_be_finite and test.batches and not math.isfinite(evaluation.value):
            raise InputError(
                f"The {self._score.name} of task {task + 1} is {evaluation.value} at its first "
                "evaluation. Look for values that are not finite in the model and the test data."
            )
        return evaluation

    def evaluate_all(self) -> list[Evaluation]:
        with self._isolated():
            return [self._evaluate(test, task) for task, test in enumerate(self.tests)]

    def first_predictions(self) -> list[list[float]]:
        """Sum up the outputs on each task's first batch, as far as the score depends on them."""
        with self._isolated():
            return [
                self._summed_up(next(self._predictions(test, task)))
                for task, test in enumerate(self.tests)
                if test.batches
            ]

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        began = time.perf_counter()
        # Pruning, weight norm and many hooks set attributes during a forward pass.
        with Structure(self.model).restored(), evaluating(self.model):
            for module in self.model.modules():
                if isinstance(module, DistributedDataParallel):
                    # Its own forward broadcasts the buffers, which the other ranks do not expect.
                    vars(module)["forward"] = module.module
            yield
        self.seconds += time.perf_counter() - began

    def _evaluate(self, test: TestSet, task: int) -> Evaluation:
        if not test.batches:
            return Evaluation(math.nan)
        return evaluate(self._score, self._predictions(test, task))

    def _predictions(self, test: TestSet, task: int) -> Iterator[Prediction]:
        if task not in self._layouts:
            self._layouts[task] = find_layout(self.model, test.batches)
        device = next((p.device for p in self.model.parameters()), None)
        for batch in test.batches:
            inputs = map_tensors(lambda x: x.to(device, copy=True), batch.inputs)
            if self._forward:
                output = self._forward(self.model, inputs, task)
            else:
                output = call(self.model, replace(batch, inputs=inputs))
            yield line_up(main_tensor(output), batch, self._layouts[task])

    def _summed_up(self, prediction: Prediction) -> list[float]:
        if self._score == ACCURACY and prediction.has_logits:
            return prediction.outputs.argmax(1).tolist()
        outputs = prediction.outputs.float().nan_to_num()
        return (outputs.norm(dim=1) if prediction.has_logits else outputs).flatten().tolist()
