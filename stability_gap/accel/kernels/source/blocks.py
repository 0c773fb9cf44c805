"""Memory moves that the float32 and the 8-bit kernels share."""

from numba import njit

from stability_gap.accel.kernels.source.memory import words
from stability_gap.accel.kernels.source.simd import copy_8, transpose_8x8

helper = njit(forceinline=True, error_model="numpy", _nrt=False)
summing = njit(forceinline=True, error_model="numpy", _nrt=False, fastmath={"reassoc", "contract"})


@helper
def copy(
    rows: int,
    columns: int,
    source: int,
    down: int,
    across: int,
    out: int,
    to_down: int,
    to_across: int,
) -> None:
    """Copy a matrix of 32-bit words, fast where each is row-major or column-major.

    The strides are in bytes.
    """
    if to_across != 4:
        rows, columns, down, across = columns, rows, across, down
        to_down, to_across = to_across, to_down
    done_rows = done_columns = 0
    if to_across == 4 and across == 4:
        done_rows, done_columns = rows, columns & -8
        for i in range(rows):
            for j in range(0, 4 * done_columns, 32):
                copy_8(source + i * down + j, out + i * to_down + j)
    elif to_across == 4 and down == 4:
        done_rows, done_columns = rows & -8, columns & -8
        for j in range(0, done_columns, 8):
            for i in range(0, done_rows, 8):
                transpose_8x8(
                    source + 4 * i + j * across, across, out + i * to_down + 4 * j, to_down
                )
    for i in range(0 if done_columns < columns else done_rows, rows):
        for j in range(done_columns if i < done_rows else 0, columns):
            words(out + i * to_down + j * to_across)[0] = words(source + i * down + j * across)[0]


@helper
def clear(start: int, count: int) -> None:
    for i in range(count):
        words(start)[i] = 0
