"""What a mitigation is given, and the stages of an update at which it can act."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from stability_gap.data.batches import Batch, Source
from stability_gap.methods.base import Method
from stability_gap.objectives.base import Inputs


@dataclass(frozen=True)
class MitigationContext:
    """The update that is being made.

    Attributes:
        model: The model in training.
        task: The task in training, counted from 1.
        step: The number of its updates before this one.
        old_inputs: Draws up to so many inputs from the old examples that the method has at hand.
        is_first_pass: False when an optimizer with a closure asks for the gradient again.
        batch: In the stage `loss`, the examples that `compute` runs the model on.
        method: In the stage `loss`, the method whose loss `compute` gives.
        tasks: The training sets so far, the newest last. A user's own loop has none.
        task_start: The number of the run's updates before this task. A user's own loop has 0.
    """

    model: nn.Module
    task: int
    step: int
    old_inputs: Callable[[int], Inputs]
    is_first_pass: bool = True
    batch: Batch | None = None
    tasks: Sequence[Source] = ()
    task_start: int = 0
    method: Method | None = None


@dataclass(frozen=True)
class Gradients:
    """The method's gradient in two parts, each one vector over all trained parameters.

    Attributes:
        old: The gradient of the old examples' share of the loss.
        new: That of the new examples' share. Either is 0 if the batch has no such examples.
        new_weight: The factor of `new` in `total`. A curriculum lowers it.
        old_tasks: Under `needs_each_old_task`, the gradient of each old task's mean loss.
    """

    old: Tensor
    new: Tensor
    new_weight: float = 1.0
    old_tasks: tuple[Tensor, ...] = ()

    @property
    def total(self) -> Tensor:
        return self.old.add(self.new, alpha=self.new_weight)


class Mitigation:
    """Subclass this, and override the stages that you need. They are listed in their order.

    A checkpoint stores the attributes, so they must be tensors, numbers, or lists or dicts of them.

    Attributes:
        order: Within a stage, mitigations act from the lowest order to the highest.
        needs_old_examples: Whether the method has to rehearse, as `joint` and `replay` do.
        needs_each_old_task: Whether `Gradients.old_tasks` is to be filled.
        loss_is_per_example: Whether `loss` adds at most a sum over the examples. The old and the
            new examples can then take passes of their own, which is quicker.

    Example:
        class Halved(Mitigation):
            def combine(self, gradients, context):
                return dataclasses.replace(gradients, new=gradients.new / 2)
    """

    order = 100
    needs_old_examples = False
    needs_each_old_task = False
    loss_is_per_example = False

    def check(self, model: nn.Module, method: Method, tasks: Sequence[Source]) -> None:
        """Raise `InputError` before training if the run is unfit. Changes to `model` are undone."""

    def start_update(self, context: MitigationContext) -> None:
        """Act once before each update. `context.step` is 0 at the start of a task."""

    def batch(self, batch: Batch, context: MitigationContext) -> Batch:
        """Return the batch that the update is to train on."""
        return batch

    def loss(self, compute: Callable[[], Tensor], context: MitigationContext) -> Tensor:
        """Return the loss. `compute` runs the model on the batch, or on its old or new part."""
        return compute()

    def combines(self, context: MitigationContext) -> bool:
        """Say whether this update needs `combine`, which costs a pass per part of the batch."""
        return overrides(self, "combine")

    def combine(self, gradients: Gradients, context: MitigationContext) -> Gradients:
        """Change the gradient's parts. It is called from the second task on."""
        return gradients

    def transform(self, gradient: Tensor, context: MitigationContext) -> Tensor:
        """Return the whole gradient, as one vector, that the optimizer is to get."""
        return gradient

    def edit_gradients(self, context: MitigationContext) -> None:
        """Change the parameters' `grad` in place, before clipping. Twice must be as once."""

    def end_update(self, context: MitigationContext) -> None:
        """Act once after the optimizer's step, before hooks and evaluation. Gradients are off."""

    def readout(self, model: nn.Module, examples: Callable[[int], Batch]) -> None:
        """Change the weights that are about to be evaluated. The change is undone afterwards.

        `examples` gives up to so many training examples of each task so far, from those that the
        method has at hand. They stay the same during a task.
        """

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def overrides(mitigation: Mitigation, *stages: str) -> bool:
    """Say whether a mitigation acts at any of these stages."""
    return any(getattr(type(mitigation), name) is not getattr(Mitigation, name) for name in stages)
