"""Which images 8 bits may decide, and which need float32. docs/speed.md explains the rule."""

from collections.abc import Callable

import torch
from torch import Tensor

from stability_gap.accel.convolution.int8 import Int8Network
from stability_gap.accel.convolution.network import Network
from stability_gap.accel.screening import spread
from stability_gap.evaluation.reference import IMAGE_BATCH
from stability_gap.objectives.classification import mask_logits

SAMPLE = 32  # Images, spread evenly, that give the ranges of the layers and the first errors.
CLOSEST = 32  # At least so many of the closest calls are verified too,
CLOSEST_SHARE = 1 / 100  # and at least this share of all images.
SAFETY = 1.3  # Times the largest error seen: the margin that 8 bits may decide.


def margins(logits: Tensor, allowed: Tensor) -> Tensor:
    """Return the lead of each image's top class among those allowed, or 0 where that is NaN."""
    first, second = mask_logits(logits, allowed).topk(2).values.unbind(1)
    return (first - second).nan_to_num(0)


def in_batches(
    network: Callable[[Tensor], Tensor], images: Tensor, size: int = IMAGE_BATCH
) -> Tensor:
    return torch.cat([network(batch) for batch in images.split(size)])


def verified_logits(network: Network, images: Tensor, allowed: Tensor) -> tuple[Tensor, float]:
    """Return logits from float32, or from 8 bits where the top class is beyond doubt.

    The second result is the margin beyond which 8 bits have decided.
    """
    sample = spread(len(images), SAMPLE)
    rough = Int8Network(network, images[sample])
    threshold = _threshold(rough(images[sample]), rough.sample_logits)
    if margins(rough.sample_logits, allowed[sample]).median() <= threshold:
        return in_batches(network, images), 0.0  # Most would need it anyway.

    logits = in_batches(rough, images, 2 * IMAGE_BATCH)  # Each call of oneDNN has a fixed cost.
    leads = margins(logits, allowed)
    rows = sample
    exact = rough.sample_logits
    least = max(CLOSEST, int(CLOSEST_SHARE * len(images)))
    while True:
        threshold = max(threshold, _threshold(logits[rows], exact))
        logits[rows] = exact
        leads[rows] = torch.inf
        # Clipped images, whose lead is 0, show no error, so they do not count towards `least`.
        count = max(int((leads <= threshold).sum()), least + int((leads == 0).sum()))
        if not count:
            return logits, threshold
        rows = leads.argsort()[:count]
        least = 0
        exact = in_batches(network, images[rows])


def _threshold(rough: Tensor, exact: Tensor) -> float:
    """Scale up the largest error in the difference of any two logits of one image."""
    errors = rough - exact
    return SAFETY * float((errors.amax(1) - errors.amin(1)).nan_to_num(0).max())
