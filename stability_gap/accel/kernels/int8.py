"""A perceptron whose hidden layers run in 8 bits and skip zero inputs.

Each row of weights and each input is quantized at a scale of its own, which bounds its Euclidean
length. Inputs are never negative, so by Cauchy-Schwarz no sum can overflow 16 bits if the positive
and the negative weights each keep to that bound. An estimate of the rounding noise comes back with
the logits. It holds for independent errors, so images with flat areas are dithered.

Example:
    network = Network(weights, biases)
    picks = Picks([Images(pixels, labels, allowed)], [rows])
    if network.quantize():
        classes, recomputed = network.verify(picks, *network.logits(picks))
"""

from collections.abc import Sequence

import numpy as np

from stability_gap.accel.kernels import library
from stability_gap.accel.kernels.library import Array, address, aligned, call
from stability_gap.accel.kernels.product import workspace
from stability_gap.accel.kernels.shapes import (
    CHUNK,
    CLASSES,
    CLOSE,
    GROUPS,
    LAYER_FLOATS,
    MAX_INPUTS,
    NARROW,
    ROW_STEP,
    VECTOR,
    WIDE,
)

# Row m has the set bits of m as rows of a list, and as places among a first and a second 8 bytes.
SET_BITS = aligned(256 * 64, np.uint8).reshape(256, 64)
SET_BITS[:, :16] = (library.SET_BITS * ROW_STEP).astype(np.uint16).view(np.uint8)
SET_BITS[:, 16:] = np.tile(library.SET_BITS, 6) + np.repeat([0, 8, 0], 16)


def _padded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _panels(units: int) -> tuple[int, int]:
    """How many wide panels hold a layer's units, and the units with their padding."""
    wide = -(-units // (WIDE + NARROW))
    return wide, max(wide * WIDE, _padded(units, NARROW))


def _table(*rows: Sequence[int | Array]) -> Array:
    return np.array([[x if isinstance(x, int) else address(x) for x in row] for row in rows], "i8")


def _zeros(count: int, kind: type = np.float32) -> Array:
    memory = aligned(count, kind)
    memory[:] = 0
    return memory


class Images:
    """A set of images, quantized once for all evaluations.

    Args:
        pixels: Bytes [images, pixels].
        labels: One per image. They only decide the order of the work.
        allowed: For each class, whether it may be predicted.
    """

    def __init__(self, pixels: Array, labels: Array, allowed: Array) -> None:
        pixels, labels = np.ascontiguousarray(pixels, "u1"), np.ascontiguousarray(labels, "i8")
        (self.count, self.size), self.classes = pixels.shape, len(allowed)
        if self.size > MAX_INPUTS or labels.shape != (self.count,):
            raise ValueError("the images are too large, or not as many as the labels")
        # At worst no pixel finds a partner. Pages that stay unused take no memory.
        self._lists = np.empty(5 * (np.count_nonzero(pixels) + self.count + 1), np.uint8)
        entries = np.empty((self.count, 3), np.int64)
        steps, errors = np.empty((2, self.count), np.float32)
        work = np.empty(257 + self.size, np.int32)
        call("list_images", pixels, *pixels.shape, work, self._lists, entries, steps, errors)
        barred = np.where(allowed, 0, -np.inf).astype(np.float32)
        self._parts = pixels, labels, entries, steps, errors, barred
        self.record = _table(self._parts)[0].tolist()


class Picks:
    """The images of one evaluation, end to end.

    Args:
        sets: The sets to pick from.
        rows: For each set, the numbers of its picked images.
    """

    def __init__(self, sets: Sequence[Images], rows: Sequence[Array]) -> None:
        self.sets, self.count = sets, sum(map(len, rows))
        self.records = np.array([images.record for images in sets], np.int64)
        self.pairs, self.parts, start = np.empty((self.count, 2), np.int64), [], 0
        for number, (images, part) in enumerate(zip(sets, rows, strict=True)):
            if part.astype(np.int64, copy=False).view(np.uint64).max() >= images.count:
                raise IndexError("no such image")
            self.parts.append(place := slice(start, start := start + len(part)))
            self.pairs[place, 0], self.pairs[place, 1] = number, part


class Network:
    """Evaluate a ReLU perceptron of two or more layers in 8 bits, on one thread at a time.

    Args:
        weights: Each layer's float32 [units, inputs]. They are not copied, and may change in place.
        biases: Each layer's float32 [units], likewise.
    """

    def __init__(self, weights: Sequence[Array], biases: Sequence[Array]) -> None:
        widths = [weights[0].shape[1], *map(len, weights)]
        shapes = [*zip(widths[1:], widths, strict=False), *((width,) for width in widths[1:])]
        given = [(a.shape, a.dtype, a.flags.c_contiguous) for a in (*weights, *biases)]
        if given != [(shape, np.float32, True) for shape in shapes] or len(weights) < 2:
            raise ValueError("expected contiguous float32 layers that fit each other")
        if max(widths[:-1]) > MAX_INPUTS:
            raise ValueError("the layers are too wide")
        self._size, self._classes, self._hidden = widths[0], widths[-1], len(weights) - 1
        self._floats, self._layers = np.zeros((len(weights), LAYER_FLOATS), np.float32), []
        for number, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
            (units, inputs), (wide, padded) = weight.shape, _panels(len(weight))
            rows = _padded(inputs + 1, VECTOR)
            size = rows * (wide * WIDE + (padded - wide * WIDE) // NARROW * VECTOR)
            if number == self._hidden:
                size = 2 * (padded := _padded(units, CLASSES)) * _panels(inputs)[1]
            quantized = _zeros(size, np.int8), _zeros(padded, np.int16), _zeros(padded, np.int16)
            given_and_quantized = weight, bias, *quantized, _zeros(inputs), self._floats[number]
            self._layers.append((inputs, units, padded, rows, wide, *given_and_quantized))
        widest = max(widths[0], padded, *(_panels(width)[1] for width in widths[1:-1]))
        self._packing = aligned(VECTOR * widest, np.int8), aligned(widest)
        self._screening = (
            aligned(CHUNK * widest, np.int16),
            np.empty(CHUNK * (3 * widest + 32), np.uint8),
            np.zeros((CHUNK + 2, 3), np.int64),
            *np.empty((2, CHUNK), np.float32),
            aligned(widest + 16, np.int16),
        )
        self._verifying = (
            *aligned(2 * CLOSE * widest).reshape(2, -1),
            np.empty(9, np.int64),
            *workspace(CLOSE, widest),
            *np.empty((2, CLOSE), np.int64),
        )
        self._padded_classes, self._records = padded, _table(*self._layers)
        self._screening_table = _table(self._screening)
        self._verifying_table = _table(self._verifying)

    def quantize(self) -> bool:
        """Quantize the weights as they are now. Return False if any is not finite or too large."""
        call("pack_weights", self._records, self._hidden, *self._packing)
        return bool(np.isfinite(self._floats).all())

    def logits(self, picks: Picks) -> tuple[Array, Array]:
        """Return approximate logits, padded, and the standard error of a difference of two."""
        self._check(picks)
        logits = np.empty((picks.count, self._padded_classes), np.float32)
        errors = np.empty(picks.count, np.float32)
        order = np.empty(picks.count + GROUPS * len(picks.sets) + 1, np.int64)
        images = picks.records, len(picks.sets), picks.pairs, picks.count
        work = SET_BITS, self._screening_table, order
        call("network", self._records, self._hidden, *images, *work, logits, errors)
        return logits, errors

    def verify(self, picks: Picks, logits: Array, errors: Array) -> tuple[Array, Array]:
        """Turn what `logits` returned into classes, recomputing small margins in float32.

        Returns:
            Each image's class, and whether it was recomputed. The class is -1 where even float32
            is too close to call, or not finite.
        """
        self._check(picks)
        logits, errors = np.ascontiguousarray(logits, "f"), np.ascontiguousarray(errors, "f")
        if (logits.shape, errors.shape) != ((picks.count, self._padded_classes), (picks.count,)):
            raise ValueError("these are not the logits of these images")
        classes, exact = np.empty(picks.count, np.int64), np.zeros(picks.count, bool)
        given = self._records, self._hidden, picks.records, picks.pairs, picks.count
        work = library.SET_BITS, self._verifying_table
        call("verify", *given, *work, logits, errors, np.empty_like(errors), classes, exact)
        return classes, exact

    def _check(self, picks: Picks) -> None:
        if any((s.size, s.classes) != (self._size, self._classes) for s in picks.sets):
            raise ValueError("the images do not fit the network")
