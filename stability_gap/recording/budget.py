"""Hold a recording to its budget, as metrics/budget.py defines it, while the training goes on."""

import functools
import math
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stability_gap.errors import InputError, RunWarning
from stability_gap.evaluation.batches import map_tensors
from stability_gap.evaluation.evaluator import Evaluation
from stability_gap.evaluation.predictions import unwrapped
from stability_gap.metrics.budget import Breach, baseline_at, budget_of, find_breaches, is_breach
from stability_gap.recording.folder import RunFolder
from stability_gap.recording.settings import RecorderSettings
from stability_gap.recording.sharding import gathered, is_shard, local_part, sharded_like
from stability_gap.recording.state import State
from stability_gap.recording.tasks import RecordedTasks
from stability_gap.utils.isolation import swapped


class BudgetStop(Exception):
    """A `Recorder` has stored its run, and stops the loop, because a task has breached its budget.

    The recorder's `with` block ends at it without an error.

    Example:
        try:
            recorder.step()
        except stability_gap.BudgetStop:
            recorder.budget.restore()
    """


class BudgetWatch:
    """The attribute `budget` of a recorder or a callback.

    Attributes:
        weights: The model's state dict at the last evaluation since the latest switch at which
            every old task was within its budget, or None. Of a sharded model, it has this rank's
            shards.
        step: The step of those weights.
        should_stop: Whether a breach has asked for the training to stop.

    Example:
        if gap.budget.breaches:
            gap.budget.restore()
    """

    def __init__(
        self, tasks: RecordedTasks, settings: RecorderSettings, state: State, folder: RunFolder
    ) -> None:
        self.weights: dict[str, Any] | None = None
        self.step: int | None = None
        self.should_stop = False
        self._tasks = tasks
        self._settings = settings
        self._state = state
        self._folder = folder
        self._baselines: dict[int, float] = {}  # By old task that has a budget.
        self._warned: set[int] = set()  # The tasks that have had a warning since the switch.
        self._are_weights_saved = False
        self._frozen: dict[Tensor, tuple[Tensor, Tensor]] = {}  # A matrix's sums and its copy.

    @property
    def breaches(self) -> list[Breach]:
        """The worst evaluation so far of each window in which a task has breached its budget."""
        state = self._state
        end = max(state.rows, default=0)
        found = []
        for task in range(len(state.starts) if end else 0):
            if (limit := self._limit(task)) is not None:
                with suppress(InputError):  # The task is not old yet, or was not evaluated.
                    curves = state.curves(self._settings.score, end)
                    found += find_breaches(curves, {task + 1: limit}, state.diverged_at)
        return found

    def restore(self) -> None:
        """Load `weights` into the model. The optimizer's state stays as it is.

        A schedule-free optimizer is left in its eval mode, to which those weights belong.

        Example:
            gap.budget.restore()
            trainer.save_model()
        """
        if self.weights is None:
            raise InputError(
                "There are no weights within a budget. They are kept from the first switch on, and "
                "a run that is resumed during a breach finds them only in its own folder."
            )
        for optimizer in self._tasks.optimizers.schedule_free:
            optimizer.eval()
        unwrapped(self._tasks.model).load_state_dict(self.weights)

    def start_window(self) -> None:
        """Take the baselines at a switch, where the model is within its budget by definition."""
        self._take_baselines()
        self._frozen.clear()  # The model may have other layers now.
        if self._baselines:
            self._keep_weights()

    def resume(self, earlier_run: str) -> None:
        """Go on within a window, from a state that the folder `earlier_run` has recorded."""
        self._take_baselines()
        if not self._baselines:
            return
        state = self._state
        is_at_switch = state.step == state.starts[-1]
        if is_at_switch or not self._find_breaches(state.step, self._tasks.evaluate_all()):
            self._keep_weights()
            return
        with self._tasks.ranks.together():
            found = self._folder.load_weights(earlier_run, state.starts[-1], state.step)
            is_everywhere = all(self._tasks.ranks.exchange("saved weights", bool(found)))
        if found and is_everywhere:
            self.step, whole = found
            own = unwrapped(self._tasks.model).state_dict()
            self.weights = {name: sharded_like(own.get(name), whole[name]) for name in whole}

    def check(self, step: int, evaluations: list[Evaluation], is_current: bool) -> None:
        """Act on the scores of `step`. With `is_current`, the model is still that of this step."""
        if not self._baselines or step <= self._state.starts[-1]:
            return
        breaches = self._find_breaches(step, evaluations)
        if not breaches:
            if is_current:
                self._keep_weights()
            return
        ranks = self._tasks.ranks
        if self.weights and self.step is not None and not self._are_weights_saved:
            self._folder.save_weights(self.step, gathered(self.weights, ranks))
            self._are_weights_saved = True
        with ranks.together():
            for breach in breaches:
                self._act_on(breach)
            self.should_stop = any(ranks.exchange("stopping", self.should_stop))

    def _act_on(self, breach: Breach) -> None:
        action = self._settings.on_breach
        if callable(action):
            answer = action(breach)
            self.should_stop |= isinstance(answer, bool | np.bool_) and bool(answer)
        elif action == "stop":
            self.should_stop = True
            warnings.warn(f"{breach} The training stops.", RunWarning, stacklevel=2)
        elif breach.task not in self._warned:
            self._warned.add(breach.task)
            warnings.warn(str(breach), RunWarning, stacklevel=2)

    def _limit(self, task: int) -> float | None:
        budget = self._settings.budget
        return None if budget is None else budget_of(budget, task + 1, self._state.names[task])

    def _take_baselines(self) -> None:
        state = self._state
        self._warned.clear()
        for task, test in enumerate(self._tasks.tests[:-1]):
            if test.is_evaluated and self._limit(task) is not None:
                rows = ((step, row[task]) for step, row in state.rows.items() if task < len(row))
                known = sorted((step, value) for step, value in rows if value is not None)
                steps = [step for step, _ in known]
                values = [value for _, value in known]
                self._baselines[task] = baseline_at(state.starts[-1], steps, values)

    def _find_breaches(self, step: int, evaluations: list[Evaluation]) -> list[Breach]:
        score = self._settings.score
        found = []
        for task, baseline in self._baselines.items():
            limit = self._limit(task) or 0.0
            value = math.nan if evaluations[task].diverged else evaluations[task].value
            if is_breach(value, baseline, limit, score):
                drop = score.sign * (baseline - value)
                found.append(Breach(task + 1, self._state.names[task], step, drop, limit, score))
        return found

    def _keep_weights(self) -> None:
        self.weights = None  # So that there are never two copies.
        with swapped(self._tasks.evaluator.weights()):
            own = unwrapped(self._tasks.model).state_dict(keep_vars=True)
            self.weights = map_tensors(functools.cache(self._copy), own)  # Tied ones only once.
        self.step = self._state.step
        self._are_weights_saved = False

    @torch.no_grad()
    def _copy(self, tensor: Tensor) -> Tensor:
        """Copy a tensor of the model, or take the earlier copy of a frozen matrix.

        Such a matrix may change all the same, as a moving average does. Its sums show that.
        """
        is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        if not is_frozen or tensor.ndim < 2 or tensor.is_meta:
            return _copy_of(tensor)
        precision = torch.float32 if tensor.element_size() < 4 else None
        sums = local_part(tensor).sum(0, dtype=precision)
        if tensor not in self._frozen or not torch.equal(sums, self._frozen[tensor][0]):
            self._frozen[tensor] = sums, _copy_of(tensor)
        return self._frozen[tensor][1]


def _copy_of(tensor: Tensor) -> Tensor:
    """Return a copy on the CPU. A shard stays on its device, and an offloaded layer has none."""
    tensor = tensor.detach()
    return tensor.clone() if is_shard(tensor) or tensor.is_meta else tensor.to("cpu", copy=True)
