"""A perceptron whose hidden layers run in 8 bits and skip groups of zero inputs.

Each row of weights and each input is quantized at a scale of its own. Where sums have only 16 bits,
that also bounds its Euclidean length. Inputs are never negative, so by Cauchy-Schwarz no sum can
overflow if the positive and the negative weights each keep to that bound. An estimate of the
rounding noise comes back with the logits.

Example:
    network = Network(weights, biases)
    picks = Picks([Images(pixels, labels, allowed)], [rows])
    network.regroup(picks)
    if network.quantize():
        classes, recomputed = network.verify(picks, *network.logits(picks))
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stability_gap.accel.kernels import MAX_INPUTS
from stability_gap.accel.kernels.grouping import group_inputs
from stability_gap.accel.kernels.images import Picks
from stability_gap.accel.kernels.library import Array, aligned, call
from stability_gap.accel.kernels.product import sparse_product, workspace
from stability_gap.accel.kernels.records import INPUTS, LAYER, MATRIX, NETWORK, Records
from stability_gap.accel.kernels.shapes import (
    CHUNK,
    CLASSES,
    CLOSE,
    GROUP,
    LANES,
    WIDTH,
    padded,
)

GROUPING_SAMPLE = 256  # Images that decide which units form a group.


def _zeros(count: int, kind: type = np.float32) -> Array:
    memory = aligned(count, kind)
    memory[:] = 0
    return memory


def _layer(weight: Array, bias: Array, is_last: bool) -> dict[str, Any]:
    units, inputs = weight.shape
    places = padded(units, CLASSES if is_last else WIDTH)
    given = {"inputs": inputs, "units": units, "places": places, "weight": weight, "bias": bias}
    if is_last:
        return given | {"panels": _zeros(places * padded(inputs, WIDTH)), "gains": _zeros(inputs)}
    return given | {
        "order": np.arange(places, dtype=np.int32),
        "levels": _zeros(padded(inputs, GROUP) * places, np.int8),
        "panels": _zeros(padded(inputs, GROUP) * places, np.int8),
        "steps": _zeros(places),
        "shifts": _zeros(places),
        "gains": _zeros(inputs),
    }


def _work(widest: int, largest: int) -> dict[str, Any]:
    """Allocate for layers of up to `widest` inputs or places, and `largest` quantized weights."""
    return {
        "transposed": aligned(largest, np.int8),
        "inputs": np.zeros(CHUNK, INPUTS),
        "lists": aligned(2 * CHUNK * (widest // GROUP + LANES), np.int32),
        "variances": aligned(CHUNK),
        "sums": aligned(CHUNK * widest, np.int32),
        "outputs": aligned(widest),
        "levels": aligned(widest + GROUP * LANES, np.uint8),
        "close": np.empty(CLOSE, np.int64),
        "activations": aligned(CLOSE * widest),
        "next_activations": aligned(CLOSE * widest),
        "matrices": np.empty(3, MATRIX),
        "product_work": workspace(CLOSE, widest),
    }


class Network:
    """Evaluate a ReLU perceptron of two or more layers in 8 bits, on one thread at a time.

    Args:
        weights: Each layer's float32 [units, inputs]. They are not copied, and may change in place.
        biases: Each layer's float32 [units], likewise.
    """

    def __init__(self, weights: Sequence[Array], biases: Sequence[Array]) -> None:
        widths = [weights[0].shape[1], *map(len, weights)]
        shapes = [*zip(widths[1:], widths, strict=False), *((width,) for width in widths[1:])]
        given = [(a.shape, a.dtype, a.flags.c_contiguous) for a in (*weights, *biases)]
        if given != [(shape, np.float32, True) for shape in shapes] or len(weights) < 2:
            raise ValueError("expected contiguous float32 layers that fit each other")
        if max(widths[:-1]) > MAX_INPUTS:
            raise ValueError("the layers are too wide")
        self._size = widths[0]
        self._classes = widths[-1]
        hidden = [_layer(*pair, False) for pair in zip(weights[:-1], biases[:-1], strict=True)]
        self.layers = Records(LAYER, *hidden, _layer(weights[-1], biases[-1], True))
        widest = max(widths[0], *(layer["places"] for layer in self.layers.rows))
        work = _work(widest, max(layer["levels"].size for layer in hidden))
        self._record = Records(NETWORK, {"layers": self.layers, "hidden": len(hidden), **work})
        self._quantized = False

    def regroup(self, picks: Picks) -> None:
        """Group the units by how they respond to these images now. That changes only the speed."""
        self._check(picks)
        self._quantized = False
        values = picks.pixels(picks.count // GROUPING_SAMPLE + 1) / np.float32(255)
        for layer in self.layers.rows[:-2]:  # The last layer is dense, and needs no groups.
            inputs = values
            values = np.empty((len(values), layer["units"]), np.float32)
            sparse_product(inputs, layer["weight"].T, values, layer["bias"])
            order = group_inputs(values > 0)
            layer["order"][: len(order)] = order

    def quantize(self) -> bool:
        """Quantize the weights as they are now. Return False if any is not finite or too large."""
        call("quantize", self._record.array)
        layers = self.layers.array
        self._quantized = True
        return bool(np.isfinite([layers["noise"], layers["mean_gain"]]).all())

    def logits(self, picks: Picks) -> tuple[Array, Array]:
        """Return approximate logits, padded, and the standard error of a difference of two."""
        self._check(picks)
        if not self._quantized:
            raise ValueError("the weights are not quantized in their present groups")
        logits = np.empty((picks.count, padded(self._classes, CLASSES)), np.float32)
        errors = np.empty(picks.count, np.float32)
        call("approximate", self._record.array, picks.record.array, logits, errors)
        return logits, errors

    def verify(self, picks: Picks, logits: Array, errors: Array) -> tuple[Array, Array]:
        """Turn what `logits` returned into classes, recomputing small margins in float32.

        Returns:
            Each image's class, and whether it was recomputed. The class is -1 where even float32
            is too close to call, or not finite.
        """
        self._check(picks)
        logits = np.ascontiguousarray(logits, "f")
        errors = np.ascontiguousarray(errors, "f")
        expected = (picks.count, padded(self._classes, CLASSES)), (picks.count,)
        if (logits.shape, errors.shape) != expected:
            raise ValueError("these are not the logits of these images")
        classes = np.empty(picks.count, np.int64)
        exact = np.zeros(picks.count, bool)
        given = self._record.array, picks.record.array, logits, errors
        call("verify", *given, np.empty_like(errors), classes, exact)
        return classes, exact

    def _check(self, picks: Picks) -> None:
        if any((s.size, s.classes) != (self._size, self._classes) for s in picks.sets):
            raise ValueError("the images do not fit the network")
