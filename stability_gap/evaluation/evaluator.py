"""The evaluator, which scores a model in place for our trainer, the recorder and the callbacks."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from torch import nn

from stability_gap.utils.isolation import (
    Snapshot,
    UndoableWrites,
    Weights,
    eval_mode,
    isolated,
    swapped,
    with_copies,
)

Test = TypeVar("Test", contravariant=True)  # What an engine scores one task on.


@dataclass(frozen=True)
class Evaluation:
    """One evaluation of one task. The last two fields are those of an accuracy."""

    value: float
    diverged: bool = False
    outputs: int | None = None  # Logits per example, or None where the model gives class numbers.
    largest_prediction: int | None = None


class Engine(Protocol[Test]):
    """What computes the scores: `ReferenceEngine`, a quicker one of accel/, or `BatchEngine`."""

    def evaluate(self, model: nn.Module, tests: Sequence[Test]) -> list[Evaluation]:
        """Score a model in eval mode on the first tasks, each on its entry of `tests`."""
        ...


class Evaluator(Generic[Test]):
    """Score the model that is in training, and leave no trace on that training.

    Args:
        model: The model in training. It is evaluated in place.
        engine: Computes the scores.
        weights: Returns the weights that are evaluated in place of the model's own, such as an
            average or those of a schedule-free optimizer.
        readout: Changes the model before each evaluation, as a mitigation may.
        undo_hooks: Whether to undo what the model's hooks write outside the model. In a user's own
            loop that is left to the hooks, which can tell an evaluation by `module.training`.
    """

    def __init__(
        self,
        model: nn.Module,
        engine: Engine[Test],
        weights: Callable[[], Weights] = tuple,
        readout: Callable[[nn.Module], None] | None = None,
        undo_hooks: bool = True,
    ) -> None:
        self.model = model
        self.engine = engine
        self.weights = weights
        self.readout = readout
        self.seconds = 0.0  # Spent on measuring.
        self._undo_hooks = undo_hooks
        self._writes_parameters = False  # Whether the model's forward pass does.

    def evaluate(self, tests: Sequence[Test], at: Snapshot | None = None) -> list[Evaluation]:
        """Score the first tasks, with the model as it is now or as it was `at` a snapshot."""
        with self.measuring(at):
            return self.engine.evaluate(self.model, tests)

    def check_forward(self, tests: Sequence[Test]) -> None:
        """Watch a small evaluation. If it writes into a parameter, later ones get copies of them.

        A hook that masks or clamps a weight in place does that.
        """
        with self.measuring():
            writes = UndoableWrites(only=self.model.parameters())
            with writes:
                self.engine.evaluate(self.model, tests)
            self._writes_parameters = writes.count > 0
            writes.undo()

    @contextmanager
    def measuring(self, at: Snapshot | None = None) -> Iterator[None]:
        """Make the model the one that the curves describe, and afterwards exactly what it was."""
        began = time.perf_counter()
        model = self.model
        with at.restored() if at else swapped(self.weights()):
            readout = None if at else self.readout  # A snapshot is taken after the readout.
            copies = with_copies(model.parameters()) if readout or self._writes_parameters else ()
            with isolated(model, copies, self._undo_hooks), eval_mode(model):
                if readout:
                    readout(model)
                yield
        self.seconds += time.perf_counter() - began

    def snapshot(self) -> Snapshot:
        """Keep the model that the curves describe now, to evaluate or to restore it later."""
        with swapped(self.weights()):
            if self.readout is None:
                return Snapshot(self.model)
            with isolated(self.model, with_copies(self.model.parameters()), self._undo_hooks):
                with eval_mode(self.model):
                    self.readout(self.model)
                return Snapshot(self.model)
