"""Round weights and images to bytes. See kernels/int8.py."""

import numpy as np

from stability_gap.kernels.shapes import (
    BIAS,
    CLASSES,
    GAINS,
    INPUT_LENGTH,
    INPUTS,
    LAYER,
    NARROW,
    NOISE,
    PADDED,
    PANELS,
    ROW_STEP,
    ROWS,
    SHIFTS,
    STEPS,
    UNITS,
    WEIGHT,
    WEIGHT_LENGTH,
    WIDE,
    WIDE_PANELS,
)
from stability_gap.kernels.source.blocks import clear, copy, helper, summing
from stability_gap.kernels.source.simd import floats, longs, octets, shorts, words


@helper
def room(length: int, count: int) -> np.float32:
    """How long `count` numbers may be, so that rounding each leaves them under `length`."""
    return np.float32(length - 0.01 - np.sqrt(np.float32(count)) / 2)


@helper
def inverse(step: np.float32) -> np.float32:
    """The scale for rounding to multiples of `step`. What is too small for one becomes zero."""
    return np.float32(1 / step if step > 1e-30 else 0)


@summing
def _survey(row: int, count: int, factor: np.float32, gain: int) -> tuple[np.float32, np.float32]:
    """The length of the positive or the negative weights, whichever is longer, and the largest.

    Adds factor · weight² to `gain`.
    """
    above, below, largest = np.float32(0), np.float32(0), np.int32(0)
    for i in range(count):
        weight = floats(row)[i]
        square = weight * weight
        above += square if weight > 0 else np.float32(0)
        below += np.float32(0) if weight > 0 else square
        largest = max(largest, np.int32(words(row)[i] & 0x7FFFFFFF))
        floats(gain)[i] += factor * square
    return np.sqrt(max(above, below)), np.int32(largest).view(np.float32)


@helper
def _pack_hidden(record: int, limit: int, gains: int, work: int) -> None:
    """Round to at most ±`limit`, into the wide panels and then the narrow ones."""
    layer = longs(record)
    inputs, units, steps = layer[INPUTS], layer[UNITS], floats(layer[STEPS])
    length, noise = room(WEIGHT_LENGTH, inputs), 0.0
    for first in range(0, units, NARROW):
        clear(work, NARROW // 4 * inputs)
        for j in range(min(NARROW, units - first)):
            row, gain = layer[WEIGHT] + 4 * (first + j) * inputs, floats(gains)[first + j]
            longer, largest = _survey(row, inputs, gain, layer[GAINS])
            step = steps[first + j] = max(longer / length, largest / np.float32(limit))
            noise += (INPUT_LENGTH * np.float64(step)) ** 2 * gain
            # Four units share a word, so that words can be transposed.
            fours, shift = words(work + j // 4 * 4 * inputs), np.int32(8 * (j % 4))
            scale = inverse(step)
            for i in range(inputs):
                fours[i] |= np.int32(np.int32(np.rint(floats(row)[i] * scale)) & 255) << shift
        width = WIDE if first < layer[WIDE_PANELS] * WIDE else NARROW
        out = layer[PANELS] + (first - first % width) * layer[ROWS] + first % width
        copy(inputs, NARROW // 4, work, 4, 4 * inputs, out, width, 4)
    for i in range(inputs):
        noise += floats(layer[GAINS])[i]
    # Each weight and each input is off by a uniform share of its step.
    floats(layer[NOISE])[0] = noise / 12


@helper
def _pack_last(record: int, padded_inputs: int) -> None:
    layer = longs(record)
    for j in range(layer[UNITS]):
        row = floats(layer[WEIGHT] + 4 * j * layer[INPUTS])
        out = floats(layer[PANELS] + 4 * ((j - j % CLASSES) * padded_inputs + 8 * (j % CLASSES)))
        for i in range(layer[INPUTS]):
            out[(i - i % 8) * CLASSES + i % 8] = row[i]
            floats(layer[GAINS])[i] += row[i] * row[i]


def pack_weights(layers: int, hidden: int, work: int) -> None:
    """The padding comes zeroed. `work` has room for `NARROW` bytes per input."""
    for number in range(hidden, -1, -1):
        record = layers + 8 * LAYER * number
        layer = longs(record)
        clear(layer[GAINS], layer[INPUTS])
        for j in range(layer[UNITS]):
            floats(layer[SHIFTS])[j] = floats(layer[BIAS])[j]
        if number == hidden:
            _pack_last(record, layer[PADDED - LAYER])
        else:  # Two pixels' weights are added in 8 bits.
            _pack_hidden(record, 127 if number else 63, layer[GAINS + LAYER], work)


@helper
def _pair(image: int, size: int, scale: float, work: int, lists: int) -> int:
    """List an image's pixels in twos of one level, which then share their multiplication.

    A pixel without a partner gets row `size`, which is zero. Returns the even number of twos.
    """
    waiting, values, rows = words(work), octets(work + 1024), shorts(lists)
    clear(work, 256)  # By level, the place that lacks a partner.
    twos = 0
    for i in range(size):
        level = np.int64(octets(image)[i] * scale + 0.5)
        if level and waiting[level]:
            rows[waiting[level]], waiting[level] = i * ROW_STEP, 0
        elif level:
            rows[2 * twos], rows[2 * twos + 1] = i * ROW_STEP, size * ROW_STEP
            waiting[level], values[twos] = 2 * twos + 1, level
            twos += 1
    rows[2 * twos] = rows[2 * twos + 1] = values[twos] = 0
    twos += twos % 2
    for i in range(twos):
        octets(lists + 4 * twos)[i] = values[i]
    return twos


def list_images(
    pixels: int, count: int, size: int, work: int, lists: int, entries: int, steps: int
) -> None:
    """`work` has room for 256 words and then a byte per pixel and one more."""
    for n in range(count):
        image = pixels + n * size
        lit, squares, brightest = 0, 0, 1
        for i in range(size):
            pixel = octets(image)[i] + 0  # Signed, and 64 bits wide.
            lit, squares, brightest = lit + (pixel > 0), squares + pixel**2, max(brightest, pixel)
        # Many pixels are as bright as the brightest, so that one is a level exactly.
        top = np.floor(room(INPUT_LENGTH, lit) * brightest / np.sqrt(max(squares, 1)))
        floats(steps)[n] = brightest / (255 * top)
        twos, entry = _pair(image, size, top / brightest, work, lists), longs(entries + 24 * n)
        entry[0], entry[1], entry[2] = lists, lists + 4 * twos, twos // 2
        lists += 5 * twos
