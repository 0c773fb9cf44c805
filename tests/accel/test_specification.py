"""Each kernel against its NumPy version."""

from itertools import pairwise

import numpy as np
import pytest
from helpers import KERNELS_EXPECTED

if not KERNELS_EXPECTED:
    pytest.skip("the kernels need an x86 CPU with AVX2", allow_module_level=True)

from stability_gap.accel.kernels import specification
from stability_gap.accel.kernels.grouping import group_inputs
from stability_gap.accel.kernels.images import Images, Picks, quantize_images
from stability_gap.accel.kernels.int8 import Network
from stability_gap.accel.kernels.library import address, call
from stability_gap.accel.kernels.pixels import take_moved
from stability_gap.accel.kernels.product import sparse_product
from stability_gap.accel.kernels.records import RMSPROP, TENSOR
from stability_gap.accel.kernels.shapes import INPUT_LENGTH

WIDTHS = [[784, 400, 400, 10], [37, 81, 6, 163, 23], [5, 3, 2]]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_take_moved(rng):
    given = rng.integers(256, size=(9, 50), dtype="u1"), np.array([8, 0, 8]), np.arange(49, -2, -1)
    np.testing.assert_array_equal(take_moved(*given), specification.take_moved(*given))


@pytest.mark.parametrize(("rows", "inner", "columns"), [(33, 171, 83), (1, 1, 1), (90, 160, 160)])
def test_sparse_product_to_the_last_bit(rng, rows, inner, columns):
    left = rng.normal(size=(rows, inner)).astype("f").clip(min=0)
    right, out = rng.normal(size=(inner, columns)).astype("f"), np.empty((rows, columns), "f")
    for bias in (None, right[0]):
        sparse_product(left, right, out, bias)
        np.testing.assert_array_equal(out, specification.sparse_product(left, right, bias))


def test_rmsprop_to_the_last_bit(rng):
    weights, gradient, squares = rng.random((3, 101), "f")
    settings, roots = np.array((0.9, 0.1, 0.3, 1e-3, 0.01), RMSPROP), np.empty(101, "f")
    given = np.array((101, *map(address, (weights, gradient, squares))), TENSOR), 1, settings
    expected = specification.average_squares(gradient, squares, settings)
    call("average_squares", *given, roots)
    np.testing.assert_array_equal((squares, roots), expected)
    expected = specification.descend(weights, gradient, roots, settings)
    call("descend", *given, roots)
    np.testing.assert_array_equal(weights, expected)


@pytest.mark.parametrize("shape", [(130, 43), (1, 1), (64, 8)])
def test_group_inputs(rng, shape):
    active = rng.random(shape) < rng.random(shape[1])
    assert group_inputs(active).tolist() == specification.group_inputs(active)


def test_inputs_that_are_zero_together_share_a_group(rng):
    groups = group_inputs(np.tile(rng.random((100, 5)) < 0.3, 4)).reshape(5, 4)
    assert (groups % 5 == groups[:, :1] % 5).all()


def evaluation(rng, widths):
    """A regrouped network, picks from two sets of images, and the specification's arguments."""
    weights = [rng.normal(0, a**-0.5, (b, a)).astype("f") for a, b in pairwise(widths)]
    biases = [rng.normal(0.1, 0.1, width).astype("f") for width in widths[1:]]
    sets, rows, inputs, errors = [], [rng.integers(200, size=n) for n in (300, 140)], [], []
    for picked in rows:
        lit = rng.random((200, widths[0])) < rng.random(widths[0]) ** 2
        pixels = rng.integers(256, size=lit.shape, dtype="u1") * lit
        sets.append(Images(pixels, rng.integers(9, size=200), np.arange(widths[-1]) != 2))
        levels, scales, squared = quantize_images(pixels, INPUT_LENGTH, np.random.default_rng(0))
        inputs.append((levels / (255 * scales[:, None]))[picked])
        errors.append((squared / (255 * scales) ** 2)[picked])
    network, picks = Network(weights, biases), Picks(sets, rows)
    network.regroup(picks)
    assert network.quantize()
    return network, picks, (weights, biases, np.concatenate(inputs), np.concatenate(errors))


@pytest.mark.parametrize("widths", WIDTHS)
def test_quantize(rng, widths):
    """A weight that lies halfway between two levels may round either way."""
    network, _, _ = evaluation(rng, widths)
    for layer in network.layers.rows[:-1]:
        levels, steps = specification.quantize(layer["weight"])
        places = layer["order"].argsort()[: layer["units"]]
        found = layer["levels"].reshape(-1, layer["places"])[: layer["inputs"], places].T
        np.testing.assert_allclose(layer["steps"][places], steps, rtol=1e-6)
        assert np.abs(found - levels).max() <= 1 and (found != levels).mean() < 1e-4


@pytest.mark.parametrize("widths", WIDTHS)
def test_approximate(rng, widths):
    """So may an activation, which moves its image's logits by a part of their estimated error."""
    network, picks, given = evaluation(rng, widths)
    logits, errors = network.logits(picks)
    expected, expected_errors = specification.approximate(*given)
    apart = np.abs(logits[:, : widths[-1]] - expected).max(1) / expected_errors
    assert np.quantile(apart, 0.9) < 0.01 and apart.max() < 1
    np.testing.assert_allclose(errors, expected_errors, rtol=0.01)


@pytest.mark.parametrize("widths", WIDTHS)
@pytest.mark.parametrize("noise", [0, 0.01])
def test_verify(rng, widths, noise):
    network, picks, (weights, biases, *_) = evaluation(rng, widths)
    exact, classes = picks.pixels() / 255, widths[-1]
    for weight, bias in zip(weights, biases, strict=True):
        exact = exact.clip(min=0) @ weight.T + bias
    logits, errors = network.logits(picks)
    logits += rng.normal(0, noise, logits.shape)
    expected = specification.verify(logits[:, :classes], errors, exact, np.arange(classes) != 2)
    np.testing.assert_array_equal(network.verify(picks, logits, errors), expected)
