"""Quantize images, and list their pixels. See kernels/int8.py."""

import numpy as np

from stability_gap.accel.kernels.shapes import INPUT_LENGTH, ROW_STEP
from stability_gap.accel.kernels.source.blocks import clear, helper
from stability_gap.accel.kernels.source.quantization import room
from stability_gap.accel.kernels.source.simd import floats, longs, octets, shorts, words


@helper
def _pair(image: int, size: int, scale: float, work: int, lists: int) -> int:
    """List an image's pixels in twos of one level, which then share their multiplication.

    A pixel without a partner gets row `size`, which is zero. Returns the even number of twos.
    """
    waiting, values, rows = words(work), octets(work + 1024), shorts(lists)
    clear(work, 256)  # By level, the place that lacks a partner.
    twos = 0
    for i in range(size):
        level = np.int64(octets(image)[i] * scale + 0.5)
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
    pixels: int, count: int, size: int, work: int, lists: int, entries: int, steps: int
) -> None:
    """`work` has room for 256 words and then a byte per pixel and one more."""
    for n in range(count):
        image = pixels + n * size
        lit, squares, brightest = 0, 0, 1
        for i in range(size):
            pixel = octets(image)[i] + 0  # Signed, and 64 bits wide.
            lit, squares, brightest = lit + (pixel > 0), squares + pixel**2, max(brightest, pixel)
        # Many pixels are as bright as the brightest, so that one is a level exactly.
        top = np.floor(room(INPUT_LENGTH, lit) * brightest / np.sqrt(max(squares, 1)))
        floats(steps)[n] = brightest / (255 * top)
        twos, entry = _pair(image, size, top / brightest, work, lists), longs(entries + 24 * n)
        entry[0], entry[1], entry[2] = lists, lists + 4 * twos, twos // 2
        lists += 5 * twos
