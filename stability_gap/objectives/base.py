"""The interface of an objective."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor, nn

from stability_gap.metrics.scores import Score

Inputs = Tensor | Mapping[str, Tensor]  # A dict holds the model's keyword arguments.


class Labelled(Protocol):
    """The attributes of a `Batch` that an objective reads."""

    @property
    def inputs(self) -> Inputs: ...

    @property
    def labels(self) -> Tensor: ...

    @property
    def outputs(self) -> Tensor | None: ...


class Objective(ABC):
    """A loss per example and a score. An objective has no state.

    Attributes:
        score: The name, direction and unit of what `evaluate` measures.
        values_per_pass: How many input values a measurement passes through the model at once.
    """

    score: Score
    values_per_pass = 2**21  # 13 colour images of 224 × 224.

    def examples_per_pass(self, shape: Sequence[int]) -> int:
        """Return how many inputs of this shape a measurement takes at once."""
        return max(1, self.values_per_pass // math.prod(shape))

    def logits(self, model: nn.Module, batch: Labelled) -> Tensor:
        """Run the model on the batch's inputs."""
        inputs = batch.inputs
        outputs = model(**inputs) if isinstance(inputs, Mapping) else model(inputs)
        return getattr(outputs, "logits", outputs)  # Hugging Face wraps them.

    def loss(self, model: nn.Module, batch: Labelled) -> Tensor:
        """Return the loss of each example, as a vector."""
        return self.loss_from_logits(self.logits(model, batch), batch)

    @abstractmethod
    def loss_from_logits(self, logits: Tensor, batch: Labelled) -> Tensor:
        """Return the loss of each example, for a caller that has run the model itself."""

    @abstractmethod
    def evaluate(self, model: nn.Module, batch: Labelled) -> tuple[Tensor, Tensor]:
        """Return a sum and a count, on the device. Over all batches, their ratio is the score."""
