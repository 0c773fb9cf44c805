"""Compare the quick parts with plain PyTorch on the run's own model and images, before it starts.

Nothing here draws a random number or touches a weight or its `grad`.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from stability_gap.accel.acceleration import Acceleration
from stability_gap.accel.optimizers import QuickOptimizerCalls
from stability_gap.data.examples import Examples, Rows, Task
from stability_gap.evaluation.reference import ReferenceEngine
from stability_gap.methods.base import Batch
from stability_gap.methods.gradients import trained

TRAINING_IMAGES = 32
TEST_IMAGES = 256
TOLERANCE = 1e-4  # Of a tensor's length. Float32 sums in another order differ by about 1e-7.


def disagreement(acceleration: Acceleration, model: nn.Module, tasks: Sequence[Task]) -> str | None:
    """Say what differs from plain PyTorch, or return None."""
    checks = {
        "images": _images_agree(tasks[-1].train, acceleration.tasks[-1].train),
        "outputs or gradients": all(
            _training_agrees(model, acceleration.sparse_model, task.train)
            for task in (tasks[0], tasks[-1])
        ),
        "predictions": _predictions_agree(model, acceleration.engine),
        "optimizer steps": _rmsprop_agrees(acceleration.optimizer_calls),
    }
    differing = [name for name, agrees in checks.items() if not agrees]
    if differing:
        return f"the kernels' {' and '.join(differing)} differ from PyTorch's"
    return acceleration.failsafe.reason


def _spread(examples: Examples, count: int) -> Rows:
    return np.unique(np.linspace(0, len(examples) - 1, count).astype(np.intp))


def _close(ours: Tensor, theirs: Tensor) -> bool:
    return bool((ours - theirs).norm() <= TOLERANCE * theirs.norm())


def _images_agree(plain: Examples, compiled: Examples) -> bool:
    rows = torch.from_numpy(_spread(plain, TRAINING_IMAGES))
    return torch.equal(plain.take(rows), compiled.take(rows))


def _training_agrees(model: nn.Module, sparse: nn.Module, examples: Examples) -> bool:
    rows = _spread(examples, TRAINING_IMAGES)
    smooth = _away_from_kinks(model, Batch.of([examples], [rows]).inputs).numpy()
    if not smooth.any():
        return False
    batch = Batch.of([examples], [rows[smooth]])
    results = []
    for network in (sparse, model):
        logits = network(batch.inputs)
        results.append([logits, *torch.autograd.grad(batch.loss(logits), trained(model))])
    return all(map(_close, *results))


@torch.no_grad()
def _away_from_kinks(model: nn.Module, values: Tensor) -> Tensor:
    """Mark the images on which no unit is so near 0 that rounding decides its gradient."""
    smooth = torch.ones(len(values), dtype=torch.bool)
    for layer in (part for part in model.modules() if not isinstance(part, nn.Sequential)):
        if isinstance(layer, nn.ReLU):
            sizes = values.abs()
            smooth &= ~((sizes > 0) & (sizes < 1e-5 * sizes.mean())).any(1)
        values = layer(values)
    return smooth


@torch.no_grad()
def _predictions_agree(model: nn.Module, engine: ReferenceEngine) -> bool:
    picks = [_spread(engine.tests[0], TEST_IMAGES)]
    (ours,) = engine.predict(model, picks)
    (theirs,) = ReferenceEngine.predict(engine, model, picks)
    return torch.equal(ours, theirs)


def _rmsprop_agrees(calls: QuickOptimizerCalls) -> bool:
    """Check two steps on one gradient, which move by 1 / √0.5 and 1 / √0.75 against its sign."""
    weights = nn.Parameter(torch.zeros(37))
    weights.grad = torch.arange(37.0) - 18.5
    optimizer = calls.create(torch.optim.RMSprop, [weights], lr=1, alpha=0.5)
    for _ in range(2):
        calls.step(optimizer)
    return _close(weights.detach(), -weights.grad.sign() * (0.5**-0.5 + 0.75**-0.5))
