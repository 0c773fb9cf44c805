"""What each kernel computes, in plain NumPy. Only the tests import it, to hold them to it."""

import math
from collections.abc import Sequence

import numpy as np

from stability_gap.accel.kernels import shapes
from stability_gap.accel.kernels.library import Array
from stability_gap.accel.kernels.shapes import GROUP, capacity


def take_moved(pixels: Array, rows: Array, source: Array) -> Array:
    return np.where(source >= 0, pixels[rows][:, source], 0)


def _multiply_add(first: Array, second: Array, total: Array) -> Array:
    """Float32 with one rounding, but for a rare tie in rounding twice."""
    return (first.astype(np.float64) * second + total).astype(np.float32)


def sparse_product(left: Array, right: Array, bias: Array | None = None) -> Array:
    out = np.zeros((len(left), right.shape[1]), np.float32)
    for column, row in zip(left.T, right, strict=True):
        used = column != 0
        out[used] = _multiply_add(column[used, None], row, out[used])
    return out if bias is None else np.maximum(out + bias, 0)


def average_squares(gradient: Array, squares: Array, settings: Array) -> tuple[Array, Array]:
    """Return the new mean squares, and what their roots are taken of."""
    mean = _multiply_add(settings["take"] * gradient, gradient, settings["keep"] * squares)
    return mean, np.maximum(mean, settings["floor"])


def descend(weights: Array, gradient: Array, roots: Array, settings: Array) -> Array:
    return weights - settings["rate"] * gradient / (roots + settings["eps"])


def group_inputs(active: Array) -> list[int]:
    """Start a group with the least active input left, and add those that keep it zero the most."""
    active = np.pad(active, [(0, 0), (0, -active.shape[1] % GROUP)])
    left = np.argsort(active.sum(0), kind="stable").tolist()
    order = list[int]()
    while left:
        members = order[len(order) - len(order) % GROUP :]
        unions = active[:, members].any(1, keepdims=True) | active[:, left]
        order.append(left.pop(unions.sum(0).argmin()))
    return order


def quantize(weight: Array) -> tuple[Array, Array]:
    """Return a hidden layer's levels, and for each unit what one of them is worth."""
    lengths = np.linalg.norm([weight.clip(min=0), weight.clip(max=0)], axis=2).max(0)
    longest = capacity(shapes.WEIGHT_LENGTH, weight.shape[1])
    steps = np.maximum(np.abs(weight).max(1) / 127, lengths / longest)
    return np.rint(weight * (1 / steps[:, None])), steps


def approximate(
    weights: Sequence[Array], biases: Sequence[Array], inputs: Array, input_errors: Array
) -> tuple[Array, Array]:
    """Return the logits in 8 bits, and their estimated errors.

    Args:
        weights: Each layer's [units, inputs].
        biases: Each layer's [units].
        inputs: What the images' levels are worth, [images, pixels].
        input_errors: For each image, the sum of its squared rounding errors.
    """
    gains = [np.ones(len(weights[-1]))]  # From a variance in each value to that of all logits.
    for weight in reversed(weights):
        gains.insert(0, gains[0] @ weight**2)
    values = inputs
    squares = (inputs**2).sum(1)
    variances = input_errors * gains[0].mean()
    for number, (weight, bias) in enumerate(zip(weights[:-1], biases, strict=False)):
        if number > 0:
            longest = capacity(shapes.INPUT_LENGTH, values.shape[1])
            step = np.maximum(values.max(1).clip(min=1e-15) / 255, np.sqrt(squares) / longest)
            values = np.floor(values / step[:, None] + 0.5) * step[:, None]
            variances += step**2 / 12 * gains[number].sum()
        levels, steps = quantize(weight)
        variances += squares * (steps**2 / 12 @ gains[number + 1])
        values = np.maximum(values @ levels.T * steps + bias, 0)
        squares = (values**2).sum(1)
    logits = values @ weights[-1].T + biases[-1]
    return logits, np.sqrt(variances) + shapes.SIZE_SHARE * np.abs(logits).sum(1)


def verify(logits: Array, errors: Array, exact: Array, allowed: Array) -> tuple[Array, Array]:
    """Return each image's class, or -1 for a tie, and whether its `exact` logits were needed."""

    def top(scores: Array) -> tuple[Array, Array]:
        scores = np.column_stack([np.where(allowed, scores, -np.inf), [-np.inf] * len(scores)])
        return scores.argmax(1), np.diff(np.sort(scores)[:, -2:])[:, 0]

    classes, margins = top(logits)
    exact_classes, exact_margins = top(exact)
    margins = margins / errors
    shown = np.ptp(exact - logits, axis=1) / errors
    margins[:: math.ceil(len(logits) / shapes.AUDITED)] = 0
    grid = 2 ** np.linspace(-12, 12, 1025)[1:]
    enough = (margins <= grid[:, None]).sum(1) >= shapes.FEWEST + shapes.SHARE * len(logits)
    threshold = grid[enough].min(initial=grid[-1])
    recomputed = np.zeros(len(logits), bool)
    while ((close := margins <= threshold) != recomputed).any():
        recomputed = close
        threshold = max(threshold, shapes.HEADROOM * shown[close].max())
    exact_classes[exact_margins <= shapes.TIE * np.abs(exact).sum(1)] = -1
    return np.where(recomputed, exact_classes, classes), recomputed
