"""Turn approximate logits into classes, recomputing the close images. See kernels/int8.py."""

from typing import Any

import numpy as np

from stability_gap.accel.kernels.shapes import AUDITED, CLOSE, FEWEST, HEADROOM, SHARE, TIE
from stability_gap.accel.kernels.source.blocks import helper, summing
from stability_gap.accel.kernels.source.memory import (
    floats,
    images_at,
    layer_at,
    longs,
    matrix_at,
    network_at,
    octets,
    picks_at,
    prefetch,
)
from stability_gap.accel.kernels.source.product import multiply


@helper
def _margin(logits: int, classes: int, barred: int) -> tuple[int, np.float32]:
    """The top class after adding `barred`, and its margin. That is NaN unless all are finite."""
    best = second = np.float32(-np.inf)
    top = 0
    broken = np.float32(0)
    for j in range(classes):
        logit = floats(logits)[j]
        score = logit + floats(barred)[j]
        top = j if score > best else top
        second = max(second, min(best, score))
        best = max(best, score)
        broken += logit - logit
    return top, best - second + broken


@helper
def _spread(first: int, second: int, classes: int) -> np.float32:
    """The most that two sets of logits disagree on the difference of two classes."""
    low = np.float32(np.inf)
    high = np.float32(-np.inf)
    broken = np.float32(0)
    for j in range(classes):
        error = floats(first)[j] - floats(second)[j]
        low = min(low, error)
        high = max(high, error)
        broken = broken + error - error
    return high - low + broken


@helper
def _first_threshold(margins: int, count: int, wanted: float) -> float:
    """By bisection, a margin that about `wanted` images do not exceed."""
    low, high = 2.0**-12, 2.0**12
    for _ in range(10):
        middle = np.float32(np.sqrt(low * high))
        clear = 0
        for n in range(count):
            clear += floats(margins)[n] > middle
        if count - clear < wanted:
            low = float(middle)
        else:
            high = float(middle)
    return high


@summing
def _dot(first: int, second: int, count: int) -> np.float32:
    total = np.float32(0)
    for i in range(count):
        total += floats(first)[i] * floats(second)[i]
    return total


@helper
def _images_of(picks: Any, pick: int) -> Any:
    number = 0
    while longs(picks.starts)[number + 1] <= pick:
        number += 1
    return images_at(picks.sets, number)


@helper
def _pixels_of(picks: Any, pick: int, size: int) -> int:
    return _images_of(picks, pick).pixels + longs(picks.rows)[pick] * size


@helper
def _set_matrix(matrix: Any, start: int, down: int, across: int) -> None:
    matrix.start = start
    matrix.down = down
    matrix.across = across


@helper
def _recompute(network: Any, picks: Any, count: int) -> int:
    """The logits of the first `count` close picks, in float32. Returns where they are."""
    values = network.activations
    out = network.next_activations
    close = longs(network.close)
    size = layer_at(network.layers, 0).inputs
    matrices = network.matrices
    for n in range(count):
        coming = _pixels_of(picks, close[min(n + 2, count - 1)], size)
        for line in range(0, size + 64, 64):
            prefetch(coming + line)
        pixels = octets(_pixels_of(picks, close[n], size))
        row = floats(values + 4 * n * size)
        for i in range(size):
            row[i] = np.float32(pixels[i]) * np.float32(1 / 255)
    for number in range(network.hidden):
        layer = layer_at(network.layers, number)
        _set_matrix(matrix_at(matrices, 0), values, 4 * layer.inputs, 4)
        _set_matrix(matrix_at(matrices, 1), layer.weight, 4, 4 * layer.inputs)
        _set_matrix(matrix_at(matrices, 2), out, 4 * layer.units, 4)
        multiply(matrices, count, layer.inputs, layer.units, layer.bias, network.product_work)
        values, out = out, values
    last = layer_at(network.layers, network.hidden)
    for n in range(count):
        for j in range(last.units):
            weights = last.weight + 4 * j * last.inputs
            total = _dot(values + 4 * n * last.inputs, weights, last.inputs)
            floats(out)[n * last.places + j] = total + floats(last.bias)[j]
    return out


@helper
def _size(logits: int, classes: int) -> np.float32:
    size = np.float32(0)
    for j in range(classes):
        size += abs(floats(logits)[j])
    return size


def verify(
    record: int, picks_record: int, logits: int, errors: int, margins: int, tops: int, exact: int
) -> None:
    """`exact` comes zeroed, and marks what 8 bits did not decide. What float32 cannot gets -1."""
    network = network_at(record, 0)
    picks = picks_at(picks_record, 0)
    last = layer_at(network.layers, network.hidden)
    close = longs(network.close)
    count = picks.count
    classes = last.units
    stride = 4 * last.places
    for n in range(count):
        top, margin = _margin(logits + n * stride, classes, _images_of(picks, n).barred)
        longs(tops)[n] = top
        floats(margins)[n] = margin / floats(errors)[n]
    for n in range(0, count, (count + AUDITED - 1) // AUDITED):
        floats(margins)[n] = 0
    threshold = _first_threshold(margins, count, FEWEST + SHARE * count)
    n = 0
    while True:
        found = 0
        for _ in range(count):  # Once around, from where the last search ended.
            if not (floats(margins)[n] > threshold or octets(exact)[n]):
                close[found] = n
                found += 1
            n = n + 1 if n + 1 < count else 0
            if found == CLOSE:
                break
        if found == 0:
            return
        recomputed = _recompute(network, picks, found)
        for k in range(found):
            pick = close[k]
            better = recomputed + k * stride
            top, margin = _margin(better, classes, _images_of(picks, pick).barred)
            longs(tops)[pick] = top if margin > TIE * _size(better, classes) else -1
            octets(exact)[pick] = 1
            error = _spread(better, logits + pick * stride, classes) / floats(errors)[pick]
            threshold = max(threshold, HEADROOM * error) if error < np.inf else np.inf
