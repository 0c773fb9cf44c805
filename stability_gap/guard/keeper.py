"""The guard's rule, which our trainer, a user's loop and other trainers share.

It acts on the weights after the optimizer's step, so it does not matter how that step was made.
The probes only accept or reject weights. A gradient is never taken on them.
"""

import copy
import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from stability_gap.errors import RunWarning
from stability_gap.methods.gradients import trained_by_name
from stability_gap.metrics.scores import Score
from stability_gap.optimizers.composites import leaves
from stability_gap.reporting.guard import STALL_SHARE, STALL_UPDATES, GuardRecord, describe_stall
from stability_gap.utils.isolation import evaluating, swapped

# Shares of the budget. Beyond a drop of STEER, updates are steered. Beyond FREE, one update may add
# at most JUMP: a probe misjudges a large change more than a small one.
STEER = 0.3
FREE = 0.75
JUMP = 0.5
# The pace is the share of an update that is tried first. It follows whether that was accepted.
SLOWER = 0.7
FASTER = 1.3
SLOWEST = 0.01
MOMENTUM = 0.7  # Of the correction, which averages the noise of its batches.
MOST_BATCHES = 3  # That steer one update. The lower the pace, the more are worth their time.

Tensors = dict[str, Tensor]
OldLoss = Callable[[], Tensor]
# Draws an update's n-th batch of training examples from some old tasks, or gives None without any.
DrawOldLoss = Callable[[Sequence[int], int], OldLoss | None]


@dataclass
class History:
    """What the guard has done. An update is named by the step that it leads to."""

    updates: int = 0
    shares: dict[int, float] = field(default_factory=dict)  # Kept, of each that was not kept whole.
    steered: list[int] = field(default_factory=list)
    largest_drop: float = 0.0
    stalled_at: int | None = None
    seconds: float = 0.0


class BudgetKeeper:
    """After each update, leave weights at which no probe has dropped by more than the budget.

    Args:
        model: The model in training.
        budget: The largest drop, in the score's unit.
        score: What the probes are scored by.
        measure: Scores the model as it is on each old task's probe.
        draw_old_loss: Gives the loss that steers an update.
        agree: Overwrites a tensor with the first process's values, if there are several.
    """

    def __init__(
        self,
        model: nn.Module,
        budget: float,
        score: Score,
        measure: Callable[[], list[float]],
        draw_old_loss: DrawOldLoss,
        agree: Callable[[Tensor], object] = lambda tensor: None,
    ) -> None:
        self._model = model
        self._budget = budget
        self._score = score
        self._measure = measure
        self._draw_old_loss = draw_old_loss
        self._agree = agree
        self.history = History()
        self.baselines: list[float] = []  # Each probe's score at the last switch.
        self.drops: list[float] = []  # From there to the last accepted weights.
        self._pace = 1.0
        self._anchor: Tensors = {}  # The weights at the last switch.
        self._correction: Tensors = {}  # What steering has added to the last update.
        self._accepted: Tensors = {}  # The weights before the update.
        self._accepted_state: list[dict[Any, Any]] = []  # The optimizer's, at that time.

    def switch(self, optimizer: Any) -> None:
        """Count the budget from the model as it is now."""
        with _evaluation_point(optimizer):
            self.baselines = self._scores()
            self._anchor = _copied(_tensors(self._model))
        self.drops = [0.0] * len(self.baselines)
        self._pace = 1.0
        self._correction = {}
        self.remember(optimizer)

    def remember(self, optimizer: Any) -> None:
        """Take the present weights for those that the next update is undone to."""
        with _evaluation_point(optimizer):
            self._accept(optimizer)
        self._anchor = self._accepted | self._anchor  # A parameter may have been frozen so far.

    @property
    def can_undo(self) -> bool:
        """Whether every parameter that trains is among those that were remembered."""
        return all(
            name in self._accepted and self._accepted[name].shape == parameter.shape
            for name, parameter in trained_by_name(self._model).items()
        )

    def measure(self, optimizer: Any) -> list[float]:
        """Return each probe's score for the model as it is now."""
        with _evaluation_point(optimizer):
            return self._scores()

    @torch.no_grad()
    def step(self, optimizer: Any, step: int) -> float:
        """Judge the update that has just led to `step`, and return the share that is kept."""
        began = time.perf_counter()
        with _evaluation_point(optimizer) as keep_changes:
            proposed = _copied(_tensors(self._model))
            self._steer(proposed)
            share = self._keep_largest_share(proposed)
            if share == 0:
                self._undo_optimizer(optimizer, proposed, step)
            if share < 1 or self._correction:
                keep_changes()
            self._accept(optimizer)
        factor = FASTER if share == self._pace else SLOWER
        self._pace = min(max(factor * self._pace, SLOWEST), 1.0)
        self._note(step, share, time.perf_counter() - began)
        return share

    def _steer(self, proposed: Tensors) -> None:
        """Set the correction, which leads back to the loss that old examples had at the switch.

        It is a gradient step of Polyak's length, the excess loss over the squared norm of the
        gradient, and so needs no learning rate.
        """
        tasks = [task for task, drop in enumerate(self.drops) if drop > STEER * self._budget]
        if not tasks and self._pace < 1:
            tasks = list(range(len(self.drops)))
        batches = min(round(1 / self._pace), MOST_BATCHES) if tasks else 0
        old_losses = [loss for n in range(batches) if (loss := self._draw_old_loss(tasks, n))]
        if not old_losses:
            self._correction = {}
            return
        parameters = trained_by_name(self._model)
        self._correction = {
            name: MOMENTUM * self._correction[name].to(parameter)
            for name, parameter in parameters.items()
            if name in self._correction
        }
        self._move(proposed, self._pace)
        excess, gradients = self._excess_loss(old_losses, list(parameters.values()))
        length = excess / nn.utils.get_total_norm(gradients).float().square()
        self._agree(length)
        if not 0 < float(length) < math.inf:  # These examples are no worse than at the switch.
            return
        for name, gradient in zip(parameters, gradients, strict=True):
            step = -float(length) * gradient
            self._agree(step)
            self._correction[name] = step + self._correction.get(name, 0)

    def _excess_loss(
        self, old_losses: Sequence[OldLoss], parameters: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Return how much the losses' sum has risen since the switch, and its gradient."""
        gradients = [torch.zeros_like(parameter) for parameter in parameters]
        with evaluating(self._model):
            with swapped(_paired(_tensors(self._model), self._anchor)):
                excess = -torch.stack([old_loss() for old_loss in old_losses]).sum()
            for old_loss in old_losses:  # One at a time, so that memory does not grow.
                with torch.enable_grad():
                    loss = old_loss()
                    parts = torch.autograd.grad(loss, parameters, materialize_grads=True)
                excess += loss
                for gradient, part in zip(gradients, parts, strict=True):
                    gradient.add_(part)
                del parts  # Before the next batch's are made.
        return excess, gradients

    def _keep_largest_share(self, proposed: Tensors) -> float:
        """Try ever less of the update, leave the first that the probes allow, and return it."""
        budget = self._budget
        limits = [min(max(drop + JUMP * budget, FREE * budget), budget) for drop in self.drops]
        shares = [self._pace, self._pace / 2]
        if self._correction:
            shares.append(0.0)
        for share in shares:
            self._move(proposed, share)
            drops = self._drops()
            if all(drop <= limit for drop, limit in zip(drops, limits, strict=True)):
                self.drops = drops
                return share
        self._correction = {}
        self._move(proposed, 0.0)
        return 0.0

    def _move(self, proposed: Tensors, share: float) -> None:
        """Give the model `share` of the way from the accepted weights to `proposed`, corrected."""
        for name, tensor in _tensors(self._model).items():
            before = self._accepted.get(name)
            after = proposed[name]
            if before is None or before.shape != after.shape:  # A buffer that serves as a cache.
                continue
            if share == 0:
                tensor.copy_(before)
            elif share == 1 or not tensor.is_floating_point():
                tensor.copy_(after)
            elif isinstance(tensor, nn.Parameter):
                torch.lerp(before, after, share, out=tensor)
            else:  # A mask may hold infinities.
                tensor.copy_(before.where(before == after, before.lerp(after, share)))
            if name in self._correction:
                # Without the update, there is less to correct.
                tensor.add_(self._correction[name], alpha=1 if share else 0.5)

    def _undo_optimizer(self, optimizer: Any, proposed: Tensors, step: int) -> None:
        """Put the optimizer's state back, so that a wild gradient leaves no trace in it.

        After two undone updates in a row the state goes on instead, unless it has overflowed. Its
        momentum may be what the probes reject, and would never change.
        """
        parameters = (proposed[name] for name in trained_by_name(self._model))
        if self.history.shares.get(step - 1) == 0 and all(p.isfinite().all() for p in parameters):
            return
        for leaf, state in zip(leaves(optimizer), self._accepted_state, strict=True):
            leaf.state.clear()
            leaf.state.update(state)

    def _accept(self, optimizer: Any) -> None:
        self._accepted = _copied(_tensors(self._model))
        self._accepted_state = [_copied(dict(leaf.state)) for leaf in leaves(optimizer)]

    def _scores(self) -> list[float]:
        scores = torch.tensor(self._measure(), dtype=torch.float64)
        self._agree(scores)
        return scores.tolist()

    def _drops(self) -> list[float]:
        pairs = zip(self.baselines, self._scores(), strict=True)
        return [self._score.sign * (baseline - value) for baseline, value in pairs]

    def _note(self, step: int, share: float, seconds: float) -> None:
        history = self.history
        history.updates += 1
        history.seconds += seconds
        history.largest_drop = max(history.largest_drop, *self.drops)
        if share < 1:
            history.shares[step] = share
        if self._correction:
            history.steered.append(step)
        recent = [history.shares.get(step - ago, 1.0) for ago in range(STALL_UPDATES)]
        if history.stalled_at is None and sum(recent) < STALL_SHARE * STALL_UPDATES:
            history.stalled_at = step
            warnings.warn(describe_stall(step), RunWarning, stacklevel=2)

    def record(self) -> GuardRecord:
        """Sum up what the guard has done."""
        history = self.history
        shares = list(history.shares.values())
        lost = sum(1 - share for share in shares)
        return GuardRecord(
            budget=self._budget,
            largest_drop=history.largest_drop,
            updates=history.updates,
            steered=len(history.steered),
            shortened=len(shares) - shares.count(0),
            undone=shares.count(0),
            kept=1 - lost / max(history.updates, 1),
            stalled_at=history.stalled_at,
            seconds=round(history.seconds, 2),
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "history": asdict(self.history),
            "baselines": self.baselines,
            "drops": self.drops,
            "pace": self._pace,
            "anchor": self._anchor,
            "correction": self._correction,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from `state`. `remember` must follow, once the model and optimizer are loaded."""
        self.history = History(**copy.deepcopy(state["history"]))
        self.baselines = state["baselines"]
        self.drops = state["drops"]
        self._pace = state["pace"]
        self._anchor = state["anchor"]
        self._correction = state["correction"]
        self._accepted = {}


def _tensors(model: nn.Module) -> Tensors:
    """Return all that an update may change: the parameters that train, and the buffers."""
    return trained_by_name(model) | dict(model.named_buffers())


def _copied(tensors: dict[Any, Any]) -> dict[Any, Any]:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), tensors)


def _paired(tensors: Tensors, values: Tensors) -> list[tuple[Tensor, Tensor]]:
    return [
        (tensor, values[name].to(tensor.device))
        for name, tensor in tensors.items()
        if name in values and values[name].shape == tensor.shape
    ]


@contextmanager
def _evaluation_point(optimizer: Any) -> Iterator[Callable[[], None]]:
    """Hold the weights that a schedule-free optimizer means to be used. Others have only one set.

    The way there and back rounds, so the weights in training are put back bit for bit, unless the
    yielded function is called to keep what the block has changed.
    """
    groups = [group for leaf in leaves(optimizer) for group in leaf.param_groups]
    if not getattr(optimizer, "train_mode", groups[0].get("train_mode")):
        yield lambda: None
        return
    in_training = [(p, p.detach().clone()) for g in groups for p in g["params"] if p.requires_grad]
    optimizer.eval()
    try:
        yield in_training.clear
    finally:
        optimizer.train()
        for parameter, values in in_training:
            parameter.data.copy_(values)
