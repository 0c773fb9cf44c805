"""See accel/rmsprop.py.

Each tensor is four longs: its size, and the addresses of its weights, gradient and mean squares.
`numbers` holds floats. Every operation rounds as in torch's own step.
"""

import numpy as np

from stability_gap.accel.kernels.source.simd import floats, longs, multiply_add


def average_squares(tensors: int, count: int, numbers: int, out: int) -> None:
    """`out` gets all mean squares, but none below a floor, since a square root of 0 is slow."""
    keep, take, floor = floats(numbers)[0], floats(numbers)[1], floats(numbers)[2]
    for number in range(count):
        tensor = longs(tensors + 32 * number)
        size, gradient, squares = tensor[0], floats(tensor[2]), floats(tensor[3])
        for i in range(size):
            mean = squares[i] = multiply_add(take * gradient[i], gradient[i], squares[i] * keep)
            floats(out)[i] = floor if mean < floor else mean
        out += 4 * size


def descend(tensors: int, count: int, numbers: int, roots: int) -> None:
    eps, rate = floats(numbers)[3], np.float32(-floats(numbers)[4])
    for number in range(count):
        tensor = longs(tensors + 32 * number)
        size, weights, gradient = tensor[0], floats(tensor[1]), floats(tensor[2])
        for i in range(size):
            weights[i] += rate * gradient[i] / (floats(roots)[i] + eps)
        roots += 4 * size
