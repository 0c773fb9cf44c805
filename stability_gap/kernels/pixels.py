"""Pick images and move their pixels in one pass, several times as fast as `torch.gather`."""

import numpy as np

from stability_gap.kernels.blocks import Array
from stability_gap.kernels.compiler import kernel


@kernel("(uint8[:, ::1], int64[::1], int64[::1])")
def take_moved(pixels: Array, rows: Array, source: Array) -> Array:
    """out[n, i] = pixels[rows[n], source[i]], or 0 where source[i] is -1."""
    images, size = pixels.shape
    places = np.empty(len(source), np.uint32)
    for i in range(len(source)):
        if not -1 <= source[i] < size:
            raise IndexError("no such pixel")
        places[i] = source[i] + 1
    image, out = np.zeros(1 + size, np.uint8), np.empty((len(rows), len(source)), np.uint8)
    for n in range(len(rows)):
        if not 0 <= rows[n] < images:
            raise IndexError("no such image")
        row = np.uintp(rows[n])
        for i in range(size):
            image[1 + i] = pixels[row, i]
        for i in range(len(places)):
            out[n, i] = image[places[i]]
    return out
