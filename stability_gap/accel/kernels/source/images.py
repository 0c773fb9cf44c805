"""Quantize images, and list their pixels. See kernels/int8.py.

The error estimate takes the pixels' rounding errors to be independent. Rounded to the nearest
level, those of a flat or smooth area are not: they share a sign, and so do the weights that read
them. Such an image is dithered, which makes its errors independent whatever the weights are.
"""

import numpy as np

from stability_gap.accel.kernels.shapes import INPUT_LENGTH, ROW_STEP
from stability_gap.accel.kernels.source.blocks import clear, helper
from stability_gap.accel.kernels.source.quantization import room
from stability_gap.accel.kernels.source.simd import floats, longs, octets, shorts, words

# An image is dithered if its correlated error could exceed this, in squared levels per lit pixel.
MAX_CORRELATED_ERROR = 1.0
# Of a Lehmer generator, whose products fit into a long.
MULTIPLIER, MODULUS = 48271, 2**31 - 1


@helper
def _round_to_nearest(image: int, size: int, scale: float, levels: int) -> None:
    for i in range(size):
        octets(levels)[i] = np.int32(octets(image)[i] * scale + 0.5)


@helper
def _dither(image: int, size: int, scale: float, levels: int, rng: int) -> int:
    """Round up or down at random, without bias. Returns the generator's next state."""
    while True:
        squares = np.int64(0)
        for i in range(size):
            rng = rng * MULTIPLIER % MODULUS
            level = octets(levels)[i] = np.int64(octets(image)[i] * scale + rng / MODULUS)
            squares += level * level
        # `room` allows half a level per pixel. A rare draw takes more, and could overflow a sum.
        if squares <= INPUT_LENGTH**2:
            return rng


@helper
def _errors(image: int, size: int, scale: float, levels: int, work: int) -> tuple[float, float]:
    """The squared rounding error if pixels err independently, and if those of a level err alike."""
    clear(work, 256)
    by_level, independent, correlated = floats(work), 0.0, 0.0
    for i in range(size):
        if octets(image)[i]:
            error = abs(octets(levels)[i] - octets(image)[i] * scale)
            independent += error**2
            by_level[octets(levels)[i]] += error
    for level in range(256):
        correlated += by_level[level] ** 2
    return independent, correlated


@helper
def _pair(levels: int, size: int, work: int, lists: int) -> int:
    """List an image's pixels in twos of one level, which then share their multiplication.

    A pixel without a partner gets row `size`, which is zero. Returns the even number of twos.
    """
    waiting, values, rows = words(work), octets(work + 1024), shorts(lists)
    clear(work, 256)  # By level, the place that lacks a partner.
    twos = 0
    for i in range(size):
        level = octets(levels)[i]
        if level and waiting[level]:
            rows[waiting[level]], waiting[level] = i * ROW_STEP, 0
        elif level:
            rows[2 * twos], rows[2 * twos + 1] = i * ROW_STEP, size * ROW_STEP
            waiting[level], values[twos] = 2 * twos + 1, level
            twos += 1
    rows[2 * twos] = rows[2 * twos + 1] = values[twos] = 0
    twos += twos % 2
    for i in range(twos):
        octets(lists + 4 * twos)[i] = values[i]
    return twos


def list_images(
    pixels: int, count: int, size: int, work: int, lists: int, entries: int, steps: int, errors: int
) -> None:
    """Also give each image its step, and the sum of its squared rounding errors in levels.

    `work` has room for 256 words, then a byte per pixel and one more, and again a byte per pixel.
    """
    levels, rng = work + 1024 + size + 1, MODULUS // 3
    for n in range(count):
        image = pixels + n * size
        lit, squares, brightest = 0, 0, 1
        for i in range(size):
            pixel = octets(image)[i] + 0  # Signed, and 64 bits wide.
            lit, squares, brightest = lit + (pixel > 0), squares + pixel**2, max(brightest, pixel)
        # Many pixels are as bright as the brightest, so that one is a level exactly.
        top = np.floor(room(INPUT_LENGTH, lit) * brightest / np.sqrt(max(squares, 1)))
        scale = top / brightest
        _round_to_nearest(image, size, scale, levels)
        squared_error, correlated_error = _errors(image, size, scale, levels, work)
        if correlated_error > MAX_CORRELATED_ERROR * lit:
            rng = _dither(image, size, scale, levels, rng)
            squared_error, _ = _errors(image, size, scale, levels, work)
        floats(steps)[n], floats(errors)[n] = brightest / (255 * top), squared_error
        twos, entry = _pair(levels, size, work, lists), longs(entries + 24 * n)
        entry[0], entry[1], entry[2] = lists, lists + 4 * twos, twos // 2
        lists += 5 * twos
