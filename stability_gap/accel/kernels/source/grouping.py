"""Group the inputs that tend to be zero together. kernels/grouping.py calls this kernel."""

from stability_gap.accel.kernels.shapes import GROUP
from stability_gap.accel.kernels.source.blocks import clear
from stability_gap.accel.kernels.source.memory import longs, words
from stability_gap.accel.kernels.source.simd import count_bits


def group_inputs(bits: int, inputs: int, size: int, order: int, union: int) -> None:
    """Each input has `size` longs, with a bit per example. `order` comes sorted by their count."""
    queue = words(order)
    joined = longs(union)
    for place in range(inputs):
        best = place
        fewest = 64 * size + 1
        if place % GROUP == 0:
            clear(union, 2 * size)
        else:
            for candidate in range(place, inputs):
                active = longs(bits + 8 * size * queue[candidate])
                count = 0
                for i in range(size):
                    count += count_bits(joined[i] | active[i])
                if count < fewest:
                    best = candidate
                    fewest = count
        chosen = queue[best]
        for later in range(best, place, -1):
            queue[later] = queue[later - 1]
        queue[place] = chosen
        for i in range(size):
            joined[i] |= longs(bits + 8 * size * chosen)[i]
