"""See kernels/int8.py.

An image's entry is three longs: where its list's rows and values lie, and its pairs of values.
"""

import numpy as np

from stability_gap.accel.kernels.shapes import (
    BIAS,
    CHUNK,
    CLASSES,
    ENTRIES,
    FACTORS,
    FLOATS,
    GROUPS,
    IMAGE_ERRORS,
    IMAGE_STEPS,
    INPUT_GAIN,
    INPUT_LENGTH,
    INPUTS,
    LABELS,
    LARGEST_BIAS,
    LAYER,
    NARROW,
    NOISE,
    PADDED,
    PANELS,
    ROWS,
    SCALE,
    SET,
    SHIFTS,
    UNITS,
    VECTOR,
    WIDE,
    WIDE_PANELS,
)
from stability_gap.accel.kernels.source.blocks import helper
from stability_gap.accel.kernels.source.quantization import room
from stability_gap.accel.kernels.source.simd import floats, longs, octets, prefetch, shorts
from stability_gap.accel.kernels.source.simd8 import (
    activate,
    add_more_pixels,
    add_more_units,
    add_pixels,
    add_units,
    dot_products,
    list_units,
)

# Float32 rounds too, so an error is at least this share of the summed sizes of its logits.
SIZE_SHARE = np.float32(1e-4)


@helper
def _multiply(layer: int, of_pixels: bool, count: int, entries: int, sums: int) -> None:
    """sums[image, unit] from the lists."""
    rows, outputs, weights = longs(layer)[ROWS], longs(layer)[PADDED], longs(layer)[PANELS]
    panels = longs(layer)[WIDE_PANELS]
    for number in range(panels):
        first, extra = number * WIDE, panels * WIDE + number * NARROW
        wide, narrow = weights + first * rows, weights + (panels * WIDE + number * VECTOR) * rows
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
def _list(row: int, count: int, squares: float, table: int, lists: int, entry: int) -> np.float32:
    """Quantize a row of activations and list those that are left. Returns the new level's worth."""
    scale = np.int64(min(2**15 * room(INPUT_LENGTH, count) / np.sqrt(squares), 2**15 - 1))
    values = lists + 2 * count + 16
    listed = list_units(row, count, scale, table, lists, values)
    shorts(lists)[listed] = octets(values)[listed] = 0
    longs(entry)[0], longs(entry)[1], longs(entry)[2] = lists, values, (listed + 1) // 2
    return np.float32(2**15) / np.float32(scale)


@helper
def _classify(record: int, row: int, count: int, step: float, out: int) -> np.float32:
    """The last layer. Returns the sum of the logits' sizes."""
    last, size = longs(record), np.float32(0)
    scale = step * floats(last[FLOATS])[SCALE]
    for first in range(0, last[PADDED], CLASSES):
        dot_products(row, last[PANELS] + 2 * first * count, count, scale, out + 4 * first)
    for j in range(last[UNITS]):
        floats(out)[j] += floats(last[BIAS])[j]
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
    pixel_gain = floats(longs(layers)[FLOATS])[INPUT_GAIN]
    _sort(sets, set_count, picks, count, order)
    for top in range(0, count, CHUNK):
        images, places = min(CHUNK, count - top), longs(order + 8 * top)
        for n in range(images):
            pick = longs(picks + 16 * places[n])
            source, image = longs(sets + 8 * SET * pick[0]), pick[1]
            steps[n] = floats(source[IMAGE_STEPS])[image]
            squared_error = np.float64(steps[n]) ** 2 * floats(source[IMAGE_ERRORS])[image]
            variances[n] = squared_error * pixel_gain
            for i in range(3):
                longs(entries)[3 * n + i] = longs(source[ENTRIES])[3 * image + i]
        for number in range(hidden):
            layer = longs(layers + 8 * LAYER * number)
            outputs, numbers = layer[PADDED], floats(layer[FLOATS])
            layer_noise = np.float64(numbers[NOISE])
            if number > 0:  # Unlike those of pixels, the errors of activations are not known.
                layer_noise += layer[INPUTS] / 12 * numbers[INPUT_GAIN]
            _multiply(layers + 8 * LAYER * number, number == 0, images, entries, sums)
            for n in range(images):
                variances[n] += np.float64(steps[n]) ** 2 * layer_noise
                step, start = steps[n] * numbers[SCALE], sums + 2 * n * outputs
                bias = numbers[LARGEST_BIAS] / step
                fits = bias < 2**14 - 1
                levels = np.int64(bias + 0.5) if fits else 0
                if not fits:  # Float32 takes this image.
                    variances[n] = np.inf
                squares = activate(start, outputs, layer[FACTORS], layer[SHIFTS], levels, row)
                if number < hidden - 1:
                    place, entry = lists + n * (3 * outputs + 32), entries + 24 * n
                    steps[n] = step * _list(row, outputs, squares, table, place, entry)
                    continue
                out = logits + 4 * places[n] * longs(last)[PADDED]
                size = _classify(last, row, outputs, step, out)
                noise = np.float64(step) ** 2 * squares * floats(longs(last)[FLOATS])[NOISE]
                floats(errors)[places[n]] = np.sqrt(variances[n] + noise) + SIZE_SHARE * size
