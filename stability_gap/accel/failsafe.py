"""The switch that takes a run back to plain PyTorch while it trains."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from stability_gap.errors import describe
from stability_gap.models.inspection import not_a_plain_perceptron


class Failsafe:
    """`reason` is None while the quick parts may serve, and then says why they stopped."""

    def __init__(self, model: nn.Module) -> None:
        self.reason: str | None = None
        self._model = model
        self._parts = [*model.modules(), *model.parameters()]  # Keeps their ids in use.
        self._layout = _layout(model)

    @property
    def active(self) -> bool:
        return self.reason is None

    def check_model(self) -> bool:
        """Stop if a user's code has changed more of the model than its weights' values."""
        if self.active:
            change = not_a_plain_perceptron(self._model)
            if change is None and _layout(self._model) != self._layout:
                change = "the model's layers were replaced"
            if change:
                self.reason = f"{change} since the run began"
        return self.active

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Stop on any error. The code after the block then does its work in plain PyTorch."""
        try:
            yield
        except Exception as error:
            self.reason = self.reason or f"a kernel failed ({describe(error)})"


def _layout(model: nn.Module) -> list[object]:
    return [*map(id, model.modules()), *((id(p), p.shape) for p in model.parameters())]
