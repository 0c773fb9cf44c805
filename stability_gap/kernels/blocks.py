"""Memory moves that the float32 and the 16-bit kernel share."""

from typing import Any

import numpy as np
from numba import njit

from stability_gap.kernels.compiler import kernel
from stability_gap.kernels.simd import copy_8, transpose_8x8

Array = np.ndarray[Any, Any]

# Row m lists the set bits of m.
SET_BITS = np.array(
    [([bit for bit in range(8) if mask >> bit & 1] + [0] * 8)[:8] for mask in range(256)], np.int32
)


@njit(inline="always")
def address(array: Array) -> int:
    return np.intp(array.ctypes.data)  # type: ignore[return-value]


@kernel("float32[::1](intp)")
def aligned(words: int) -> Array:
    """Uninitialised float32 memory that starts on a cache line."""
    memory = np.empty(words + 16, np.float32)
    skip = -address(memory) % 64 // 4
    return memory[skip : skip + words]


@kernel("void(float32[:, :], float32[:, :])")
def copy(source: Array, out: Array) -> None:
    """out[:] = source, fast where each is row-major or column-major."""
    if out.strides[1] != 4:
        source, out = source.T, out.T
    rows, columns = source.shape
    done_rows = done_columns = 0
    start, (down, across) = address(source), source.strides
    out_start, out_down = address(out), out.strides[0]
    if out.strides[1] == 4 and across == 4:
        done_rows, done_columns = rows, columns // 8 * 8
        for i in range(rows):
            for j in range(0, done_columns, 8):
                copy_8(start + i * down + 4 * j, out_start + i * out_down + 4 * j)
    elif out.strides[1] == 4 and down == 4:
        done_rows, done_columns = rows // 8 * 8, columns // 8 * 8
        for i in range(0, done_rows, 8):
            for j in range(0, done_columns, 8):
                to = out_start + i * out_down + 4 * j
                transpose_8x8(start + 4 * i + j * across, across, to, out_down)
    for i in range(rows):
        for j in range(done_columns if i < done_rows else 0, columns):
            out[i, j] = source[i, j]
