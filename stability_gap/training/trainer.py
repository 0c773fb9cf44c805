"""The training loop, for a single run and for a stack of seeds alike."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from stability_gap.training.phases import Phase


class Learns(Protocol):
    def start_task(self, phase: Phase) -> None: ...
    def update(self, phase: Phase, step: int) -> Tensor: ...
    def end_task(self, phase: Phase) -> None: ...


def _nothing(step: int) -> None:
    pass


class Trainer:
    """Train a learner on each task in turn, and measure after every update.

    Step k is the model after k updates, and `losses[k - 1]` gets the loss of update k. The
    functions that `fit` takes are called with every step, and act if that is due.
    """

    def __init__(self, learner: Learns, phases: Sequence[Phase], losses: Tensor) -> None:
        self.learner, self.phases, self.losses = learner, phases, losses
        self.step = 0

    def fit(
        self,
        evaluate: Callable[[int], None],
        prepare_probe: Callable[[int], None] = _nothing,
        probe: Callable[[int], None] = _nothing,
        checkpoint: Callable[[int], None] = _nothing,
        progress: Callable[[int], None] = _nothing,
        tasks: int | None = None,
    ) -> None:
        """Train from `self.step` on, to the end of all tasks or of the first `tasks`."""
        if self.step == 0:
            evaluate(0)
            probe(0)
        for phase in self.phases[:tasks]:
            while self.step < phase.stop:
                prepare_probe(self.step + 1)
                if self.step == phase.start:
                    self.learner.start_task(phase)
                self.losses[self.step] = self.learner.update(phase, self.step)
                self.step += 1
                evaluate(self.step)
                probe(self.step)
                if self.step == phase.stop:
                    self.learner.end_task(phase)
                progress(self.step)
                checkpoint(self.step)
