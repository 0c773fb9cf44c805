"""A float32 matrix product that skips the zeros of its left factor."""

import numpy as np

from stability_gap.kernels.blocks import SET_BITS, Array, address, aligned, copy
from stability_gap.kernels.compiler import kernel
from stability_gap.kernels.simd import add_80_floats, keep, list_8

WIDTH = 80  # Columns of the right factor that fit into the registers.
DEPTH = 88  # Rows of such a panel that fit into a first-level cache of 32 kB.


@kernel("void(float32[:, :], float32[:, :], float32[:, :])")
def sparse_product(left: Array, right: Array, out: Array) -> None:
    """out[:] = left @ right. Any of the three may be a transposed view.

    Each sum runs in the order of its terms, so the result is the same on every CPU served.
    """
    rows, inner = left.shape
    columns = right.shape[1]
    blocks = (inner + DEPTH - 1) // DEPTH
    index = np.empty(rows * blocks * DEPTH + 8, np.int32)
    value = np.empty(rows * blocks * DEPTH + 8, np.float32)
    starts = np.zeros(rows * blocks + 1, np.intp)
    strip = aligned(16 * DEPTH).reshape(16, DEPTH)
    for block in range(blocks):
        depth = min(DEPTH, inner - block * DEPTH)
        strip[:] = 0
        for top in range(0, rows, 16):
            height = min(16, rows - top)
            source = left[top : top + height, block * DEPTH : block * DEPTH + depth]
            copy(source, strip[:height, :depth])
            for i in range(height):
                at = starts[block * rows + top + i]
                for k in range(0, DEPTH, 8):
                    words = address(strip) + 4 * (i * DEPTH + k)
                    at += list_8(
                        words,
                        k,
                        address(SET_BITS),
                        address(index) + 4 * at,
                        address(value) + 4 * at,
                    )
                starts[block * rows + top + i + 1] = at

    panel = aligned(DEPTH * WIDTH).reshape(DEPTH, WIDTH)
    sums = aligned(rows * WIDTH).reshape(rows, WIDTH)
    panel[:] = 0
    for first in range(0, columns, WIDTH):
        width = min(WIDTH, columns - first)
        sums[:] = 0
        for block in range(blocks):
            depth = min(DEPTH, inner - block * DEPTH)
            source = right[block * DEPTH : block * DEPTH + depth, first : first + width]
            copy(source, panel[:depth, :width])
            for i in range(rows):
                at, end = starts[block * rows + i], starts[block * rows + i + 1]
                if end > at:
                    add_80_floats(
                        address(sums) + 4 * i * WIDTH,
                        address(panel),
                        address(index) + 4 * at,
                        address(value) + 4 * at,
                        end - at,
                    )
        copy(sums[:, :width], out[:, first : first + width])
    keep((index, value, strip, panel))
