"""What a trained experiment leaves: its curves, and the record of how they were made."""

import hashlib
import io
import math
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from stability_gap.methods.base import Method
from stability_gap.methods.memory import ProjectingMethod
from stability_gap.metrics.curves import Curves
from stability_gap.mitigations.base import overrides
from stability_gap.mitigations.ngm import NGM
from stability_gap.runs.readings import Readings
from stability_gap.runs.record import Record
from stability_gap.training.build import Experiment
from stability_gap.training.divergence import diverged_at, guesses
from stability_gap.utils import hardware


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


def collect_result(experiment: Experiment, losses: Tensor, correct: Tensor) -> TrainingResult:
    """Sum up a run from its losses and its right answers [evaluated steps, tasks]."""
    curves = experiment.schedule.curves(correct, [task.name for task in experiment.tasks])
    weights = torch.cat([p.detach().flatten().float().cpu() for p in experiment.model.parameters()])
    labels = [task.test.labels.cpu().numpy() for task in experiment.tasks]
    trust_loss = _starts_as_a_guess(experiment, losses) or guesses(curves.values[-1], labels)
    record = conditions(experiment) | Record(
        diverged_at=diverged_at(losses.cpu().numpy(), bool(weights.isfinite().all()), trust_loss),
        test_sizes=list(experiment.schedule.sizes),
        threads=experiment.threads,
        weights_sha256=hashlib.sha256(weights.numpy().data).hexdigest(),
    )
    return TrainingResult(curves, record, experiment.evaluated.final())


def _starts_as_a_guess(experiment: Experiment, losses: Tensor) -> bool:
    """Say whether the loss is a plain cross-entropy, whose first value is that of guessing."""
    kind, first = type(experiment.method), experiment.tasks[0]
    plain = kind.loss is Method.loss and kind.backward in (
        Method.backward,
        ProjectingMethod.backward,
    )
    mitigations = experiment.mitigations.chain.mitigations if experiment.mitigations else []
    if any(overrides(m, "loss") and type(m) is not NGM for m in mitigations):
        return False
    choices = first.classes if first.train.outputs is None else int(first.train.outputs.sum())
    return plain and float(losses[0]) > math.log(choices) / 2
