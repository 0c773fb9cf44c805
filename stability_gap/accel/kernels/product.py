"""A float32 matrix product that skips the zeros of its left factor."""

import math
import threading

import numpy as np

from stability_gap.accel.kernels.library import Array, address, aligned, call
from stability_gap.accel.kernels.records import MATRIX, PRODUCT_WORK, Records
from stability_gap.accel.kernels.shapes import DEPTH, LANES, WIDTH, padded


def workspace(rows: int, inner: int) -> Records:
    """Allocate the memory for a product whose left factor is at most this large."""
    listed = rows * padded(inner, DEPTH)
    fields = {
        "panel": aligned(DEPTH * WIDTH),
        "sums": aligned(rows * WIDTH),
        "starts": np.empty(listed // DEPTH + 1, np.int64),
        "offsets": np.empty(listed + LANES, np.int32),
        "values": np.empty(listed + LANES, np.float32),
    }
    return Records(PRODUCT_WORK, fields)


class _KeptWorkspace(threading.local):
    """Each thread keeps one, which grows as needed."""

    rows = size = 0

    def fitting(self, rows: int, inner: int) -> Records:
        if rows > self.rows or rows * padded(inner, DEPTH) > self.size:
            self.size = max(self.size, rows * padded(inner, DEPTH))
            self.rows = max(self.rows, rows)
            self._work = workspace(self.rows, math.ceil(self.size / self.rows))
        return self._work


_kept = _KeptWorkspace()


def sparse_product(left: Array, right: Array, out: Array, bias: Array | None = None) -> None:
    """out[:] = left @ right, or relu(left @ right + bias). A matrix may be a transposed view.

    Each sum runs in the order of its terms, so the result is the same on every CPU served.
    """
    rows, inner = left.shape
    columns = right.shape[1]
    floats = left.dtype == right.dtype == out.dtype == np.float32
    if not floats or not len(right) == inner > 0 or out.shape != (rows, columns):
        raise ValueError("expected float32 matrices of matching shapes")
    if bias is not None and (bias.shape, bias.strides, bias.dtype) != ((columns,), (4,), "f"):
        raise ValueError("expected a contiguous float32 bias with a value per column")
    matrices = np.array([(address(m), *m.strides) for m in (left, right, out)], MATRIX)
    work = _kept.fitting(max(rows, 1), inner).array
    call("sparse_product", matrices, rows, inner, columns, 0 if bias is None else bias, work)
