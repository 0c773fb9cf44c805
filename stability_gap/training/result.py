"""What a trained experiment leaves: its curves, whether it diverged, and how it was made."""

import hashlib
import io
import math
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from stability_gap.data.examples import Examples
from stability_gap.methods.base import Method
from stability_gap.methods.memory import ProjectingMethod
from stability_gap.metrics.curves import Curves, Values
from stability_gap.mitigations.base import overrides
from stability_gap.mitigations.ngm import NGM
from stability_gap.optimizers.updater import rate
from stability_gap.runs.csv_files import Readings
from stability_gap.runs.record import Record
from stability_gap.training.build import Experiment
from stability_gap.utils import hardware

_BLOW_UP = 10  # Times the first loss.
_RECOVERED = 0.9  # Of the first loss.
_TAIL = 10  # Updates.
_NEAR_CHANCE = 0.1  # Of the way from the commonest class's share to 100%.


@dataclass(frozen=True)
class TrainingResult:
    curves: Curves
    record: Record
    model: nn.Module  # The one that the curves describe.
    readings: Readings = field(default_factory=dict)

    def weights_file(self) -> bytes:
        """Return the content of weights.pt: the model's state dict, on the CPU."""
        state = self.model.state_dict()
        state.update({key: value.cpu() for key, value in state.items() if torch.is_tensor(value)})
        content = io.BytesIO()
        torch.save(state, content)
        return content.getvalue()


def conditions(experiment: Experiment) -> Record:
    """Return what decides the last bits of a run, apart from its settings."""
    return Record(
        engine=experiment.engine.name,
        fallback=experiment.fallback,
        training_threads=experiment.training_threads,
        versions=hardware.versions(),
        hardware=hardware.describe(experiment.device),
    )


def collect_result(experiment: Experiment, losses: Tensor, scores: Values) -> TrainingResult:
    """Sum up a run from its losses and its scores [evaluated steps, tasks]."""
    names = [task.name for task in experiment.tasks]
    curves = experiment.schedule.curves(scores, names, experiment.tasks[0].test.objective.score)
    digest = hashlib.sha256()
    is_finite = True
    for parameter in experiment.model.parameters():
        weights = parameter.detach().flatten().float().cpu()
        digest.update(weights.contiguous().numpy().data)
        is_finite &= bool(weights.isfinite().all())
    trust_loss = isinstance(experiment.tasks[0].test, Examples) and (
        _starts_at_chance(experiment, losses) or _ends_at_chance(experiment, curves)
    )
    record = conditions(experiment) | Record(
        diverged_at=diverged_at(losses.cpu().numpy(), is_finite, trust_loss),
        test_sizes=list(experiment.schedule.sizes),
        threads=experiment.threads,
        weights_sha256=digest.hexdigest(),
    )
    if class_names := experiment.tasks[0].class_names:
        record["class_names"] = list(class_names)
    if experiment.final or experiment.evaluator.readout or experiment.evaluator.weights():
        (experiment.final or experiment.evaluator.snapshot()).apply()
    readings = _learning_rates(experiment)
    if (guard := experiment.guard) and guard.keeper and guard.keeper.history.updates:
        record["guard"] = guard.keeper.record()
        readings |= guard.readings()
    return TrainingResult(curves, record, experiment.model, readings)


def _learning_rates(experiment: Experiment) -> Readings:
    """Return the rate that the settings give each evaluated update, unless it is constant."""
    rates: dict[float, float] = {}
    for phase in experiment.phases:
        update = phase.update
        if (base := update.optimizer.arguments.get("lr")) is None:
            return {}
        for step in range(phase.start + 1, phase.stop + 1):
            if step in experiment.schedule.rows:
                done = step - 1 - phase.schedule.start
                rates[step] = base * rate(update, done, len(phase.schedule))
    return {"learning rate": {"lr": rates}} if len(set(rates.values())) > 1 else {}


def diverged_at(
    losses: NDArray[np.floating], weights_finite: bool, trust_loss: bool = True
) -> int | None:
    """Return the step at which training broke down, or None.

    It did if a loss or a final weight is not finite, or if the loss passed ten times its first
    value and its last ten values average over 0.9 of the first: such a network ends with huge or
    dead units, and guesses. A spike that training recovers from is no divergence. A healthy run's
    loss can grow as much if it has a penalty or starts from trained weights, so without
    `trust_loss` its size says nothing.
    """
    first = losses[0]
    broken = ~np.isfinite(losses)
    blown = broken | (losses > _BLOW_UP * abs(first))
    if broken.any() or not weights_finite:
        return int(blown.argmax()) if blown.any() else len(losses)
    if trust_loss and blown.any() and losses[-_TAIL:].mean(dtype=float) > _RECOVERED * first:
        return int(blown.argmax())
    return None


def _ends_at_chance(experiment: Experiment, curves: Curves) -> bool:
    """Say whether each task's accuracy is near what naming its commonest class would give."""
    labels = [task.test.labels.cpu().numpy() for task in experiment.tasks]
    chance = np.array([100 * np.bincount(task).max() / len(task) for task in labels])
    return bool((curves.values[-1] <= chance + _NEAR_CHANCE * (100 - chance)).all())


def _starts_at_chance(experiment: Experiment, losses: Tensor) -> bool:
    """Say whether the loss is a plain cross-entropy, whose first value is that of guessing."""
    kind = type(experiment.method)
    first = experiment.tasks[0]
    plain = kind.loss is Method.loss and kind.backward in (
        Method.backward,
        ProjectingMethod.backward,
    )
    mitigations = experiment.mitigations.driver.mitigations if experiment.mitigations else []
    if any(overrides(m, "loss") and type(m) is not NGM for m in mitigations):
        return False
    choices = first.classes if first.train.outputs is None else int(first.train.outputs.sum())
    return plain and float(losses[0]) > math.log(choices) / 2
