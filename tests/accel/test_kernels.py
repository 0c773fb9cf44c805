from itertools import pairwise

import numpy as np
import pytest
from helpers import KERNELS_EXPECTED
from hypothesis import given
from hypothesis import strategies as st

if not KERNELS_EXPECTED:
    pytest.skip("the kernels need an x86 CPU with AVX2", allow_module_level=True)

from stability_gap.accel.kernels import MAX_INPUTS, int8
from stability_gap.accel.kernels.images import Images, Picks, quantize_images
from stability_gap.accel.kernels.product import sparse_product

sizes = st.integers(1, 200)


@given(sizes, sizes, sizes, st.lists(st.booleans(), min_size=3, max_size=3), st.floats(0, 1))
def test_sparse_product_is_the_product(rows, inner, columns, transposed, density):
    stream = np.random.default_rng(rows)
    left = stream.normal(size=(rows, inner)) * (stream.random((rows, inner)) < density)
    arrays = left, stream.normal(size=(inner, columns)), np.full((rows, columns), np.nan)
    a, b, out = (
        x.astype("f", order="F" if t else "C") for x, t in zip(arrays, transposed, strict=True)
    )
    sparse_product(a, b, out)
    np.testing.assert_allclose(out, a.astype(float) @ b, atol=1e-4)
    sparse_product(a, b, out, bias := stream.normal(size=columns).astype("f"))
    np.testing.assert_allclose(out, (a.astype(float) @ b + bias).clip(min=0), atol=1e-4)


def prepared(pixels, weights, biases, allowed=None):
    network, count = int8.Network(weights, biases), len(pixels)
    allowed = np.ones(len(biases[-1]), bool) if allowed is None else allowed
    picks = Picks([Images(pixels, np.arange(count) % 23, allowed)], [np.arange(count)])
    network.regroup(picks)
    assert network.quantize()
    return network, picks


def hidden_outputs(pixels, *weights):
    """With their estimated errors. An identity as the last layer passes them on."""
    weights = [*weights, np.eye(len(weights[-1]), dtype="f")]
    network, picks = prepared(pixels, weights, [np.zeros(len(weight), "f") for weight in weights])
    logits, errors = network.logits(picks)
    return logits[:, : len(weights[-1])], errors


@given(st.integers(1, MAX_INPUTS), st.integers(1, 255), st.sampled_from([1e3, 1e-3, 1]))
def test_sums_do_not_overflow_when_all_terms_align(features, pixel, value):
    """An overflow would flip a sign. Equal numbers all round alike, each by up to a sixth."""
    first = np.array([[value], [-value]], "f").repeat(features, 1)
    out, _ = hidden_outputs(np.full((1, features), pixel, "u1"), first)
    assert out[0].tolist() == pytest.approx([features * value * pixel / 255, 0], rel=1 / 6)
    out, _ = hidden_outputs(np.full((1, 1), 255, "u1"), np.ones((features, 1), "f"), first)
    assert out[0].tolist() == pytest.approx([features * value, 0], rel=1 / 3)


@pytest.mark.parametrize("background", [3, 6, 24, 100])
def test_equal_pixels_keep_their_sum(background):
    """Rounded all one way, each could be off by half a level."""
    pixels = np.full((400, 784), background, "u1")
    pixels[:, :100] = 255
    weight = np.zeros((1, 784), "f")
    weight[0, 100:200] = 1
    out, _ = hidden_outputs(pixels, weight)
    # A level is worth about 0.1 at most, so the mean of 400 sums has a standard error under 0.03.
    # The equal weights round alike, by up to half of one of their 19 levels.
    expected = 100 * background / 255
    assert abs(out.mean() - expected) < 0.15 + expected / 38


def test_images_for_16_bit_sums_are_short_enough_and_flat_ones_unbiased():
    """Whatever this CPU's sums are."""
    rng = np.random.default_rng(0)
    pixels = np.full((400, 784), 24, "u1")
    pixels[:, :100] = 255
    pixels[200:] = rng.integers(256, size=(200, 784)) * (rng.random((200, 784)) < 0.05)
    levels, scales, errors = quantize_images(pixels, 160, rng)
    off = levels - pixels * scales[:, None]
    assert np.linalg.norm(levels.astype(float), axis=1).max() <= 160
    np.testing.assert_allclose(errors, (off**2).sum(1), rtol=1e-4)
    # The mean of 136,800 draws has a standard error under 0.0014.
    assert abs(off[:200, 100:].mean()) < 0.005 < np.abs(off[:200, 100:]).min()
    assert np.abs(off[200:]).max() <= 0.5


def random_network(widths, count, density):
    stream = np.random.default_rng(count)
    pixels = stream.integers(256, size=(count, widths[0])) * (stream.random(widths[0]) < density)
    weights = [stream.normal(size=(b, a)).astype("f") for a, b in pairwise(widths)]
    biases = [stream.normal(size=width).astype("f") for width in widths[1:]]
    exact = pixels / 255
    for weight, bias in zip(weights, biases, strict=True):
        exact = exact.clip(min=0) @ weight.T + bias
    return pixels.astype("u1"), weights, biases, exact


networks = (
    st.lists(st.integers(1, 500), min_size=3, max_size=5),
    st.integers(1, 600),
    st.floats(0, 1),
)


@given(*networks)
def test_a_network_of_any_shape_is_within_its_estimated_error(widths, count, density):
    *given, exact = random_network(widths, count, density)
    network, picks = prepared(*given)
    logits, errors = network.logits(picks)
    assert (np.abs(logits[:, : widths[-1]] - exact).max(1) <= 6 * errors).all()


def test_ordinary_images_get_a_small_estimated_error():
    """An infinite one would pass the test above, and leave every image to float32."""
    *given, exact = random_network([784, 400, 400, 10], 300, 0.2)
    network, picks = prepared(*given)
    assert network.logits(picks)[1].max() < 0.5 * np.linalg.norm(exact, axis=1).mean()


@given(*networks, st.sampled_from([1, 100]))
def test_a_network_of_any_shape_picks_the_allowed_top_class(widths, count, density, doubt):
    *given, exact = random_network(widths, count, density)
    allowed = np.arange(widths[-1]) % 3 != 1
    network, picks = prepared(*given, allowed)
    logits, errors = network.logits(picks)
    classes, _ = network.verify(picks, logits, doubt * errors)
    scores = np.column_stack([np.where(allowed, exact, -np.inf), np.full(count, -np.inf)])
    tied = np.diff(np.sort(scores)[:, -2:])[:, 0] <= 1e-6 * np.abs(exact).sum(1)
    assert ((classes == scores.argmax(1)) | ((classes == -1) & tied)).all()


@pytest.mark.parametrize(("features", "outputs"), [(784, 400), (137, 101)])
def test_the_error_of_independent_roundings_is_as_large_as_estimated(features, outputs):
    """All images meet the same errors of the weights, so it takes many layers to average those."""
    stream, ratios = np.random.default_rng(0), []
    for _ in range(30):
        pixels = stream.integers(1, 256, size=(10, features)).astype("u1")
        weight = stream.normal(size=(outputs, features)).astype("f")
        out, error = hidden_outputs(pixels, weight)
        exact = pixels / 255 @ weight.T
        total = np.linalg.norm(out - exact.clip(min=0), axis=1) / np.sqrt((exact > 0).mean(1))
        ratios.append(total / error)
    assert 0.8 < np.mean(ratios) < 1.05  # The estimate also allows for float32's own rounding.


def test_what_would_reach_outside_the_arrays_is_refused():
    pixels, weights, biases, _ = random_network([5, 4, 3], 7, 1)
    network, picks = prepared(pixels, weights, biases)
    for row in (-1, 7):
        with pytest.raises(IndexError):
            Picks(picks.sets, [np.array([row])])
    with pytest.raises(ValueError, match="do not fit"):
        network.logits(prepared(*random_network([6, 4, 3], 7, 1)[:3])[1])
    with pytest.raises(ValueError, match="not the logits"):
        network.verify(picks, *(part[1:] for part in network.logits(picks)))
    network.regroup(picks)
    with pytest.raises(ValueError, match="not quantized"):
        network.logits(picks)
    with pytest.raises(ValueError, match="fit each other"):
        int8.Network(weights[::-1], biases[::-1])
