"""Pick images and move their pixels in one pass, several times as fast as `torch.gather`."""

import numpy as np

from stability_gap.accel.kernels.library import Array, call


def take_moved(pixels: Array, rows: Array, source: Array) -> Array:
    """out[n, i] = pixels[rows[n], source[i]], or 0 where source[i] is -1. Pixels are bytes."""
    pixels = np.ascontiguousarray(pixels, np.uint8)
    rows, source = (np.ascontiguousarray(numbers, np.int64) for numbers in (rows, source))
    images, size = pixels.shape
    out = np.empty((len(rows), len(source)), np.uint8)
    if out.size:
        if rows.min() < 0 or rows.max() >= images or source.min() < -1 or source.max() >= size:
            raise IndexError("no such image or pixel")
        image = np.zeros(1 + size, np.uint8)
        call("take_moved", pixels, size, rows, len(rows), source, len(source), image, out)
    return out
