"""Random changes to each training image, by torchvision."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stability_gap.data.batches import Augment


def augmentation(names: Sequence[str], shape: Sequence[int]) -> Augment | None:
    """Return what applies `data.augment` to a batch of images of this shape, or None for none."""
    if not names:
        return None
    from torchvision import transforms  # Takes seconds to import.

    _, height, width = shape
    known = {
        "crop": transforms.RandomCrop((height, width), (max(width // 8, 1), max(height // 8, 1))),
        "flip": transforms.RandomHorizontalFlip(),
        "resized_crop": transforms.RandomResizedCrop((height, width)),
    }
    transform = transforms.Compose([known[name] for name in names])

    def augment(images: Tensor, rng: np.random.Generator) -> Tensor:
        with torch.random.fork_rng(devices=[]):  # torchvision draws from the CPU's generator.
            torch.default_generator.manual_seed(int(rng.integers(2**63)))
            return torch.stack([transform(image) for image in images])

    return augment
