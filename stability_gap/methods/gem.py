"""Gradient episodic memory: the nearest gradient that raises no old task's loss, to first order.

Lopez-Paz and Ranzato, Gradient Episodic Memory for Continual Learning, NeurIPS 2017.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from stability_gap.data.batches import Source
from stability_gap.methods.base import Batch
from stability_gap.methods.memory import ProjectingMethod
from stability_gap.utils.checks import check_float

RIDGE = 1e-3


class GEM(ProjectingMethod):
    """Project each gradient that conflicts with that of an old task's memory. See `project`.

    Args:
        per_task: How many examples of each task are kept.
        margin: The least share of each old gradient in a projection.

    Example:
        stability-gap train method=gem method.per_task=256 method.margin=0.5
    """

    first_order_only = True

    def __init__(self, per_task: int, margin: float) -> None:
        super().__init__(per_task)
        self.margin = check_float("method.margin", margin, 0)

    def batches(
        self, tasks: Sequence[Source], size: int, rng: np.random.Generator
    ) -> Iterator[Batch]:
        kept = zip(tasks, self.memory, strict=False)
        memories = tuple(Batch.of([task], [memory.cpu().numpy()]) for task, memory in kept)
        for rows in self._draw_rows(tasks, size, rng):
            yield Batch.of(self.pool(tasks), rows, memories=memories)

    def projected(self, gradient: Tensor, old: list[Tensor]) -> Tensor:
        return project(gradient, torch.stack(old), self.margin)


def project(gradient: Tensor, old: Tensor, margin: float) -> Tensor:
    """Return g + Gᵀv, with the v ≥ `margin` that minimises |g + Gᵀv|² + `RIDGE` · |v|².

    This is the paper's dual problem, with the margin and the ridge of its authors' code
    (facebookresearch/GradientEpisodicMemory). Without a conflict, g itself is returned.

    Args:
        gradient: g, the new task's gradient as a vector.
        old: G, with each old task's gradient as a row.
        margin: The least share of each old gradient.

    Example:
        project(torch.tensor([1.0, 1.0]), torch.tensor([[-1.0, 0.0]]), 0)  # About (0.001, 1).
    """
    from scipy.optimize import nnls  # Slow to import.

    if (old @ gradient >= 0).all():
        return gradient
    rows = old.cpu().double()  # In float32, the rounding of long gradients would exceed the ridge.
    products = (rows @ gradient.cpu().double()).numpy()
    gram = (rows @ rows.T).numpy()
    if not (np.isfinite(gram).all() and np.isfinite(products).all()):
        return gradient
    # With AᵀA = GGᵀ + RIDGE · I and Aᵀb = Gg, minimise |A(margin + extra) + b| over extra ≥ 0.
    values, vectors = np.linalg.eigh(gram)
    roots = np.sqrt(values.clip(min=0) + RIDGE)
    a = roots[:, None] * vectors.T
    b = vectors.T @ products / roots
    extra, _ = nnls(a, -b - margin * a.sum(1), maxiter=100 * len(gram))
    return gradient + torch.from_numpy(margin + extra).to(gradient) @ old
