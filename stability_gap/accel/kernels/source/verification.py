"""Turn approximate logits into classes, recomputing the close images. See kernels/int8.py."""

import numpy as np

from stability_gap.accel.kernels.shapes import (
    BARRED,
    BIAS,
    CLOSE,
    INPUTS,
    LAYER,
    PADDED,
    PIXELS,
    SET,
    UNITS,
    WEIGHT,
)
from stability_gap.accel.kernels.source.blocks import helper, summing
from stability_gap.accel.kernels.source.product import multiply
from stability_gap.accel.kernels.source.simd import floats, longs, octets, prefetch

# Margins and errors count in units of each image's estimated error. The threshold for a clear
# margin is HEADROOM times the largest error that any recomputed image shows. To find that, FEWEST
# and a SHARE of all are always recomputed. AUDITED of them are spread evenly, the rest the closest.
HEADROOM, FEWEST, SHARE, AUDITED = 1.3, 96, 0.016, 32
# A float32 margin under this share of the logits' summed sizes may depend on the order of the sums.
TIE = 4e-7


@helper
def _margin(logits: int, classes: int, barred: int) -> tuple[int, np.float32]:
    """The top class after adding `barred`, and its margin. That is NaN unless all are finite."""
    best = second = np.float32(-np.inf)
    top, broken = 0, np.float32(0)
    for j in range(classes):
        logit = floats(logits)[j]
        score = logit + floats(barred)[j]
        top = j if score > best else top
        best, second = max(best, score), max(second, min(best, score))
        broken += logit - logit
    return top, best - second + broken


@helper
def _spread(first: int, second: int, classes: int) -> np.float32:
    """The most that two sets of logits disagree on the difference of two classes."""
    low, high, broken = np.float32(np.inf), np.float32(-np.inf), np.float32(0)
    for j in range(classes):
        error = floats(first)[j] - floats(second)[j]
        low, high, broken = min(low, error), max(high, error), broken + error - error
    return high - low + broken


@helper
def _first_threshold(margins: int, count: int, wanted: float) -> float:
    """By bisection, a margin that about `wanted` images do not exceed."""
    low, high = 2.0**-12, 2.0**12
    for _ in range(10):
        middle, clear = np.float32(np.sqrt(low * high)), 0
        for n in range(count):
            clear += floats(margins)[n] > middle
        low, high = (float(middle), high) if count - clear < wanted else (low, float(middle))
    return high


@summing
def _dot(first: int, second: int, count: int) -> np.float32:
    total = np.float32(0)
    for i in range(count):
        total += floats(first)[i] * floats(second)[i]
    return total


@helper
def _recompute(layers: int, hidden: int, images: int, count: int, table: int, work: int) -> int:
    """The padded logits of the images at these addresses, in float32. Returns where they are."""
    values, out, matrices = longs(work)[0], longs(work)[1], longs(longs(work)[2])
    stride = size = longs(layers)[INPUTS]
    for n in range(count):
        for line in range(0, size + 64, 64):
            prefetch(longs(images)[min(n + 2, count - 1)] + line)
        pixels, row = octets(longs(images)[n]), floats(values + 4 * n * size)
        for i in range(size):
            row[i] = np.float32(pixels[i]) * np.float32(1 / 255)
    for number in range(hidden):
        layer = longs(layers + 8 * LAYER * number)
        inputs, units, padded = layer[INPUTS], layer[UNITS], layer[PADDED]
        matrices[0], matrices[1], matrices[2] = values, 4 * stride, 4
        matrices[3], matrices[4], matrices[5] = layer[WEIGHT], 4, 4 * inputs
        matrices[6], matrices[7], matrices[8] = out, 4 * padded, 4
        panel, sums, lists = longs(work)[3], longs(work)[4], longs(work)[5]
        multiply(longs(work)[2], count, inputs, units, layer[BIAS], table, panel, sums, lists)
        values, out, stride = out, values, padded
    last = longs(layers + 8 * LAYER * hidden)
    for n in range(count):
        for j in range(last[UNITS]):
            total = _dot(values + 4 * n * stride, last[WEIGHT] + 4 * j * last[INPUTS], last[INPUTS])
            floats(out)[n * last[PADDED] + j] = total + floats(last[BIAS])[j]
    return out


def verify(
    layers: int,
    hidden: int,
    sets: int,
    picks: int,
    count: int,
    table: int,
    work: int,
    logits: int,
    errors: int,
    margins: int,
    tops: int,
    exact: int,
) -> None:
    """`exact` comes zeroed, and marks what 8 bits did not decide. What float32 cannot gets -1."""
    last, close, images = longs(layers + 8 * LAYER * hidden), longs(longs(work)[6]), longs(work)[7]
    classes, stride = last[UNITS], 4 * last[PADDED]
    for n in range(count):
        barred = longs(sets)[SET * longs(picks)[2 * n] + BARRED]
        longs(tops)[n], margin = _margin(logits + n * stride, classes, barred)
        floats(margins)[n] = margin / floats(errors)[n]
    for n in range(0, count, (count + AUDITED - 1) // AUDITED):
        floats(margins)[n] = 0
    threshold, n = _first_threshold(margins, count, FEWEST + SHARE * count), 0
    while True:
        found = 0
        for _ in range(count):  # Once around, from where the last search ended.
            if not (floats(margins)[n] > threshold or octets(exact)[n]):
                pick = longs(picks + 16 * n)
                pixels = longs(sets)[SET * pick[0] + PIXELS]
                close[found], longs(images)[found] = n, pixels + pick[1] * longs(layers)[INPUTS]
                found += 1
            n = n + 1 if n + 1 < count else 0
            if found == CLOSE:
                break
        if found == 0:
            return
        rows = _recompute(layers, hidden, images, found, table, work)
        for k in range(found):
            place, error, better = close[k], floats(errors)[close[k]], rows + k * stride
            top, margin = _margin(
                better, classes, longs(sets)[SET * longs(picks)[2 * place] + BARRED]
            )
            size = np.float32(0)
            for j in range(classes):
                size += abs(floats(better)[j])
            longs(tops)[place], octets(exact)[place] = top if margin > TIE * size else -1, 1
            shown = HEADROOM * _spread(better, logits + place * stride, classes) / error
            threshold = max(threshold, shown) if shown < np.inf else np.inf
