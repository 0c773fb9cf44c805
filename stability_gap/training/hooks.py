"""A user's own code at the start and end of a task, and after each update."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn

    from stability_gap.methods.base import Batch


@dataclass(frozen=True)
class HookContext:
    """What a hook is given.

    Attributes:
        step: The number of updates so far.
        task: The task in training, counted from 1.
        model: The model in training itself, and no copy.
        optimizer: Its optimizer. `switch=reset` makes a new one for each task.
        batch: After an update, its batch, and otherwise None.
        loss: After an update, its loss, and otherwise None.
    """

    step: int
    task: int
    model: "nn.Module"
    optimizer: Any
    batch: "Batch | None" = None
    loss: "Tensor | None" = None


class Hook:
    """Subclass this, override what you need, and name the class in `hooks.NAME._target_`.

    A hook may change the model and the optimizer, so it is part of a run's identity. A checkpoint
    stores its attributes, which should be tensors, numbers and lists of them.

    Example:
        class Shrink(Hook):
            def on_task_start(self, context):
                for parameter in context.model.parameters():
                    parameter.data *= 0.9
    """

    def on_task_start(self, context: HookContext) -> None:
        """Act before a task's first update, when the step of the switch has been evaluated."""

    def on_update(self, context: HookContext) -> None:
        """Act after an update, before it is evaluated."""

    def on_task_end(self, context: HookContext) -> None:
        """Act when a task's last update has been evaluated."""

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
