"""See kernels/product.py."""

import numpy as np

from stability_gap.accel.kernels.shapes import FLOAT_DEPTH as DEPTH
from stability_gap.accel.kernels.shapes import WIDTH
from stability_gap.accel.kernels.source.blocks import clear, copy, helper
from stability_gap.accel.kernels.source.simd import add_rows, floats, list_8, longs, prefetch

ROW = 4 * WIDTH


@helper
def _list_rows(
    left: int, rows: int, inner: int, table: int, strip: int, starts: int, index: int, value: int
) -> None:
    """Block by block and row by row, what is not zero. `left` holds an address and two strides."""
    start, down, across = longs(left)[0], longs(left)[1], longs(left)[2]
    at = lists = longs(starts)[0] = 0
    for first in range(0, inner, DEPTH):
        depth = min(DEPTH, inner - first)
        clear(strip, 16 * DEPTH)
        for top in range(0, rows, 16):
            height = min(16, rows - top)
            source, step = start + top * down + first * across, down
            if across != 4 or depth % 8:
                copy(height, depth, source, down, across, strip, 4 * DEPTH, 4)
                source, step = strip, 4 * DEPTH
            for i in range(height):
                for k in range(0, depth, 8):
                    at += 4 * list_8(source + i * step + 4 * k, k, table, index + at, value + at)
                lists += 1
                longs(starts)[lists] = at


@helper
def _activate(sums: int, rows: int, width: int, bias: int) -> None:
    for i in range(rows):
        row = floats(sums + i * ROW)
        for j in range(width):
            value = row[j] + floats(bias)[j]
            row[j] = np.float32(0) if value < 0 else value  # A NaN stays one.


def sparse_product(
    matrices: int,
    rows: int,
    inner: int,
    columns: int,
    bias: int,
    table: int,
    panel: int,
    sums: int,
    lists: int,
) -> None:
    """`matrices` holds the address and the two strides of each of left, right and out.

    A `bias` that is not 0 is added, and a ReLU follows.
    """
    blocks = (inner + DEPTH - 1) // DEPTH
    index = lists + 8 * (rows * blocks + 1)
    value = index + 4 * (rows * blocks * DEPTH + 8)
    _list_rows(matrices, rows, inner, table, panel, lists, index, value)
    right, out = longs(matrices + 24), longs(matrices + 48)
    zeros = panel + DEPTH * ROW
    clear(panel, (DEPTH + 1) * WIDTH)
    for first in range(0, columns, WIDTH):
        width = min(WIDTH, columns - first)
        for block in range(blocks):
            starts = longs(lists + 8 * block * rows)
            if block and starts[rows] == starts[0]:
                continue
            source = right[0] + block * DEPTH * right[1] + first * right[2]
            copy(
                min(DEPTH, inner - block * DEPTH), width, source, right[1], right[2], panel, ROW, 4
            )
            coming = (
                source + DEPTH * right[1]
                if block < blocks - 1
                else right[0] + (first + WIDTH) * right[2]
            )
            for i in range(rows):
                if i < DEPTH:  # The next block's lines, whichever way they run.
                    for line in range(0, 4 * DEPTH + 64, 64):
                        prefetch(coming + i * max(right[1], right[2]) + line)
                at, end = starts[i], starts[i + 1]
                if end > at or not block:
                    to = sums + i * ROW
                    add_rows(to if block else zeros, to, panel, index + at, value + at, end - at)
        if bias:
            _activate(sums, rows, width, bias + 4 * first)
        copy(rows, width, sums, ROW, 4, out[0] + first * out[2], out[1], out[2])


multiply = helper(sparse_product)  # For other kernels.
