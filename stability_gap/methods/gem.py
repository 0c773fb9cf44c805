"""Gradient episodic memory: the nearest gradient that raises no old task's loss, to first order.

Lopez-Paz and Ranzato, Gradient Episodic Memory for Continual Learning, NeurIPS 2017.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from stability_gap.data.examples import Examples
from stability_gap.methods.base import Batch
from stability_gap.methods.memory import ProjectingMethod
from stability_gap.utils.checks import check_float


class GEM(ProjectingMethod):
    first_order_only = True

    def __init__(self, per_task: int, margin: float) -> None:
        super().__init__(per_task)
        self.margin = check_float("method.margin", margin, 0)

    def batches(
        self, tasks: Sequence[Examples], size: int, rng: np.random.Generator
    ) -> Iterator[Batch]:
        kept = zip(tasks, self.memory, strict=False)
        memories = tuple(Batch.of([task], [rows.cpu().numpy()]) for task, rows in kept)
        return (replace(b, memories=memories) for b in super().batches(tasks, size, rng))

    def projected(self, gradient: Tensor, old: list[Tensor]) -> Tensor:
        return project(gradient, torch.stack(old), self.margin)


def project(gradient: Tensor, old: Tensor, margin: float) -> Tensor:
    """g + Gᵀv, with the v ≥ `margin` that makes it shortest. Without a conflict, g itself.

    At margin 0 this is the paper's dual problem. The margin bounds v as in its authors' code.
    """
    from scipy.optimize import nnls  # Slow to import.

    products = (old @ gradient).cpu().double().numpy()
    gram = (old @ old.T).cpu().double().numpy()
    if (products >= 0).all() or not np.isfinite(gram.sum() + products.sum()):
        return gradient
    # In units of each old gradient's length, the Gram matrix's root gives a least-squares problem.
    lengths = np.sqrt(gram.diagonal()).clip(min=1e-30)
    values, vectors = np.linalg.eigh(gram / np.outer(lengths, lengths))
    kept = values > 1e-7 * values.max()
    roots, basis = np.sqrt(values[kept]), vectors[:, kept].T
    target = -basis @ ((products + margin * gram.sum(1)) / lengths) / roots
    extra = nnls(roots[:, None] * basis, target, maxiter=100 * len(gram))[0]
    shares = margin + np.where(lengths > 1e-30, extra / lengths, 0)
    return gradient + torch.from_numpy(shares).to(gradient) @ old
