"""A float32 matrix product that skips the zeros of its left factor."""

import numpy as np

from stability_gap.accel.kernels.library import SET_BITS, Array, address, aligned, call
from stability_gap.accel.kernels.shapes import FLOAT_DEPTH, WIDTH


def workspace(rows: int, inner: int) -> tuple[Array, Array, Array]:
    """Allocate the panel, sums and lists for a product whose left factor is at most this large."""
    blocks, scratch = -(-inner // FLOAT_DEPTH), aligned((FLOAT_DEPTH + 1 + rows) * WIDTH)
    lists = np.empty(rows * blocks * (FLOAT_DEPTH + 1) + 16, np.int64)
    return scratch, scratch[(FLOAT_DEPTH + 1) * WIDTH :], lists


def sparse_product(left: Array, right: Array, out: Array, bias: Array | None = None) -> None:
    """out[:] = left @ right, or relu(left @ right + bias). A matrix may be a transposed view.

    Each sum runs in the order of its terms, so the result is the same on every CPU served.
    """
    (rows, inner), columns = left.shape, right.shape[1]
    floats = left.dtype == right.dtype == out.dtype == np.float32
    if not floats or not len(right) == inner > 0 or out.shape != (rows, columns):
        raise ValueError("expected float32 matrices of matching shapes")
    if bias is not None and (bias.shape, bias.strides, bias.dtype) != ((columns,), (4,), "f"):
        raise ValueError("expected a contiguous float32 bias with a value per column")
    matrices = np.array([(address(m), *m.strides) for m in (left, right, out)], np.int64)
    given = matrices, rows, inner, columns, 0 if bias is None else bias, SET_BITS
    call("sparse_product", *given, *workspace(rows, inner))
