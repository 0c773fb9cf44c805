"""The two kernels of accel/rmsprop.py. Every operation rounds as in torch's own step."""

from stability_gap.accel.kernels.source.memory import floats, rmsprop_at, tensor_at
from stability_gap.accel.kernels.source.simd import multiply_add


def average_squares(tensors: int, count: int, settings: int, out: int) -> None:
    """`out` gets all mean squares, but none below a floor, since a square root of 0 is slow."""
    step = rmsprop_at(settings, 0)
    keep = step.keep
    take = step.take
    floor = step.floor
    for number in range(count):
        tensor = tensor_at(tensors, number)
        gradient = floats(tensor.gradient)
        squares = floats(tensor.squares)
        for i in range(tensor.size):
            mean = multiply_add(take * gradient[i], gradient[i], squares[i] * keep)
            squares[i] = mean
            floats(out)[i] = floor if mean < floor else mean
        out += 4 * tensor.size


def descend(tensors: int, count: int, settings: int, roots: int) -> None:
    step = rmsprop_at(settings, 0)
    eps = step.eps
    rate = -step.rate
    for number in range(count):
        tensor = tensor_at(tensors, number)
        weights = floats(tensor.weights)
        gradient = floats(tensor.gradient)
        for i in range(tensor.size):
            weights[i] += rate * gradient[i] / (floats(roots)[i] + eps)
        roots += 4 * tensor.size
