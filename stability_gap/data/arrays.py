"""Check the arrays that a dataset returns, and make one task of them."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from stability_gap.data.examples import Examples, Task
from stability_gap.errors import InputError, RunWarning

_HELD_OUT = 6  # One training image in this many validates.
_CHANNELS = (1, 3, 4)
_DARK = 32  # Bytes that all stay below this were hardly meant to go up to 255.


def make_task(pairs: Any, split: str, tail: bool, source: str = "") -> Task:
    """Check a dataset's arrays and turn them into one task. What is doubtful gets a `RunWarning`.

    Args:
        pairs: `(images, labels), (test_images, test_labels)`, as arrays or tensors.
        split: With "validation", a sixth of the training data takes the place of the test data.
        tail: Whether that sixth is the last one. Else it is spread evenly over the classes.
        source: The file or folder that the arrays come from, which each message then names.

    Returns:
        The task, on the CPU.

    Raises:
        InputError: If the arrays are no labelled examples of one kind.

    Example:
        task = make_task(npz("digits.npz"), "test", tail=False, source="digits.npz")
    """
    prefix = f"{source}: " if source else ""
    try:
        train, test = _train_and_test(pairs)
        classes = _count_classes(train, test)
    except InputError as error:
        raise InputError(f"{prefix}{error}") from error
    for warning in _warnings_about(train):
        warnings.warn(f"{prefix}{warning}", RunWarning, stacklevel=2)
    if split == "validation":
        held_out = torch.arange(len(train)) >= len(train) - len(train) // _HELD_OUT
        if not tail:  # Users' data are often sorted by class.
            held_out[train.labels.argsort(stable=True)] = torch.arange(len(train)) % _HELD_OUT == 0
        train, test = train[~held_out], train[held_out]
    return Task(train, test, classes)


def _train_and_test(pairs: Any) -> tuple[Examples, Examples]:
    try:
        (images, labels), (test_images, test_labels) = pairs
    except (TypeError, ValueError):
        raise InputError("A dataset must return (images, labels), (images, labels).") from None
    train = _to_examples("training", images, labels)
    test = _to_examples("test", test_images, test_labels)
    if train.shape != test.shape or train.pixels.dtype != test.pixels.dtype:
        kinds = (f"{list(part.shape)} of {part.pixels.dtype}" for part in (train, test))
        raise InputError("The training images are {}, but the test images {}.".format(*kinds))
    return train, test


def _count_classes(train: Examples, test: Examples) -> int:
    present = train.labels.unique().tolist()
    if present != list(range(len(present))) or len(present) < 2:
        more = ", ..." if len(present) > 12 else ""
        raise InputError(
            "The training labels must be 0, 1, 2, ... without a hole, but they are "
            f"{', '.join(map(str, present[:12]))}{more}."
        )
    if (largest := int(test.labels.max())) >= len(present):
        raise InputError(f"The test label {largest} does not occur among the training labels.")
    return len(present)


def _warnings_about(train: Examples) -> Iterator[str]:
    """Yield the reasons to think that the model will not get the inputs that the user means."""
    pixels = train.pixels.numpy()
    shape = train.shape
    if all(np.array_equal(row, pixels[0]) for row in pixels):
        yield "All training images are equal, so there is nothing to learn."
    elif pixels.dtype == np.uint8:
        advice = "Floats reach the model as they are: store token numbers or counts as floats."
        if sum(side > 1 for side in shape) < 2:
            yield f"The inputs are vectors of integers, and are divided by 255 as pixels. {advice}"
        elif (brightest := pixels.max()) < _DARK:
            yield f"The images go up to only {brightest}, but are divided by 255. {advice}"
    if len(shape) == 3 and 3 < shape[0] == shape[1] != shape[2]:
        yield (
            f"The images are taken as {shape[0]} channels of {shape[1]} by {shape[2]} pixels. If "
            "their channels come last, move that axis to the front: [N, C, H, W]."
        )


def _to_array(what: str, values: Any) -> Any:
    try:
        if not isinstance(values, torch.Tensor):
            return np.asarray(values)
        values = values.float() if values.dtype == torch.bfloat16 else values  # NumPy lacks it.
        return values.detach().cpu().numpy()
    except (TypeError, ValueError) as error:
        raise InputError(f"The {what} do not form one array: {error}") from error


def _to_examples(part: str, images: Any, labels: Any) -> Examples:
    images = _to_array(f"{part} images", images)
    labels = _to_array(f"{part} labels", labels)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1 or labels.dtype.kind not in "biuf" or not _are_class_numbers(labels):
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
    pixels = np.require(_to_pixels(part, images), requirements=["C", "W"]).reshape(len(images), -1)
    classes = torch.from_numpy(labels.astype(np.int64))
    return Examples(torch.from_numpy(pixels), classes, images.shape[1:])


def _are_class_numbers(values: Any) -> bool:
    values = values.astype(np.float64)
    return bool(((values >= 0) & (values < 2**31) & (values == np.floor(values))).all())


def _to_pixels(part: str, images: Any) -> Any:
    """Return integer images as uint8, which is later divided by 255, and others as float32."""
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
