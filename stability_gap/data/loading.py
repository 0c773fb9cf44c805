"""Check what a dataset returns, and make one task of it."""

from typing import Any

import numpy as np
import torch

from stability_gap.config.targets import TargetConfig, instantiate
from stability_gap.data.examples import Examples, Task
from stability_gap.errors import InputError

_HELD_OUT = 6  # One training image in this many validates.
MNIST = TargetConfig("data", "stability_gap.data.embedded_mnist", {})
_CHANNELS = (1, 3, 4)
_last: dict[tuple[str, str, torch.device], Task] = {}


def load(config: TargetConfig, split: str, device: torch.device, shared: bool = True) -> Task:
    """Load a dataset. With `shared`, nobody writes into it, so a sweep's runs get one copy."""
    key = (repr(config), split, device)
    if shared and key in _last:
        return _last[key]
    _last.clear()
    data = _task(instantiate(config), split, tail=config == MNIST)
    task = Task(data.train.to(device), data.test.to(device), data.classes)
    if (
        shared and config.is_builtin and "path" not in config.arguments
    ):  # A user's files may change.
        _last[key] = task
    return task


def _task(pairs: Any, split: str, tail: bool) -> Task:
    try:
        (images, labels), (test_images, test_labels) = pairs
    except (TypeError, ValueError):
        raise InputError("A dataset must return (images, labels), (images, labels).") from None
    train, test = _examples("training", images, labels), _examples("test", test_images, test_labels)
    if train.shape != test.shape or train.pixels.dtype != test.pixels.dtype:
        kinds = (f"{list(part.shape)} of {part.pixels.dtype}" for part in (train, test))
        raise InputError("The training images are {}, but the test images {}.".format(*kinds))
    present = train.labels.unique().tolist()
    if present != list(range(len(present))) or len(present) < 2:
        raise InputError(
            "The training labels must be 0, 1, 2, ... without a hole, but they are "
            f"{str(present[:12])[1:-1]}{', ...' * (len(present) > 12)}."
        )
    if (largest := int(test.labels.max())) >= len(present):
        raise InputError(f"The test label {largest} does not occur among the training labels.")
    if split == "validation":
        held = torch.arange(len(train)) >= len(train) - len(train) // _HELD_OUT
        if not tail:  # Users' data are often sorted by class.
            held[train.labels.argsort(stable=True)] = torch.arange(len(train)) % _HELD_OUT == 0
        train, test = train[~held], train[held]
    return Task(train, test, len(present))


def _array(values: Any) -> Any:
    return values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)


def _examples(part: str, images: Any, labels: Any) -> Examples:
    images, labels = _array(images), _array(labels)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1 or labels.dtype.kind not in "biuf" or not _all_whole(labels):
        raise InputError(
            f"The {part} labels must be one class number per image, but are {labels.dtype} of "
            f"shape {list(labels.shape)}, or not all whole and from 0 on."
        )
    if not 2 <= images.ndim <= 4 or images.dtype.kind not in "biuf" or not images.size:
        raise InputError(f"The {part} images are {images.dtype} of shape {list(images.shape)}.")
    if len(images) != len(labels):
        raise InputError(f"There are {len(images)} {part} images, but {len(labels)} labels.")
    if images.ndim == 3:
        images = images[:, None]
    elif images.ndim == 4 and images.shape[1] not in _CHANNELS and images.shape[3] in _CHANNELS:
        images = np.moveaxis(images, 3, 1)
    pixels = np.require(_pixels(part, images), requirements=["C", "W"]).reshape(len(images), -1)
    classes = torch.from_numpy(labels.astype(np.int64))
    return Examples(torch.from_numpy(pixels), classes, images.shape[1:])


def _all_whole(values: Any) -> bool:
    return bool(((values >= 0) & (values < 2**31) & (values == np.floor(values))).all())


def _pixels(part: str, images: Any) -> Any:
    """Integers are bytes, which models get divided by 255. Floats reach them as they are."""
    if images.dtype == np.uint8:
        return images
    if images.dtype.kind in "iu":
        if images.min() < 0 or images.max() > 255:
            raise InputError(f"The {part} images have integers beyond 0 to 255. Give floats.")
        return images.astype(np.uint8)
    with np.errstate(over="ignore"):
        floats = images.astype(np.float32, copy=False)
    if not np.isfinite(floats).all():
        raise InputError(f"The {part} images hold NaN or infinite values.")
    return floats
