"""What a `Mitigator` can tell about the loop around it: the loss scale, and the updates.

The loop calls only `backward`, as it would call `loss.backward()`. A mitigation must also know
which calls belong to one update, and how long the gradient is without a gradient scaler's factor.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from stability_gap.methods.gradients import trained


def constants_of(loss: Tensor) -> Iterator[Tensor]:
    """Yield the constants that a loss was last multiplied or divided by."""
    node: Any = loss.grad_fn
    while node is not None and node.name() in ("MulBackward0", "DivBackward0"):
        (left, _), (right, _) = node.next_functions
        if left is not None and right is not None:
            return
        yield node._saved_other if right is None else node._saved_self
        node = left or right


class LossScale:
    """Recognise the factor of `GradScaler.scale`: one float32 tensor above 1 in all losses."""

    def __init__(self) -> None:
        self.tensor: Tensor | None = None  # A scaler keeps its tensor, also if that falls below 1.

    def read(self, losses: Sequence[Tensor]) -> float:
        first, *others = (list(constants_of(loss)) for loss in losses)
        for factor in first:
            is_shared = all(any(factor is other for other in own) for own in others)
            is_scalar = factor.dtype == torch.float32 and factor.numel() == 1
            if is_shared and is_scalar and (factor is self.tensor or factor > 1):
                self.tensor = factor
                return float(factor)
        return 1.0


class ModelWatch:
    """Tell what has happened to a model's weights and gradients since `mark`.

    Args:
        model: The model in training.
        after_step: Is called whenever an optimizer has updated the model.
    """

    def __init__(self, model: nn.Module, after_step: Callable[[], None]) -> None:
        self._model = model
        self._weights: dict[Tensor, Tensor] = {}
        self._gradients: list[tuple[Tensor, Tensor | None, int]] = []
        self._has_stepped = False
        self._after_step = weakref.WeakMethod(after_step)
        # A step need not move a weight: a warm-up begins at a learning rate of 0. The hook is
        # global, so it holds only weak references, and goes when the watch does.
        watch = weakref.proxy(self)
        hook = register_optimizer_step_post_hook(lambda optimizer, *_: watch._note_step(optimizer))
        weakref.finalize(self, hook.remove)

    def _note_step(self, optimizer: torch.optim.Optimizer) -> None:
        stepped = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if any(parameter in stepped for parameter, _, _ in self._gradients):
            self._has_stepped = True
            if after_step := self._after_step():
                after_step()

    def mark(self) -> None:
        parameters = trained(self._model)
        # An embedding with `max_norm` changes its weights in the forward pass.
        clipped = {m.weight for m in self._model.modules() if getattr(m, "max_norm", None)}
        self._weights = {p: p.detach().clone() for p in parameters if p not in clipped}
        self._gradients = [(p, p.grad, _version(p.grad)) for p in parameters]
        self._has_stepped = False

    def is_updated(self) -> bool:
        """Say whether an optimizer has stepped, or the loop has changed the weights itself."""
        if self._has_stepped:
            return True
        return not all(torch.equal(now, then.to(now)) for now, then in self._weights.items())

    def has_same_gradients(self) -> bool:
        parameters = trained(self._model)
        return len(parameters) == len(self._gradients) and all(
            now is then and now.grad is gradient and _version(gradient) == version
            for now, (then, gradient, version) in zip(parameters, self._gradients, strict=True)
        )

    def has_no_gradients(self) -> bool:
        return not any(p.grad is not None and p.grad.any() for p in trained(self._model))


def _version(gradient: Tensor | None) -> int:
    return 0 if gradient is None else gradient._version
