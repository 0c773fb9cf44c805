"""Check the arrays that a dataset returns, and make examples of them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from stability_gap.data.examples import Examples
from stability_gap.errors import InputError

_CHANNELS = (1, 3, 4)
_DARK = 32  # Bytes that all stay below this were hardly meant to go up to 255.


def doubts_about(train: Examples) -> Iterator[str]:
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


def to_examples(part: str, images: Any, labels: Any) -> Examples:
    """Check arrays or tensors of images and labels. Messages call them by the word `part`."""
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
