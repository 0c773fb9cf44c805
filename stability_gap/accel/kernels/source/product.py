"""A float32 product that skips its left factor's zeros. kernels/product.py calls this kernel."""

from typing import Any

import numpy as np

from stability_gap.accel.kernels.shapes import DEPTH, LANES, ROW, WIDTH
from stability_gap.accel.kernels.source.blocks import clear, copy, helper
from stability_gap.accel.kernels.source.memory import (
    floats,
    longs,
    matrix_at,
    prefetch,
    product_work_at,
)
from stability_gap.accel.kernels.source.simd import add_float_rows, list_words

STRIP = 16  # Rows that are copied at a time, where they cannot be listed in place.


@helper
def _list_rows(left: Any, rows: int, inner: int, work: Any) -> None:
    """List the left factor's entries that are not zero, block by block and row by row."""
    strip = work.panel
    offsets = work.offsets
    values = work.values
    starts = longs(work.starts)
    listed = lists = starts[0] = 0
    for first in range(0, inner, DEPTH):
        depth = min(DEPTH, inner - first)
        clear(strip, STRIP * DEPTH)
        for top in range(0, rows, STRIP):
            height = min(STRIP, rows - top)
            source = left.start + top * left.down + first * left.across
            step = left.down
            if left.across != 4 or depth % LANES:
                copy(height, depth, source, left.down, left.across, strip, 4 * DEPTH, 4)
                source = strip
                step = 4 * DEPTH
            for i in range(height):
                end = 4 * listed
                listed += list_words(source + i * step, depth, offsets + end, values + end)
                lists += 1
                starts[lists] = listed


@helper
def _add_block(work: Any, block: int, rows: int, coming: int, stride: int) -> None:
    """Multiply a block's lists by the panel. Meanwhile, fetch the lines of the `coming` one."""
    starts = longs(work.starts + 8 * block * rows)
    panel = work.panel
    sums = work.sums
    offsets = work.offsets
    values = work.values
    for i in range(rows):
        if i < DEPTH:
            for line in range(0, ROW + 64, 64):
                prefetch(coming + i * stride + line)
        at = 4 * starts[i]
        count = starts[i + 1] - starts[i]
        if count:
            add_float_rows(sums + i * ROW, panel, offsets + at, values + at, count)


@helper
def _activate(sums: int, rows: int, width: int, bias: int) -> None:
    for i in range(rows):
        row = floats(sums + i * ROW)
        for j in range(width):
            value = row[j] + floats(bias)[j]
            row[j] = np.float32(0) if value < 0 else value  # A NaN stays one.


def sparse_product(
    matrices: int, rows: int, inner: int, columns: int, bias: int, memory: int
) -> None:
    """`matrices` are left, right and out. A `bias` that is not 0 is added, and a ReLU follows."""
    right = matrix_at(matrices, 1)
    out = matrix_at(matrices, 2)
    work = product_work_at(memory, 0)
    blocks = (inner + DEPTH - 1) // DEPTH
    starts = longs(work.starts)
    _list_rows(matrix_at(matrices, 0), rows, inner, work)
    clear(work.panel, DEPTH * WIDTH)
    for first in range(0, columns, WIDTH):
        width = min(WIDTH, columns - first)
        clear(work.sums, rows * WIDTH)
        for block in range(blocks):
            if starts[block * rows] == starts[(block + 1) * rows]:
                continue
            source = right.start + block * DEPTH * right.down + first * right.across
            depth = min(DEPTH, inner - block * DEPTH)
            copy(depth, width, source, right.down, right.across, work.panel, ROW, 4)
            coming = source + DEPTH * right.down
            if block == blocks - 1:
                coming = right.start + (first + WIDTH) * right.across
            _add_block(work, block, rows, coming, max(right.down, right.across))
        if bias:
            _activate(work.sums, rows, width, bias + 4 * first)
        copy(rows, width, work.sums, ROW, 4, out.start + first * out.across, out.down, out.across)


multiply = helper(sparse_product)  # For other kernels.
