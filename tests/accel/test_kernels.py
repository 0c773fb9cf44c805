import copy
import os
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
import torch
from helpers import KERNELS_EXPECTED
from hypothesis import given
from hypothesis import strategies as st

from stability_gap.accel.rmsprop import quick_step
from stability_gap.config import targets as recipes
from stability_gap.config.schema import TargetConfig
from stability_gap.models import mlp

if not KERNELS_EXPECTED:
    pytest.skip("the kernels need an x86 CPU with AVX2", allow_module_level=True)

from stability_gap.accel.kernels import int8, library
from stability_gap.accel.kernels.product import sparse_product
from stability_gap.accel.kernels.shapes import MAX_INPUTS
from stability_gap.accel.sparse import SparsePerceptron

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


@pytest.mark.parametrize("hidden", [[400, 400], [97, 20, 131, 80], []])
def test_sparse_training_pass_has_autograds_gradients(hidden):
    torch.manual_seed(0)
    model = mlp((1, 28, 28), 10, hidden)
    exact = copy.deepcopy(model).double()
    inputs, labels = torch.randn(37, 1, 28, 28).relu(), torch.randint(10, (37,))
    for logits in (SparsePerceptron(*model)(inputs), exact(inputs.double())):
        torch.nn.functional.cross_entropy(logits, labels).backward()
    for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 1e-5 * theirs.grad.norm()


def prepared(pixels, weights, biases, allowed=None):
    network, count = int8.Network(weights, biases), len(pixels)
    allowed = np.ones(len(biases[-1]), bool) if allowed is None else allowed
    assert network.round()
    images = int8.Images(pixels, np.arange(count) % 23, allowed)
    return network, int8.Picks([images], [np.arange(count)])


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
def test_a_network_of_any_shape_settles_on_the_allowed_top_class(widths, count, density, doubt):
    *given, exact = random_network(widths, count, density)
    allowed = np.arange(widths[-1]) % 3 != 1
    network, picks = prepared(*given, allowed)
    logits, errors = network.logits(picks)
    classes, _ = network.settle(picks, logits, doubt * errors)
    scores = np.column_stack([np.where(allowed, exact, -np.inf), np.full(count, -np.inf)])
    tied = np.diff(np.sort(scores)[:, -2:])[:, 0] <= 1e-6 * np.abs(exact).sum(1)
    assert ((classes == scores.argmax(1)) | ((classes == -1) & tied)).all()


@pytest.mark.parametrize(("features", "outputs"), [(784, 400), (137, 101)])
def test_the_error_of_independent_roundings_is_as_large_as_estimated(features, outputs):
    stream = np.random.default_rng(0)
    pixels = stream.integers(1, 256, size=(300, features)).astype("u1")
    weight = stream.normal(size=(outputs, features)).astype("f")
    out, error = hidden_outputs(pixels, weight)
    exact = pixels / 255 @ weight.T
    total = np.linalg.norm(out - exact.clip(min=0), axis=1) / np.sqrt((exact > 0).mean(1))
    assert 0.8 < (total / error).mean() < 1.05  # Inputs are a little shorter than they may be.


def test_what_would_reach_outside_the_arrays_is_refused():
    pixels, weights, biases, _ = random_network([5, 4, 3], 7, 1)
    network, picks = prepared(pixels, weights, biases)
    for row in (-1, 7):
        with pytest.raises(IndexError):
            int8.Picks(picks.sets, [np.array([row])])
    with pytest.raises(ValueError, match="do not fit"):
        network.logits(prepared(*random_network([6, 4, 3], 7, 1)[:3])[1])
    with pytest.raises(ValueError, match="not the logits"):
        network.settle(picks, *(part[1:] for part in network.logits(picks)))
    with pytest.raises(ValueError, match="fit each other"):
        int8.Network(weights[::-1], biases[::-1])


@pytest.mark.parametrize(
    ("options", "quick"),
    [
        ({"lr": 0.001, "alpha": 0.9}, True),
        ({"lr": 0.5, "alpha": 0.0, "eps": 1e-3}, True),
        ({"eps": 1e-20}, True),
        ({"momentum": 0.5}, False),
        ({"centered": True}, False),
        ({"weight_decay": 0.1}, False),
        ({"maximize": True}, False),
    ],
)
def test_the_quick_rmsprop_is_torchs(options, quick, monkeypatch):
    def watched(optimizer):
        taken.append(quick_step(optimizer))
        return taken[-1]

    taken, model = [], mlp((1, 5, 7), 3, [13])
    monkeypatch.setattr(recipes, "quick_step", watched)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    twin = copy.deepcopy(model)
    ours = recipes.build_optimizer(TargetConfig("optimizer", "torch.optim.RMSprop", options), model)
    theirs, rng = torch.optim.RMSprop(twin.parameters(), **options), torch.manual_seed(0)
    for step in range(6):
        for weights, others in zip(model.parameters(), twin.parameters(), strict=True):
            sizes = torch.tensor([0, 1e-17, 1e-8, 1, 1e3])[torch.arange(weights.numel()) % 5]
            weights.grad = torch.randn(weights.shape, generator=rng) * sizes.view_as(weights)
            others.grad = weights.grad.clone()
        if step == 3:
            model[1].bias.grad = twin[1].bias.grad = None
        ours.step()
        theirs.step()
    assert taken == [False, quick, quick, False, quick, quick]
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-6, atol=1e-8)
    states = ours.state_dict()["state"], theirs.state_dict()["state"]
    torch.testing.assert_close(*states, rtol=1e-6, atol=0)


def test_a_cpu_without_avx2_is_recognised():
    code = "from stability_gap.accel.kernels import obstacle; print(obstacle())"
    older = os.environ | {"NUMBA_CPU_NAME": "nehalem", "NUMBA_CPU_FEATURES": "+sse4.2,-avx2"}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=older) == b"the CPU lacks AVX2\n"
    )


def test_compiled_code_is_cached_and_a_damaged_or_unwritable_cache_is_survived(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    assert [library._code(lambda code=code: code) for code in (b"first", b"second")] == [
        b"first"
    ] * 2
    (path,) = library.cache_files()
    path.write_bytes(path.read_bytes()[:-1])
    assert library._code(lambda: b"third") == b"third"
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(path / "below a file"))
    assert library._code(lambda: b"fourth") == b"fourth"
