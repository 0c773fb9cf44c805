"""Quantize weights to bytes. See kernels/int8.py."""

from typing import Any

import numpy as np

from stability_gap.accel.kernels import shapes
from stability_gap.accel.kernels.shapes import GROUP, ROW, VNNI, WEIGHT_LENGTH, WIDTH
from stability_gap.accel.kernels.source.blocks import clear, copy, helper, summing
from stability_gap.accel.kernels.source.memory import floats, layer_at, network_at, octets, words

capacity = helper(shapes.capacity)


@summing
def _survey(row: int, count: int, factor: np.float32, gains: int) -> tuple[np.float32, np.float32]:
    """The length of the positive or the negative weights, whichever is longer, and the largest.

    Adds factor · weight² to `gains`.
    """
    above = np.float32(0)
    below = np.float32(0)
    largest = np.int32(0)
    for i in range(count):
        weight = floats(row)[i]
        square = weight * weight
        if not VNNI:
            above += square if weight > 0 else np.float32(0)
            below += np.float32(0) if weight > 0 else square
        largest = max(largest, np.int32(words(row)[i] & 0x7FFFFFFF))
        floats(gains)[i] += factor * square
    return np.sqrt(max(above, below)), np.int32(largest).view(np.float32)


@helper
def _quantize_hidden(layer: Any, unit_gains: int, transposed: int) -> None:
    inputs = layer.inputs
    noise = 0.0
    length = np.float32(capacity(WEIGHT_LENGTH, inputs))
    clear(transposed, layer.places // 4 * inputs)
    for place in range(layer.places):
        unit = words(layer.order)[place]
        if unit >= layer.units:
            floats(layer.steps)[place] = floats(layer.shifts)[place] = 0
            continue
        row = layer.weight + 4 * unit * inputs
        gain = floats(unit_gains)[unit]
        longer, largest = _survey(row, inputs, gain, layer.gains)
        step = max(longer / length, largest / np.float32(127))
        bias = floats(layer.bias)[unit]
        floats(layer.steps)[place] = step
        floats(layer.shifts)[place] = bias
        # A weight is off by a uniform share of its step. A bias that is not finite spoils the sum.
        noise += np.float64(step) ** 2 / 12 * gain + 0 * bias
        scale = np.float32(1 / step if step > 1e-30 else 0)  # What is too small becomes zero.
        # Four units share a word, so that words can be transposed.
        fours = words(transposed + place // 4 * 4 * inputs)
        shift = np.int32(8 * (place % 4))
        for i in range(inputs):
            fours[i] |= np.int32(np.int32(np.rint(floats(row)[i] * scale)) & 255) << shift
    copy(inputs, layer.places // 4, transposed, 4, 4 * inputs, layer.levels, layer.places, 4)
    total = 0.0
    for i in range(inputs):
        total += floats(layer.gains)[i]
    layer.noise = noise
    layer.mean_gain = total / inputs


@helper
def fill_panels(layer: Any, order: int) -> None:
    """Lay out a layer's levels for inputs that come in this order."""
    groups = (layer.inputs + GROUP - 1) // GROUP
    places = layer.places
    for group in range(groups):
        members = words(order + 4 * GROUP * group)
        for first in range(0, places, WIDTH):
            levels = layer.levels + first
            a = octets(levels + members[0] * places)
            b = octets(levels + members[1] * places)
            c = octets(levels + members[2] * places)
            d = octets(levels + members[3] * places)
            row = words(layer.panels + (first // WIDTH * groups + group) * ROW)
            for j in range(WIDTH):
                row[j] = a[j] | b[j] << 8 | c[j] << 16 | d[j] << 24


@helper
def _copy_last(layer: Any, stride: int) -> None:
    inputs = layer.inputs
    copy(layer.units, inputs, layer.weight, 4 * inputs, 4, layer.panels, 4 * stride, 4)
    for unit in range(layer.units):
        _survey(layer.weight + 4 * unit * inputs, inputs, np.float32(1), layer.gains)


def quantize(record: int) -> None:
    """From the last layer to the first, since each one's gains follow from the next one's."""
    network = network_at(record, 0)
    layers = network.layers
    hidden = network.hidden
    for number in range(hidden, -1, -1):
        layer = layer_at(layers, number)
        clear(layer.gains, layer.inputs)
        if number == hidden:
            _copy_last(layer, layer_at(layers, number - 1).places)
            continue
        _quantize_hidden(layer, layer_at(layers, number + 1).gains, network.transposed)
        if number > 0:  # The first layer's order is that of each set of images.
            fill_panels(layer, layer_at(layers, number - 1).order)
