"""Test images as the 8-bit network takes them: quantized, and listed without their zeros.

Where sums have 32 bits, a pixel's level is its byte. Otherwise an image is scaled down to
`INPUT_LENGTH`. The error estimate takes its pixels' rounding errors to be independent. Rounded to
the nearest level, those of a flat or smooth area are not: they share a sign, and so do the weights
that read them. Such an image is dithered, which makes its errors independent whatever the weights.
"""

import math
from collections.abc import Sequence

import numpy as np

from stability_gap.accel.kernels import MAX_INPUTS
from stability_gap.accel.kernels.grouping import group_inputs
from stability_gap.accel.kernels.library import Array, address
from stability_gap.accel.kernels.records import IMAGES, INPUTS, PICKS, Records
from stability_gap.accel.kernels.shapes import GROUP, INPUT_LENGTH, ROW, capacity

# An image is dithered if its correlated error could exceed this, in squared levels per lit pixel.
MAX_CORRELATED_ERROR = 1.0
GROUPING_SAMPLE = 1024  # Images that decide which pixels form a group.
BLOCK = 256  # Images that are prepared at a time, in the cache.


def quantize_images(
    pixels: Array, length: float, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Round bytes [images, pixels] to levels whose Euclidean length is at most `length`.

    Returns:
        The levels, each image's levels per byte, and the sum of its squared errors in levels.
    """
    if math.isinf(length):
        return pixels, np.ones(len(pixels)), np.zeros(len(pixels))
    lit = np.count_nonzero(pixels, axis=1)
    brightest = pixels.max(1, initial=1)
    # Many pixels are as bright as the brightest, so that one is a level exactly.
    top = np.floor(capacity(length, lit) * brightest / np.sqrt(_squares(pixels).clip(min=1)))
    scales = np.minimum(top / brightest, 1).astype(np.float32)
    exact = pixels * scales[:, None]
    levels = np.rint(exact)
    pending = np.flatnonzero(_correlated_errors(exact, levels) > MAX_CORRELATED_ERROR * lit)
    while len(pending):
        whole = np.floor(exact[pending])
        levels[pending] = whole + (rng.random(whole.shape, np.float32) < exact[pending] - whole)
        # `capacity` allows half a level per pixel. A rare draw takes more, which could overflow.
        pending = pending[_squares(levels[pending]) > length**2]
    return levels.astype(np.uint8), scales, _squares(levels - exact)


def _squares(rows: Array) -> Array:
    values = rows.astype(np.float32, copy=False)
    return np.einsum("ij,ij->i", values, values)


def _correlated_errors(exact: Array, levels: Array) -> Array:
    """Return each image's squared rounding error if all pixels of one level err alike."""
    lit = np.flatnonzero(exact > 0)
    level = levels.take(lit)
    image = lit // exact.shape[1]
    errors = np.abs(level - exact.take(lit))
    by_level = np.bincount(256 * image + level.astype(int), errors, 256 * len(exact))
    return _squares(by_level.reshape(-1, 256))


class Images:
    """A set of images, prepared once for all evaluations.

    Args:
        pixels: Bytes [images, pixels].
        labels: One per image. They only decide the order of the work.
        allowed: For each class, whether it may be predicted.
    """

    def __init__(self, pixels: Array, labels: Array, allowed: Array) -> None:
        self.pixels = np.ascontiguousarray(pixels, np.uint8)
        self.count, self.size = self.pixels.shape
        self.classes = len(allowed)
        if self.size > MAX_INPUTS or labels.shape != (self.count,):
            raise ValueError("the images are too large, or not as many as the labels")
        self.kinds = labels.astype(np.uint8)  # Bytes sort fastest.
        self.order = group_inputs(self.pixels[:: self.count // GROUPING_SAMPLE + 1] > 0)
        self.inputs = np.zeros(self.count, INPUTS)
        self._lists = list[Array]()
        rng = np.random.default_rng(0)
        for start in range(0, self.count, BLOCK):
            self._prepare(slice(start, start + BLOCK), rng)
        self.barred = np.where(allowed, 0, -np.inf).astype(np.float32)
        fields = {name: getattr(self, name) for name in IMAGES.names or ()}
        self.record = Records(IMAGES, fields).array.item()

    def _prepare(self, block: slice, rng: np.random.Generator) -> None:
        levels, scales, errors = quantize_images(self.pixels[block], INPUT_LENGTH, rng)
        whole = np.pad(levels, [(0, 0), (0, -self.size % GROUP)])
        groups = whole.take(self.order, axis=1).view(np.int32)
        image, group = np.nonzero(groups != 0)
        offsets = (ROW * group).astype(np.int32)
        values = groups[image, group]
        self._lists += offsets, values
        counts = np.bincount(image, minlength=len(levels))
        inputs = self.inputs[block]
        starts = 4 * (counts.cumsum() - counts)
        inputs["offsets"] = address(offsets) + starts
        inputs["values"] = address(values) + starts
        inputs["count"] = counts
        inputs["step"] = 1 / (255 * scales)
        inputs["squares"] = _squares(levels) * inputs["step"] ** 2
        inputs["error"] = errors * inputs["step"] ** 2


class Picks:
    """The images of one evaluation, end to end.

    Args:
        sets: The sets to pick from.
        rows: For each set, the numbers of its picked images.
    """

    def __init__(self, sets: Sequence[Images], rows: Sequence[Array]) -> None:
        self.sets = sets
        self.count = 0
        self.parts = list[slice]()
        self.rows = np.concatenate(rows, dtype=np.int64)
        sequences = []
        for images, part in zip(sets, rows, strict=True):
            place = slice(self.count, self.count + len(part))
            self.parts.append(place)
            if self.rows[place].view(np.uint64).max() >= images.count:
                raise IndexError("no such image")
            # Images of one class need like rows of the weights, which then stay in the cache.
            sequences.append(self.count + images.kinds.take(part).argsort(kind="stable"))
            self.count = place.stop
        fields = {
            "count": self.count,
            "sets": np.array([images.record for images in sets], IMAGES),
            "starts": np.array([0, *(part.stop for part in self.parts)], np.int64),
            "rows": self.rows,
            "sequence": np.concatenate(sequences),
        }
        self.record = Records(PICKS, fields)

    def pixels(self, stride: int = 1) -> Array:
        """Return the bytes of every `stride`-th image of each set."""
        pairs = zip(self.sets, self.parts, strict=True)
        return np.concatenate([images.pixels[self.rows[part][::stride]] for images, part in pairs])
