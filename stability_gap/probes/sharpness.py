"""The largest eigenvalue of the Hessian of the old tasks' loss."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stability_gap.methods.base import Batch
from stability_gap.methods.gradients import differentiate, trained
from stability_gap.probes.base import Probe, ProbeContext, Reading, shares

TOLERANCE = 1e-3
# The graph of so many images stays in memory. That of more is built anew, a chunk at a time.
HELD_IMAGES = 2048


class Sharpness(Probe):
    """Measure the sharpness of the old tasks' loss, and until the first switch of the first task's.

    Args:
        every: Steps between readings.
        samples: Fixed training images in all, or `all`.

    Example:
        stability-gap train probe=sharpness
    """

    def measure(self, context: ProbeContext) -> Iterator[Reading]:
        old = max(1, context.started - 1)
        each = self.samples and math.ceil(self.samples / old)
        tasks = (shares(context.images(task, each, "train")) for task in range(old))
        chunks = [(chunk, share / old) for task in tasks for chunk, share in task]
        yield "old tasks", context.step, top_eigenvalue(context.model, chunks)


def top_eigenvalue(model: nn.Module, chunks: Sequence[tuple[Batch, float]]) -> float:
    """Find the highest eigenvalue by Lanczos's method. Power iteration would find the longest."""
    from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh  # Slow to import.

    images = sum(len(chunk.labels) for chunk, _ in chunks)
    held = [_gradient(model, chunks)] if images <= HELD_IMAGES else []

    def times(vector: Any) -> Any:
        gradients = held or (_gradient(model, [chunk]) for chunk in chunks)
        product = sum(_curved(model, gradient, vector) for gradient in gradients)
        if not np.isfinite(product).all():
            raise FloatingPointError
        return product

    size = sum(parameter.numel() for parameter in trained(model))
    hessian = LinearOperator((size, size), times, dtype=np.float32)
    start = np.random.default_rng(0).standard_normal(size, np.float32)
    try:
        found = eigsh(
            hessian, 1, which="LA", v0=start, ncv=min(size, 10), maxiter=50, tol=TOLERANCE
        )
    except (ArpackError, FloatingPointError):
        return math.nan
    return float(found[0][0])


def _gradient(model: nn.Module, chunks: Sequence[tuple[Batch, float]]) -> Tensor:
    """Return the gradient as one vector, with the graph that differentiates it once more."""
    loss = torch.stack([share * chunk.loss(model(chunk.inputs)) for chunk, share in chunks]).sum()
    parts = torch.autograd.grad(loss, trained(model), create_graph=True, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def _curved(model: nn.Module, gradient: Tensor, vector: Any) -> Any:
    """Return the Hessian's product with a vector."""
    along = gradient @ torch.from_numpy(vector).flatten().to(gradient)
    return differentiate(along, model, retain_graph=True)[0].cpu().numpy()
