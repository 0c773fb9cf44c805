"""A perceptron's forward pass in 8 bits. kernels/int8.py calls this kernel, and explains it."""

from typing import Any

import numpy as np

from stability_gap.accel.kernels.shapes import (
    CHUNK,
    CLASSES,
    GROUP,
    INPUT_LENGTH,
    LANES,
    ROW,
    SIZE_SHARE,
    VNNI,
    WIDTH,
)
from stability_gap.accel.kernels.source.blocks import clear, helper, summing
from stability_gap.accel.kernels.source.memory import (
    floats,
    images_at,
    inputs_at,
    layer_at,
    longs,
    network_at,
    octets,
    picks_at,
    prefetch,
    words,
)
from stability_gap.accel.kernels.source.quantization import capacity, fill_panels
from stability_gap.accel.kernels.source.simd import dot_products, list_words, sum_byte_rows

SMALLEST = np.float32(1e-15)  # Outputs below this have no squares in float32.


@helper
def _multiply(network: Any, layer: Any, count: int, should_prefetch: bool) -> None:
    """sums[image, place] from the lists, a panel at a time."""
    listed = network.inputs
    places = layer.places
    groups = (layer.inputs + GROUP - 1) // GROUP
    for first in range(0, places, WIDTH):
        panel = layer.panels + first // WIDTH * groups * ROW
        sums = network.sums + 4 * first
        for n in range(count):
            if should_prefetch and first == 0:
                coming = inputs_at(listed, min(n + 3, count - 1))
                for line in range(0, 320, 64):
                    prefetch(coming.offsets + line)
                    prefetch(coming.values + line)
            inputs = inputs_at(listed, n)
            sum_byte_rows(sums + 4 * n * places, panel, inputs.offsets, inputs.values, inputs.count)


@summing
def _activate(layer: Any, sums: int, step: np.float32, out: int) -> tuple[np.float32, np.float32]:
    """Write a layer's outputs. Returns the largest, and the sum of their squares."""
    steps = floats(layer.steps)
    shifts = floats(layer.shifts)
    largest = np.int32(0)
    squares = np.float32(0)
    for j in range(layer.places):
        value = np.float32(words(sums)[j]) * steps[j] * step + shifts[j]
        value = np.float32(0) if value < 0 else value
        floats(out)[j] = value
        largest = max(largest, np.float32(value).view(np.int32))
        squares += value * value
    return np.int32(largest).view(np.float32), squares


@helper
def _list_outputs(
    network: Any, layer: Any, n: int, largest: np.float32, squares: np.float32
) -> None:
    """Quantize a layer's outputs, and make them image n's inputs to the next."""
    inputs = inputs_at(network.inputs, n)
    places = layer.places
    step = max(largest, SMALLEST) / np.float32(255)
    if not VNNI:
        step = max(step, np.sqrt(squares) / np.float32(capacity(INPUT_LENGTH, layer.units)))
    outputs = floats(network.outputs)
    levels = octets(network.levels)
    scale = np.float32(1) / step
    for j in range(places):
        levels[j] = np.int32(outputs[j] * scale + np.float32(0.5))
    clear(network.levels + places, LANES)
    size = 4 * (places // GROUP + LANES)
    inputs.offsets = network.lists + 2 * n * size
    inputs.values = inputs.offsets + size
    groups = (layer.units + GROUP - 1) // GROUP
    inputs.count = list_words(network.levels, groups, inputs.offsets, inputs.values)
    # Unlike those of pixels, the errors of activations are not measured.
    inputs.step = step
    inputs.squares = squares
    inputs.error = layer.units * step**2 / 12


@helper
def _classify(last: Any, outputs: int, count: int, out: int) -> np.float32:
    """The last layer, in float32. Returns the sum of the logits' sizes."""
    for first in range(0, last.places, CLASSES):
        dot_products(outputs, last.panels + 4 * first * count, count, out + 4 * first)
    size = np.float32(0)
    for j in range(last.units):
        floats(out)[j] += floats(last.bias)[j]
        size += abs(floats(out)[j])
    return size


@helper
def _run_chunk(network: Any, picked: int, count: int, logits: int, errors: int) -> None:
    """Take `network.inputs` through all layers. `picked` says which picks they are."""
    variances = floats(network.variances)
    last = layer_at(network.layers, network.hidden)
    clear(network.variances, count)
    for number in range(network.hidden):
        layer = layer_at(network.layers, number)
        _multiply(network, layer, count, number == 0)
        for n in range(count):
            inputs = inputs_at(network.inputs, n)
            sums = network.sums + 4 * n * layer.places
            variances[n] += inputs.squares * layer.noise + inputs.error * layer.mean_gain
            largest, squares = _activate(layer, sums, inputs.step, network.outputs)
            if number < network.hidden - 1:
                if 0 < largest < SMALLEST:  # Float32 takes this image.
                    variances[n] = np.inf
                _list_outputs(network, layer, n, largest, squares)
            else:
                pick = longs(picked)[n]
                out = logits + 4 * pick * last.places
                size = _classify(last, network.outputs, layer.places, out)
                floats(errors)[pick] = np.sqrt(variances[n]) + np.float32(SIZE_SHARE) * size


def approximate(record: int, picks_record: int, logits: int, errors: int) -> None:
    network = network_at(record, 0)
    picks = picks_at(picks_record, 0)
    starts = longs(picks.starts)
    number = 0
    while starts[number] < picks.count:
        images = images_at(picks.sets, number)
        stop = starts[number + 1]
        fill_panels(layer_at(network.layers, 0), images.order)
        for top in range(starts[number], stop, CHUNK):
            picked = picks.sequence + 8 * top
            count = min(CHUNK, stop - top)
            for n in range(count):
                given = inputs_at(images.inputs, longs(picks.rows)[longs(picked)[n]])
                inputs = inputs_at(network.inputs, n)
                inputs.offsets = given.offsets
                inputs.values = given.values
                inputs.count = given.count
                inputs.step = given.step
                inputs.squares = given.squares
                inputs.error = given.error
            _run_chunk(network, picked, count, logits, errors)
        number += 1
