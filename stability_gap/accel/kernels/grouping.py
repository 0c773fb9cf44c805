"""Put inputs that tend to be zero together into one group, which can then be skipped."""

import numpy as np

from stability_gap.accel.kernels.library import Array, call
from stability_gap.accel.kernels.shapes import GROUP, padded


def group_inputs(active: Array) -> Array:
    """Order the columns of booleans [examples, inputs], padded to whole groups, group by group."""
    examples, inputs = active.shape
    table = np.zeros((padded(inputs, GROUP), padded(examples, 64)), bool)
    table[:inputs, :examples] = active.T
    bits = np.packbits(table, axis=1).view(np.int64)
    order = np.argsort(np.count_nonzero(table, axis=1), kind="stable").astype(np.int32)
    call("group_inputs", bits, *bits.shape, order, np.empty_like(bits[0]))
    return order
