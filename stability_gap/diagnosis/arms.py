"""The arms of a diagnosis, and the switch that they start from.

An arm is the training after the switch with one thing changed. All arms of one data order get the
same batches. `RunSwitch` trains them in our trainer, and `ModelSwitch` with a user's own objects.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn, optim

from stability_gap.evaluation.evaluator import Evaluator
from stability_gap.metrics.scores import Score
from stability_gap.models.inspection import training_batch_norms
from stability_gap.optimizers import moments
from stability_gap.optimizers.composites import leaves

Group = dict[str, Any]  # One of an optimizer's `param_groups`.
ADAMS = (optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam)
STEPS = 50  # The length of an arm, after any warm-up.
MORE_OLD = 8  # The factor of "a much larger old batch".


@dataclass(frozen=True)
class Remedy:
    """A change that users can make: overrides for our trainer, or else lines of Python."""

    label: str
    settings: list[str] | None = None
    code: str | None = None


@dataclass(frozen=True)
class Arm:
    """What differs from the plain training after the switch.

    Attributes:
        name: That of its stored runs.
        label: What the tables call it.
        cause: The cause that it tests.
        effect: What it does to the gap if that is the cause.
        new_data: Whether the new task arrives. If not, old examples take its place.
        restart: If false, the optimizer keeps its state, and the rate does not rise.
        stretch: So many of its updates stand for one of the plain arm's, also in a schedule.
        old_factor: Multiplies the number of old examples in an update, but not their share of the
            loss. Where they are a minority, they also become as many as the new ones.
        change_group: Returns the settings that change in one of the optimizer's groups.
        change_state: Changes the optimizer's state once, at the switch.
        remedy: Is applied as a user would apply it.
    """

    name: str
    label: str
    cause: str | None = None
    effect: Literal["removes", "reproduces"] = "removes"
    new_data: bool = True
    restart: bool = True
    stretch: int = 1
    old_factor: int = 1
    change_group: Callable[[Group], Group] = field(default=lambda group: {})
    change_state: Callable[[nn.Module, Any], None] = field(default=lambda model, optimizer: None)
    remedy: Remedy | None = None


@dataclass(frozen=True)
class Trial:
    """One arm under way, on one data order. `update` leaves its gradients in the model."""

    update: Callable[[], None]
    evaluator: Evaluator[Any]
    optimizer: Callable[[], Any]


class Switch(ABC):
    """A model and its optimizer at the moment when new data arrive.

    Attributes:
        name: Names the diagnosis's folder.
        score: What `scores` measures.
        steps: The default length of an arm.
        most_steps: The updates that the new task has at all.
        restarts: Whether the optimizer starts afresh, or its rate rises.
        keeps_state: Whether the optimizer brings a state along.
        was_training: False if the rate before the switch counts as 0, as a pretrained model's does.
        replays: Whether each update has old examples, of which it could take more.
        test_sizes: The numbers of old and of new test examples.
        device: That of the model.
    """

    name: str
    score: Score
    steps: int
    most_steps: int
    restarts: bool
    keeps_state: bool
    was_training: bool
    replays: bool
    test_sizes: list[int | None]
    device: torch.device

    @abstractmethod
    def trial(self, arm: Arm, order: int) -> AbstractContextManager[Trial]:
        """Begin an arm at the switch. The block leaves no trace on the switch."""

    @abstractmethod
    def scores(self, model: nn.Module) -> tuple[float, float]:
        """Return the old and the new test score of a model in eval mode."""

    @abstractmethod
    def sample(self, task: Literal["old", "new"], order: int) -> list[Any]:
        """Return a few batches of one task's training data."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Return the mean loss of one batch of a `sample`."""

    @abstractmethod
    def remedy(self, kind: str, optimizer: Any, divisor: int, steps: int) -> Remedy:
        """Spell out a remedy of remedies.py. One that lowers the rate divides it by `divisor`."""


def momentum_of(optimizer: Any) -> float:
    """Return the momentum of SGD, RMSprop or an Adam, and 0 for any other optimizer."""
    leaf, *others = leaves(optimizer)
    if others or not isinstance(leaf, (optim.SGD, optim.RMSprop, *ADAMS)):
        return 0.0
    return max(g["betas"][0] if "betas" in g else g["momentum"] for g in leaf.param_groups)


def without_momentum(group: Group) -> Group:
    """Keep the effective rate: momentum adds up the gradients, whereas Adam averages them."""
    if "betas" in group:
        return {"betas": (0.0, group["betas"][1])}
    gain = (1 - group.get("dampening", 0)) / (1 - group["momentum"]) if group["momentum"] else 1
    return {"momentum": 0.0, "lr": group["lr"] * gain}


def _refresh(squares: dict[str, Tensor], model: nn.Module, optimizer: Any) -> None:
    """Raise the second moment to `squares`. Lowering it would lengthen other weights' steps."""
    (leaf,) = leaves(optimizer)
    names = {weight: name for name, weight in model.named_parameters()}
    for group in leaf.param_groups:
        for weight in group["params"]:
            state = leaf.state.get(weight)
            if not state or names[weight] not in squares:
                continue
            if "betas" in group:  # Adam divides the moment by this bias.
                bias = 1 - group["betas"][1] ** float(state["step"])
                state["exp_avg_sq"].clamp_(min=bias * squares[names[weight]])
            else:
                state["square_avg"].clamp_(min=squares[names[weight]])


def refreshed(squares: dict[str, Tensor]) -> Arm:
    """`squares` are the mean squared gradients after the switch, by the weights' names."""
    refresh = partial(_refresh, squares)
    return Arm("refreshed", "second moment refreshed", "second_moment", change_state=refresh)


def ladder(stretch: int) -> Arm:
    return Arm(
        f"ladder_{stretch}",
        f"rate / {stretch}, {stretch} times the steps",
        "overshoot",
        stretch=stretch,
        change_group=lambda group: {"lr": group["lr"] / stretch},
    )


CONTROL = Arm("control", "control: no switch", new_data=False, restart=False)
PLAIN = Arm("plain", "plain: the switch as it is")
RESTART_ONLY = Arm("restart_only", "restart, on old data", "restart", "reproduces", new_data=False)
NO_RESTART = Arm("no_restart", "new data, no restart", "restart", restart=False)
RATE_0 = Arm("rate_0", "rate 0", "batch_norm", "reproduces", change_group=lambda group: {"lr": 0.0})
NO_MOMENTUM = Arm(
    "no_momentum", "no momentum, same step size", "momentum", change_group=without_momentum
)
EMPTIED = Arm(
    "emptied",
    "momentum emptied once",
    "momentum",
    change_state=lambda model, optimizer: moments.reset(optimizer, moments.FIRST),
)
LARGER_OLD_BATCH = Arm("more_old", "a much larger old batch", "replay_noise", old_factor=MORE_OLD)
LADDER = (ladder(3), ladder(10))
# These two do not train. They are surgery on the plain arm's low point.
OLD_STATISTICS = Arm("old_statistics", "low point, old data's statistics", "batch_norm")
OLD_HEAD = Arm("old_head", "low point, old head put back", "head")


def batch_norms(model: nn.Module) -> list[Any]:
    """Return the batch norm layers whose running statistics move as the model is now."""
    return [norm for norm in training_batch_norms(model).values() if norm.track_running_stats]


def choose_arms(switch: Switch) -> tuple[list[Arm], Any]:
    """Return the arms besides the ladder that can apply, cheapest first, and an optimizer.

    A few updates at rate 0 show the optimizer after the switch, and the gradients that it will get.
    """
    updates = min(8, switch.most_steps)
    squares: dict[str, Tensor] = {}
    with switch.trial(RATE_0, order=0) as trial:
        model = trial.evaluator.model
        for _ in range(updates):
            trial.update()
            for name, weight in model.named_parameters():
                if weight.grad is not None:
                    squares[name] = squares.get(name, 0) + weight.grad.square() / updates
        optimizer = trial.optimizer()
        has_batch_norm = bool(batch_norms(model))
    leaf, *others = leaves(optimizer)
    has_second_moment = not others and isinstance(leaf, (optim.RMSprop, *ADAMS))
    has_momentum = 0 < momentum_of(optimizer) < 1
    can_empty = has_momentum and moments.can_reset(optimizer, moments.FIRST)
    candidates = [
        (RESTART_ONLY, switch.restarts),
        (NO_RESTART, switch.restarts and switch.was_training),
        (RATE_0, has_batch_norm),
        (refreshed(squares), has_second_moment and switch.keeps_state),
        (NO_MOMENTUM, has_momentum),
        (EMPTIED, can_empty and switch.keeps_state),
        (LARGER_OLD_BATCH, switch.replays),
    ]
    return [arm for arm, applies in candidates if applies], optimizer
