"""Quantize weights to bytes. See kernels/int8.py."""

import numpy as np

from stability_gap.accel.kernels.shapes import (
    BIAS,
    CLASSES,
    FACTORS,
    FLOATS,
    GAINS,
    INPUT_GAIN,
    INPUT_LENGTH,
    INPUTS,
    LARGEST_BIAS,
    LAYER,
    MAX_INPUTS,
    NARROW,
    NOISE,
    PADDED,
    PANELS,
    ROWS,
    SCALE,
    SHIFTS,
    UNITS,
    VECTOR,
    WEIGHT,
    WEIGHT_LENGTH,
    WIDE,
    WIDE_PANELS,
)
from stability_gap.accel.kernels.source.blocks import clear, copy, helper, summing
from stability_gap.accel.kernels.source.simd import floats, longs, shorts, words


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


@summing
def _size(row: int, count: int, gain: int) -> np.float32:
    """The sum of the weights' sizes. Adds their squares to `gain`."""
    total = np.float32(0)
    for i in range(count):
        total += abs(floats(row)[i])
        floats(gain)[i] += floats(row)[i] * floats(row)[i]
    return total


@helper
def _pack_hidden(record: int, limit: int, gains: int, work: int, steps: int) -> None:
    """Quantize to at most ±`limit`, into the wide panels and then the narrow ones."""
    layer = longs(record)
    inputs, units, wide = layer[INPUTS], layer[UNITS], layer[WIDE_PANELS] * WIDE
    length, first = room(WEIGHT_LENGTH, inputs), 0
    while first < units:
        clear(work, VECTOR // 4 * inputs)
        count = VECTOR if first < wide else NARROW
        for j in range(min(count, units - first)):
            row, gain = layer[WEIGHT] + 4 * (first + j) * inputs, floats(gains)[first + j]
            longer, largest = _survey(row, inputs, gain, layer[GAINS])
            step = floats(steps)[first + j] = max(longer / length, largest / np.float32(limit))
            # Four units share a word, so that words can be transposed.
            byte = j if first < wide else j + j // 8 * 8
            fours, shift = words(work + byte // 4 * 4 * inputs), np.int32(8 * (j % 4))
            scale = inverse(step)
            for i in range(inputs):
                fours[i] |= np.int32(np.int32(np.rint(floats(row)[i] * scale)) & 255) << shift
        if first < wide:
            place, width = (first - first % WIDE) * layer[ROWS] + first % WIDE, WIDE
        else:
            place, width = (wide + (first - wide) // NARROW * VECTOR) * layer[ROWS], VECTOR
        copy(inputs, VECTOR // 4, work, 4, 4 * inputs, layer[PANELS] + place, width, 4)
        first += count


@helper
def _scale_hidden(record: int, gains: int, steps: int) -> None:
    """Bring all units to one scale, at which their sums take half of 16 bits and the bias half."""
    layer, scale, largest, noise = longs(record), np.float32(0), np.float32(0), 0.0
    bias, numbers = floats(layer[BIAS]), floats(layer[FLOATS])
    for j in range(layer[UNITS]):
        scale, largest = max(scale, 2 * floats(steps)[j]), max(largest, abs(bias[j]))
    for j in range(layer[UNITS]):
        step = np.float64(floats(steps)[j])
        shorts(layer[FACTORS])[j] = np.int32(np.rint(2**15 * step * inverse(scale)))
        shorts(layer[SHIFTS])[j] = np.int32(np.rint((2**15 - 1) * bias[j] * inverse(largest)))
        # Rounded: the unit's weights, and four numbers on the way to its output. A bias that is
        # not finite spoils the sum.
        spread = (INPUT_LENGTH * step) ** 2 + 4 * np.float64(scale) ** 2 + 0 * bias[j]
        noise += spread * floats(gains)[j]
    gain = 0.0
    for i in range(layer[INPUTS]):
        gain += floats(layer[GAINS])[i]
    numbers[INPUT_GAIN] = gain / layer[INPUTS]
    # Each number is off by a uniform share of its step.
    numbers[SCALE], numbers[LARGEST_BIAS], numbers[NOISE] = scale, largest, noise / 12


@helper
def _pack_last(record: int, padded_inputs: int) -> None:
    """The sizes of a class's weights add up to under 2**15, so its sum fits into 32 bits."""
    layer, most = longs(record), np.float32(0)
    for j in range(layer[UNITS]):
        most = max(most, _size(layer[WEIGHT] + 4 * j * layer[INPUTS], layer[INPUTS], layer[GAINS]))
    step, numbers = most / np.float32(2**15 - MAX_INPUTS), floats(layer[FLOATS])
    numbers[SCALE], numbers[NOISE], scale = step, 2 * step**2 / 12, inverse(step)
    for j in range(layer[UNITS]):
        row = floats(layer[WEIGHT] + 4 * j * layer[INPUTS])
        out = shorts(layer[PANELS] + 2 * ((j - j % CLASSES) * padded_inputs + 16 * (j % CLASSES)))
        for i in range(layer[INPUTS]):
            out[(i & -16) * CLASSES + (i & 15)] = np.int32(np.rint(row[i] * scale))


def pack_weights(layers: int, hidden: int, work: int, steps: int) -> None:
    """The padding comes zeroed. `work` has a vector per input, and `steps` a float per unit."""
    for number in range(hidden, -1, -1):
        record = layers + 8 * LAYER * number
        layer = longs(record)
        clear(layer[GAINS], layer[INPUTS])
        if number == hidden:
            _pack_last(record, layer[PADDED - LAYER])
        else:  # Two pixels' weights are added in 8 bits.
            _pack_hidden(record, 127 if number else 63, layer[GAINS + LAYER], work, steps)
            _scale_hidden(record, layer[GAINS + LAYER], steps)
