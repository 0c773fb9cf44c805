"""See kernels/int8.py.

An image's entry is three longs: where its list's rows and values lie, and its pairs of values.
"""

import numpy as np

from stability_gap.kernels.shapes import (
    CHUNK,
    CLASSES,
    ENTRIES,
    GROUPS,
    IMAGE_STEPS,
    INPUT_LENGTH,
    LABELS,
    LAYER,
    NARROW,
    NOISE,
    PADDED,
    PANELS,
    ROWS,
    SET,
    SHIFTS,
    STEPS,
    WIDE,
    WIDE_PANELS,
)
from stability_gap.kernels.source.blocks import helper, summing
from stability_gap.kernels.source.rounding import inverse, room
from stability_gap.kernels.source.simd import dot_products, floats, longs, octets, prefetch, shorts
from stability_gap.kernels.source.simd8 import (
    add_more_pixels,
    add_more_units,
    add_pixels,
    add_units,
    list_8_bytes,
    rescale_8,
    round_32,
)

# Float32 rounds too, so an error is at least this share of the summed sizes of its logits.
SIZE_SHARE = np.float32(1e-4)


@summing
def _length(row: int, count: int) -> np.float32:
    squares = np.float32(0)
    for i in range(count):
        squares += floats(row)[i] * floats(row)[i]
    return np.sqrt(squares)


@helper
def _multiply(layer: int, of_pixels: bool, count: int, entries: int, sums: int) -> None:
    """sums[image, unit] from the lists."""
    rows, outputs, weights = longs(layer)[ROWS], longs(layer)[PADDED], longs(layer)[PANELS]
    panels = longs(layer)[WIDE_PANELS]
    for number in range(panels):
        first, extra = number * WIDE, panels * WIDE + number * NARROW
        wide, narrow = weights + first * rows, weights + extra * rows
        for n in range(count):
            entry, out = entries + 24 * n, sums + 2 * n * outputs
            if of_pixels and number == 0:
                for line in range(0, 512, 64):
                    prefetch(longs(entry + 48)[0] + line)
            if of_pixels and extra < outputs:
                add_more_pixels(entry, wide, out + 2 * first, narrow, out + 2 * extra)
            elif of_pixels:
                add_pixels(entry, wide, out + 2 * first, 0, 0)
            elif extra < outputs:
                add_more_units(entry, wide, out + 2 * first, narrow, out + 2 * extra)
            else:
                add_units(entry, wide, out + 2 * first, 0, 0)


@helper
def _list_units(row: int, count: int, table: int, lists: int, entry: int) -> np.float32:
    """Round a row of activations and list those that are left. Returns what one level is worth."""
    step = _length(row, count) / room(INPUT_LENGTH, count)
    scale, values, listed = inverse(step), lists + 2 * count + 16, 0
    for first in range(0, count, 32):
        lit = round_32(row + 4 * first, scale, row + first)
        for i in range(0, 32, 8):
            index, value = lists + 2 * listed, values + listed
            listed += list_8_bytes(row + first + i, lit >> i & 255, first + i, table, index, value)
    shorts(lists)[listed] = octets(values)[listed] = 0
    longs(entry)[0], longs(entry)[1], longs(entry)[2] = lists, values, (listed + 1) // 2
    return step


@helper
def classify(last: int, row: int, count: int, out: int) -> np.float32:
    """The last layer, in float32. Returns the sum of the logits' sizes."""
    classes, size = longs(last)[PADDED], np.float32(0)
    for first in range(0, classes, CLASSES):
        dot_products(row, longs(last)[PANELS] + 4 * first * count, count, out + 4 * first)
    for j in range(classes):
        floats(out)[j] += floats(longs(last)[SHIFTS])[j]
        size += abs(floats(out)[j])
    return size


@helper
def _group(sets: int, picks: int, n: int) -> int:
    task, image = longs(picks)[2 * n], longs(picks)[2 * n + 1]
    return GROUPS * task + longs(longs(sets)[SET * task + LABELS])[image] % GROUPS


@helper
def _sort(sets: int, set_count: int, picks: int, count: int, order: int) -> None:
    """By set and label, which makes the whole about 5% faster. The counts go behind `order`."""
    starts = longs(order + 8 * count)
    for group in range(GROUPS * set_count + 1):
        starts[group] = 0
    for n in range(count):
        starts[_group(sets, picks, n) + 1] += 1
    for group in range(GROUPS * set_count):
        starts[group + 1] += starts[group]
    for n in range(count):
        group = _group(sets, picks, n)
        longs(order)[starts[group]] = n
        starts[group] += 1


def network(
    layers: int,
    hidden: int,
    sets: int,
    set_count: int,
    picks: int,
    count: int,
    table: int,
    work: int,
    order: int,
    logits: int,
    errors: int,
) -> None:
    """Each pick is two longs: a set, and an image of it."""
    sums, lists, entries = longs(work)[0], longs(work)[1], longs(work)[2]
    steps, variances, row = floats(longs(work)[3]), floats(longs(work)[4]), longs(work)[5]
    last = layers + 8 * LAYER * hidden
    _sort(sets, set_count, picks, count, order)
    for top in range(0, count, CHUNK):
        images, places = min(CHUNK, count - top), longs(order + 8 * top)
        for n in range(images):
            pick = longs(picks + 16 * places[n])
            source, image = longs(sets + 8 * SET * pick[0]), pick[1]
            steps[n], variances[n] = floats(source[IMAGE_STEPS])[image], 0
            for i in range(3):
                longs(entries)[3 * n + i] = longs(source[ENTRIES])[3 * image + i]
        for number in range(hidden):
            layer = longs(layers + 8 * LAYER * number)
            outputs, factors, bias = layer[PADDED], layer[STEPS], layer[SHIFTS]
            _multiply(layers + 8 * LAYER * number, number == 0, images, entries, sums)
            for n in range(images):
                step, start = steps[n], sums + 2 * n * outputs
                variances[n] += np.float64(step) ** 2 * floats(layer[NOISE])[0]
                for i in range(outputs // 8):
                    rescale_8(start + 16 * i, step, factors + 32 * i, bias + 32 * i, row + 32 * i)
                if number < hidden - 1:
                    place = lists + n * (3 * outputs + 32)
                    steps[n] = _list_units(row, outputs, table, place, entries + 24 * n)
                else:
                    size = classify(
                        last, row, outputs, logits + 4 * places[n] * longs(last)[PADDED]
                    )
                    floats(errors)[places[n]] = np.sqrt(variances[n]) + SIZE_SHARE * size
