"""The largest eigenvalue of the Hessian of the old tasks' loss."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from stability_gap.errors import InputError
from stability_gap.methods.gradients import differentiate, trained
from stability_gap.models.inspection import examples_per_pass
from stability_gap.probes.base import Probe, ProbeContext, Reading, Share

TOLERANCE = 1e-3
HELD_EXAMPLES = 2048  # The graph of more, or of larger ones, is built anew for each product.
MAX_WEIGHTS = 10**8  # Lanczos's method holds about 16 vectors of that length.


class Sharpness(Probe):
    """Measure the sharpness of the old tasks' loss, and until the first switch of the first task's.

    Args:
        every: Steps between readings.
        samples: Fixed training examples in all, or `all`.

    Example:
        stability-gap train probe=sharpness
    """

    def measure(self, context: ProbeContext) -> Iterator[Reading]:
        old = max(1, context.started - 1)
        per_task = self.samples and math.ceil(self.samples / old)
        sources = [task.train for task in context.tasks[:old]]
        examples = sum(min(per_task or len(source), len(source)) for source in sources)
        hold = examples <= examples_per_pass(context.model, sources[0], HELD_EXAMPLES)

        def batches() -> Iterator[Share]:
            for task in range(old):
                for batch, share in context.batches(task, per_task, "train"):
                    yield batch, share / old

        yield "old tasks", context.step, top_eigenvalue(context.model, batches, hold)


def top_eigenvalue(model: nn.Module, batches: Callable[[], Iterable[Share]], hold: bool) -> float:
    """Find the highest eigenvalue by Lanczos's method. Power iteration would find the longest."""
    from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh  # Slow to import.

    size = sum(parameter.numel() for parameter in trained(model))
    if size > MAX_WEIGHTS:
        raise InputError(
            f"probe=sharpness takes at most {MAX_WEIGHTS:,} trained weights, and this model has "
            f"{size:,}. Train fewer, with freeze or adapter=lora."
        )
    held = [_gradient(model, batches())] if hold else []

    def multiply(vector: Any) -> Any:
        gradients = held or (_gradient(model, [pair]) for pair in batches())
        product = sum(_hessian_product(model, gradient, vector) for gradient in gradients)
        if not np.isfinite(product).all():
            raise FloatingPointError
        return product

    hessian = LinearOperator((size, size), multiply, dtype=np.float32)
    start = np.random.default_rng(0).standard_normal(size, np.float32)
    try:
        found = eigsh(
            hessian, 1, which="LA", v0=start, ncv=min(size, 10), maxiter=50, tol=TOLERANCE
        )
    except (ArpackError, FloatingPointError):
        return math.nan
    return float(found[0][0])


def _gradient(model: nn.Module, batches: Iterable[Share]) -> Tensor:
    """Return the gradient as one vector, with the graph that differentiates it once more."""
    with sdpa_kernel(SDPBackend.MATH):  # The quicker kinds of attention have no second derivative.
        losses = [share * batch.objective.loss(model, batch).mean() for batch, share in batches]
    loss = torch.stack(losses).sum()
    parts = torch.autograd.grad(loss, trained(model), create_graph=True, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def _hessian_product(model: nn.Module, gradient: Tensor, vector: Any) -> Any:
    """Return the Hessian's product with a vector."""
    slope = gradient @ torch.from_numpy(vector).flatten().to(gradient)
    return differentiate(slope, model, retain_graph=True)[0].cpu().numpy()
