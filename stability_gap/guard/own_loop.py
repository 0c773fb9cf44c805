"""The guard in a user's own training loop."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, distributed, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from stability_gap.errors import InputError
from stability_gap.evaluation.batch_engine import BatchEngine, device_of
from stability_gap.evaluation.batches import TestBatch, map_tensors, with_class_numbers
from stability_gap.evaluation.evaluator import Evaluator
from stability_gap.evaluation.predictions import Forward, predict, unwrapped
from stability_gap.evaluation.scoring import checked_score
from stability_gap.evaluation.testset import Batching, TestSet, TestSetReader, why_incomplete
from stability_gap.guard.keeper import BudgetKeeper, OldLoss
from stability_gap.guard.replay_data import ReplayData, as_given
from stability_gap.metrics.scores import LOSS, PERPLEXITY
from stability_gap.optimizers.composites import leaves
from stability_gap.reporting.guard import GuardRecord, describe_guard
from stability_gap.utils.checks import check_float, check_int
from stability_gap.utils.isolation import evaluating, seeded
from stability_gap.utils.streams import Stream, generator

Loss = Callable[[nn.Module, Any], Tensor]
FORMAT_VERSION = 1
RESUME_TOLERANCE = 0.1  # Of the budget. Another machine rounds differently.


class Guard:
    """Keep the score on old data within a budget, by steering, shortening or undoing updates.

    The budget counts from the probe's score now, and anew from each `switch`.

    Args:
        model: The model in training. Under `DistributedDataParallel`, pass the wrapped model, and
            make the same calls in every process.
        optimizer: Its state is put back when an update is undone.
        probe: Old examples that nothing trains on, and not the test set: a pair
            `(inputs, labels)`, a dict of tensors, a dataset or a data loader.
        budget: The largest drop, in the score's unit.
        replay: Old training examples, in one of the same forms. Their gradient steers the updates.
            Without them the guard can only hold updates back, and learning often stalls.
        score: "accuracy", "loss", "perplexity", a torchmetrics metric, or a `Score`.
        loss: `loss(model, batch)` returns the mean loss of a batch, for steering and for the scores
            "loss" and "perplexity". By default it is the cross-entropy.
        forward: `forward(model, inputs, task)` returns the model's output. Tasks count from 0.
        batch_size: For tensors and datasets. A data loader keeps its own.

    Raises:
        InputError: If an argument is invalid, or the probe's score is not finite.

    Example:
        guard = Guard(model, optimizer, probe, budget=1, replay=old_training_data)
        for inputs, labels in loader:
            ...
            optimizer.step()
            guard.step()
        print(guard.summary())
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        probe: Any,
        budget: float,
        *,
        replay: Any = None,
        score: Any = "accuracy",
        loss: Loss | None = None,
        forward: Forward | None = None,
        batch_size: int | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError("The model has no parameter that trains.")
        if probe is None:
            raise InputError("The guard needs a probe: old examples that nothing trains on.")
        self._budget = check_float("budget", budget, 0, ends=False)
        self._batch_size = None if batch_size is None else check_int("batch_size", batch_size, 1)
        self._score = checked_score(score)
        self._model = unwrapped(model)
        self._devices = {parameter.device for parameter in model.parameters()}
        self._optimizer = optimizer
        self._loss = loss
        self._scores_by_loss = loss is not None and self._score in (LOSS, PERPLEXITY)
        self._probes: list[TestSet] = []
        self._replays: list[ReplayData | None] = []
        outputs = self._own_loss if self._scores_by_loss else partial(predict, forward)
        self._steering_engine = BatchEngine(partial(predict, forward), LOSS)
        self._evaluator = Evaluator(
            self._model, BatchEngine(outputs, self._score), undo_hooks=False
        )
        self._keeper = BudgetKeeper(
            self._model,
            self._budget,
            self._score,
            self._measure,
            self._draw_old_loss,
            partial(take_from_first_process, replicated(model)),
        )
        self.switch(probe, replay=replay)

    @property
    def baselines(self) -> list[float]:
        """Each probe's score at the last switch."""
        return list(self._keeper.baselines)

    @property
    def drops(self) -> list[float]:
        """How much worse each probe is now than its baseline. None exceeds the budget."""
        return list(self._keeper.drops)

    def switch(self, probe: Any = None, *, replay: Any = None, optimizer: Any = None) -> None:
        """Count the budget anew, from the model as it is now.

        Args:
            probe: That of one more old task. Each task has the budget to itself.
            replay: That task's training examples.
            optimizer: One that takes over from here on.
        """
        optimizer = self._optimizer if optimizer is None else optimizer
        if not all(hasattr(leaf, "param_groups") for leaf in leaves(optimizer)):
            raise InputError(f"The optimizer cannot be a {type(optimizer).__name__}.")
        if replay is not None and (probe is None or replay is probe):
            raise InputError("replay needs a probe of its task, with other examples.")
        if probe is not None:
            self._add_task(probe, replay)
        self._optimizer = optimizer
        self._keeper.switch(optimizer)
        if not all(map(math.isfinite, self.baselines)):
            raise InputError(f"The probes' scores are {self.baselines}, so no budget can count.")

    def step(self) -> float:
        """Judge the update that the optimizer has just made, and return the share that is kept."""
        if not self._keeper.can_undo:
            raise InputError(
                "The guard cannot undo this update, since a parameter was unfrozen, added or "
                "resized. Call switch() right after such a change."
            )
        return self._keeper.step(self._optimizer, self._keeper.history.updates + 1)

    def record(self) -> GuardRecord:
        """Return what the guard has done, as numbers."""
        return self._keeper.record()

    def summary(self) -> str:
        """Say what the guard has done, and what that cost."""
        return describe_guard(self.record(), self._score)

    def state_dict(self) -> dict[str, Any]:
        """Return the state between two updates. It holds no data."""
        settings = self._settings()
        return {"format_version": FORMAT_VERSION, "settings": settings, **self._keeper.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from `state`. Load the model and the optimizer first, and give the same probes."""
        if state.get("format_version") != FORMAT_VERSION or "baselines" not in state:
            raise InputError("This is no state of a Guard, or one of a later release.")
        if state["settings"] != self._settings():
            raise InputError(f"This is the state of {state['settings']}, not {self._settings()}.")
        scores = self._keeper.measure(self._optimizer)
        for value, baseline, drop in zip(scores, state["baselines"], state["drops"], strict=True):
            saved = baseline - self._score.sign * drop
            if not abs(value - saved) <= RESUME_TOLERANCE * self._budget:
                raise InputError(
                    f"A probe scores {value:g}, and scored {saved:g} when the state was saved. "
                    "Load the model and the optimizer before the guard, and give the same probes."
                )
        self._keeper.load_state_dict(state)
        self._keeper.remember(self._optimizer)

    def _settings(self) -> dict[str, Any]:
        return {"budget": self._budget, "score": self._score.name, "probes": len(self._probes)}

    def _add_task(self, probe: Any, replay: Any) -> None:
        if problem := why_incomplete(probe):
            raise InputError(f"The probe's loader {problem}.")
        task = len(self._probes)
        reader = TestSetReader(None, self._batch_size, Batching(), self._devices)
        batches = reader.read(probe, task, generator(0, Stream.MITIGATION)).batches
        if not (self._score.function or self._scores_by_loss):
            batches = list(map(with_class_numbers, batches))
        old_data = None if replay is None else ReplayData(replay, self._batch_size)
        if old_data:  # A loss that cannot be computed shows now, and not in mid-training.
            with evaluating(self._model):
                self._old_loss(old_data.draw(generator(0, Stream.MITIGATION)), task)
        self._probes.append(TestSet(batches))
        self._replays.append(old_data)

    def _measure(self) -> list[float]:
        with seeded(0, self._devices):  # A loss may draw noise or masks.
            evaluations = self._evaluator.evaluate(self._probes)
        return [math.nan if found.diverged else found.value for found in evaluations]

    def _draw_old_loss(self, tasks: Sequence[int], draw: int) -> OldLoss | None:
        """Draw one batch, from one of the `tasks` that have examples to replay."""
        choices = [(task, data) for task in tasks if (data := self._replays[task])]
        if not choices:
            return None
        update = self._keeper.history.updates
        rng = generator(0, Stream.MITIGATION, update, draw)
        task, data = choices[rng.integers(len(choices))]
        return seeded(update, self._devices)(partial(self._old_loss, data.draw(rng), task))

    def _old_loss(self, batch: TestBatch, task: int) -> Tensor:
        if self._loss:
            return self._own_loss(self._model, batch, task)
        prediction = self._steering_engine.prediction(self._model, TestSet([batch]), task, batch)
        if prediction.outputs.ndim == 0:  # The model's own loss.
            return prediction.outputs
        if not prediction.has_logits or prediction.labels.is_floating_point():
            raise InputError(
                "To steer by replay, the guard needs a loss, and the cross-entropy does not fit "
                "these outputs. Pass loss=lambda model, batch: ..., which returns a batch's mean."
            )
        return cross_entropy(prediction.outputs.float(), prediction.labels.long())

    def _own_loss(self, model: nn.Module, batch: TestBatch, task: int) -> Tensor:
        assert self._loss
        device = device_of(model)
        value = self._loss(model, map_tensors(lambda x: x.to(device, copy=True), as_given(batch)))
        if not isinstance(value, Tensor) or value.ndim:
            raise InputError(
                "loss must return the mean loss of a batch, as a tensor of one number."
            )
        return value


def replicated(model: nn.Module) -> DistributedDataParallel | None:
    """Return the model's wrapper for several processes, and refuse any other way to spread it."""
    wrapper = next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)
    has_others = distributed.is_available() and distributed.is_initialized()
    if wrapper is None and has_others and distributed.get_world_size() > 1:
        raise InputError(
            "With several processes, only a model inside DistributedDataParallel is served. Pass "
            "the wrapped model. FSDP and DeepSpeed are not served."
        )
    return wrapper


def take_from_first_process(wrapper: DistributedDataParallel | None, tensor: Tensor) -> None:
    """Overwrite a tensor with its values in the first of the wrapper's processes."""
    if wrapper is not None:
        group = wrapper.process_group
        values = tensor.to(device_of(wrapper)).contiguous()
        distributed.broadcast(values, distributed.get_global_rank(group, 0), group)
        tensor.copy_(values)
