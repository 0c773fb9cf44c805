"""Loss per task and accuracy per class, on fixed test images."""

from collections.abc import Iterator

import torch

from stability_gap.probes.base import Probe, ProbeContext, Reading, hits, shares


class Loss(Probe):
    """Measure each task's cross-entropy.

    Args:
        every: Steps between readings.
        samples: Images per task, or `all`.

    Example:
        stability-gap train probe=loss probe.loss.every=5
    """

    @torch.no_grad()
    def measure(self, context: ProbeContext) -> Iterator[Reading]:
        for task in range(context.started):
            chunks = shares(context.images(task, self.samples))
            loss = sum(share * float(c.loss(context.model(c.inputs))) for c, share in chunks)
            yield f"task {task + 1}", context.step, loss


class Classes(Probe):
    """Measure the accuracy on each class of each task.

    Args:
        every: Steps between readings.
        samples: Images per task, or `all`.

    Example:
        stability-gap train probe=classes
    """

    def measure(self, context: ProbeContext) -> Iterator[Reading]:
        for task in range(context.started):
            chunks = context.images(task, self.samples)
            right = hits(context.model, chunks).double()
            labels = torch.cat([chunk.labels for chunk in chunks]).cpu()
            for label in labels.unique().tolist():
                accuracy = 100 * float(right[labels == label].mean())
                yield f"task {task + 1} class {label}", context.step, accuracy
