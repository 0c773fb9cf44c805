"""Loss per task and accuracy per class, on fixed test examples."""

from collections.abc import Iterator

import torch

from stability_gap.errors import InputError
from stability_gap.objectives import Classification
from stability_gap.probes.base import Probe, ProbeContext, Reading


class Loss(Probe):
    """Measure each task's cross-entropy.

    Args:
        every: Steps between readings.
        samples: Examples per task, or `all`.

    Example:
        stability-gap train probe=loss probe.loss.every=5
    """

    @torch.no_grad()
    def measure(self, context: ProbeContext) -> Iterator[Reading]:
        for task in range(context.started):
            loss = 0.0
            for batch, share in context.batches(task, self.samples):
                loss += share * float(batch.objective.loss(context.model, batch).mean())
            yield f"task {task + 1}", context.step, loss


class Classes(Probe):
    """Measure the accuracy on each class of each task.

    Args:
        every: Steps between readings.
        samples: Examples per task, or `all`.

    Example:
        stability-gap train probe=classes
    """

    @torch.no_grad()
    def measure(self, context: ProbeContext) -> Iterator[Reading]:
        if not isinstance(context.tasks[0].test.objective, Classification):
            raise InputError("probe=classes needs a classifier. List the other probes without it.")
        for task in range(context.started):
            pairs = []
            for batch, _ in context.batches(task, self.samples):
                logits = batch.allowed(batch.objective.logits(context.model, batch))
                pairs.append(torch.stack([batch.labels, logits.argmax(1)]))
            labels, predictions = torch.cat(pairs, dim=1).cpu()
            for label in labels.unique().tolist():
                accuracy = 100 * float((predictions[labels == label] == label).double().mean())
                yield f"task {task + 1} class {label}", context.step, accuracy
