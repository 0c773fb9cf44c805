"""The records that the kernels read, as NumPy's structured types."""

from typing import Any

import numpy as np

from stability_gap.accel.kernels.library import Array, address

ADDRESS = np.int64
COUNT = np.int64
FLOAT = np.float32


def _fields(**kinds: Any) -> np.dtype[Any]:
    return np.dtype(list(kinds.items()), align=True)


# Where a matrix of words starts, and how many bytes lead to the next row and the next column.
MATRIX = _fields(start=ADDRESS, down=COUNT, across=COUNT)

# The memory that a float32 product works in.
PRODUCT_WORK = _fields(
    panel=ADDRESS,  # float32 [DEPTH, WIDTH].
    sums=ADDRESS,  # float32 [rows, WIDTH].
    starts=ADDRESS,  # int64 [blocks, rows] and one more: where each list starts in the next two.
    offsets=ADDRESS,  # int32: for each listed number, the offset of its row in a panel.
    values=ADDRESS,  # float32: the listed numbers.
)

# One tensor that RMSprop updates, and the settings of a step.
TENSOR = _fields(size=COUNT, weights=ADDRESS, gradient=ADDRESS, squares=ADDRESS)
RMSPROP = _fields(keep=FLOAT, take=FLOAT, floor=FLOAT, eps=FLOAT, rate=FLOAT)

# One image's quantized inputs to a layer, as a list of the groups that are not all zero.
INPUTS = _fields(
    offsets=ADDRESS,  # int32 [count]: the offset of each group's row in a panel.
    values=ADDRESS,  # uint8 [count, GROUP]: their levels.
    count=COUNT,
    step=FLOAT,  # What one level is worth.
    squares=FLOAT,  # The sum of the inputs' squares.
    error=FLOAT,  # The sum of their squared rounding errors.
)

IMAGES = _fields(
    pixels=ADDRESS,  # uint8 [images, pixels].
    inputs=ADDRESS,  # INPUTS [images].
    order=ADDRESS,  # int32: the pixels, group by group.
    barred=ADDRESS,  # float32 [classes]: 0 if a class is allowed, and else minus infinity.
)

# The images of one evaluation, set after set.
PICKS = _fields(
    count=COUNT,
    sets=ADDRESS,  # IMAGES [sets].
    starts=ADDRESS,  # int64 [sets + 1]: where each set's picks start.
    rows=ADDRESS,  # int64 [count]: each pick's image in its set.
    sequence=ADDRESS,  # int64 [count]: the picks in the order of the work, still set after set.
)

# A layer keeps each unit at a place, in the groups in which the next layer takes them.
LAYER = _fields(
    inputs=COUNT,
    units=COUNT,
    places=COUNT,  # The units with their padding.
    weight=ADDRESS,  # float32 [units, inputs], the model's own.
    bias=ADDRESS,  # float32 [units], likewise.
    order=ADDRESS,  # int32 [places]: the unit at each place. Higher numbers are padding.
    levels=ADDRESS,  # int8 [inputs with padding, places]: the quantized weights.
    # int8 [panels, groups, WIDTH, GROUP]: the levels as they are multiplied. The last layer has
    # float32 [places, the previous layer's places] instead.
    panels=ADDRESS,
    steps=ADDRESS,  # float32 [places]: what one level of a unit's weights is worth.
    shifts=ADDRESS,  # float32 [places]: its bias.
    # float32 [inputs]: the summed variance of all logits that a variance of 1 in an input causes.
    gains=ADDRESS,
    mean_gain=FLOAT,
    noise=FLOAT,  # That variance from rounding the weights, per squared length of the inputs.
)

NETWORK = _fields(
    layers=ADDRESS,  # LAYER [hidden + 1].
    hidden=COUNT,
    # The rest is memory to work in. For quantizing:
    transposed=ADDRESS,  # A layer's levels, as int8 [places / 4, inputs, 4].
    # For the pass in 8 bits:
    inputs=ADDRESS,  # INPUTS [CHUNK].
    lists=ADDRESS,  # What those point to in the later layers.
    variances=ADDRESS,  # float32 [CHUNK].
    sums=ADDRESS,  # int32 [CHUNK, places].
    outputs=ADDRESS,  # float32 [places], of one image.
    levels=ADDRESS,  # uint8 [places], likewise.
    # For the pass in float32:
    close=ADDRESS,  # int64 [CLOSE]: the picks that it takes.
    activations=ADDRESS,  # float32 [CLOSE, the widest layer].
    next_activations=ADDRESS,
    matrices=ADDRESS,  # MATRIX [3].
    product_work=ADDRESS,
)


class Records:
    """Records of one kind, which keep alive the arrays and records that they point to.

    Args:
        kind: One of the types above.
        rows: For each record, its fields by name. Those left out are 0.
    """

    def __init__(self, kind: np.dtype[Any], *rows: dict[str, Any]) -> None:
        self.rows = rows
        self.array = np.zeros(len(rows), kind)
        for record, fields in zip(self.array, rows, strict=True):
            for name, value in fields.items():
                given: Array | int = value.array if isinstance(value, Records) else value
                record[name] = address(given) if isinstance(given, np.ndarray) else given
