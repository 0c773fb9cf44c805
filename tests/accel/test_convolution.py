"""The engine for convolutions predicts as the reference engine does, or says why it stays out."""

import copy
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import mnist, small, trained
from numpy._core._multiarray_umath import __cpu_features__
from torch import nn
from torch.nn import functional

from stability_gap.accel.convolution import int8, verification
from stability_gap.accel.convolution.engine import ConvolutionEngine
from stability_gap.accel.convolution.network import Convolution, Network
from stability_gap.accel.convolution.tracing import trace
from stability_gap.data.examples import as_inputs
from stability_gap.evaluation.reference import ReferenceEngine
from stability_gap.models import cnn, resnet18
from stability_gap.runs.csv_files import curves_to_csv

HAS_VNNI = __cpu_features__.get("AVX512VNNI", False)
needs_vnni = pytest.mark.skipif(not HAS_VNNI, reason="8 bits need AVX-512 with VNNI")
SHAPE, IMAGES = (1, 14, 14), 512
PICKS = [np.arange(IMAGES)]


@pytest.fixture(scope="module")
def digits():
    test = mnist().test[:IMAGES]
    halved = test.pixels.view(-1, 28, 28)[:, ::2, ::2].flatten(1)
    return replace(test, pixels=halved, shape=SHAPE)


@pytest.fixture(scope="module")
def models(digits):
    """Each built-in model before and after a little training."""
    torch.manual_seed(0)
    found = {}
    for name, model in (("cnn", cnn(SHAPE, 10, [8, 8], [16])), ("resnet", resnet18(SHAPE, 10, 4))):
        found[name, "untrained"] = copy.deepcopy(model).eval()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for rows in torch.randint(IMAGES, (50, 32)):
            optimizer.zero_grad()
            logits = model(as_inputs(digits.take(rows)))
            functional.cross_entropy(logits, digits.labels[rows]).backward()
            optimizer.step()
        found[name, "trained"] = model.eval()
    return found


@pytest.fixture(params=[pytest.param("8 bits", marks=needs_vnni), "float32"])
def precision(request, monkeypatch):
    if request.param == "float32":
        monkeypatch.setattr(int8, "is_quick", lambda: False)
        monkeypatch.setattr(verification, "Int8Network", None)
    else:
        assert int8.is_quick()


@torch.no_grad()
def assert_agrees(model, tests, picks=PICKS, runs_user_code=False):
    """Return the number of calls that were left to the reference engine."""
    engine, calls = ConvolutionEngine(tests, runs_user_code), []
    engine.classes = lambda *given: calls.append(given) or ReferenceEngine.classes(engine, *given)
    ours, theirs = engine.predict(model, picks), ReferenceEngine(tests).predict(model, picks)
    assert engine.fallback is None
    assert torch.equal(torch.cat(ours), torch.cat(theirs))
    return len(calls)


@pytest.mark.parametrize("state", ["untrained", "trained"])
@pytest.mark.parametrize("name", ["cnn", "resnet"])
def test_predictions_agree_without_help(digits, models, precision, name, state):
    assert assert_agrees(models[name, state], [digits]) == 0


CHANGES = {
    "huge": lambda weights: [w.mul_(30) for w in weights],
    "overflowing": lambda weights: [w.mul_(1e20) for w in weights],
    "tiny": lambda weights: [w.mul_(1e-20) for w in weights],
    "all zero": lambda weights: [w.zero_() for w in weights],
    "one NaN": lambda weights: weights[0][1, 0, 0, 0].fill_(torch.nan),
    "one infinite bias": lambda weights: weights[-1][3].fill_(torch.inf),
    "one loud channel": lambda weights: weights[0][0].mul_(1e4),
    "two equal classes": lambda weights: [w[1].copy_(w[7]) for w in weights[-2:]],
    "two nearly equal": lambda weights: [w[1].copy_(w[7] * (1 + 2e-7)) for w in weights[-2:]],
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["cnn", "resnet"])
def test_predictions_agree_on_diverged_weights(digits, models, precision, name, change):
    model = copy.deepcopy(models[name, "trained"])
    CHANGES[change]([weight.data for weight in model.parameters()])
    assert_agrees(model, [digits])


def test_each_task_keeps_its_own_images_and_classes(digits, models, precision):
    tests = [replace(digits, outputs=torch.arange(10) // 2 == task) for task in range(5)]
    picks = [np.arange(task, IMAGES, task + 2) for task in range(5)]
    assert assert_agrees(models["cnn", "trained"], tests, picks) == 0


def test_images_of_floats_stay_in_float32(digits, models):
    floats = replace(digits, pixels=digits.pixels / 100 - 1)
    assert assert_agrees(models["cnn", "trained"], [floats]) == 0


@needs_vnni
@torch.no_grad()
@pytest.mark.parametrize("name", ["cnn", "resnet"])
def test_8_bits_are_close_and_decide_most_images(digits, models, name):
    model, images = models[name, "trained"], digits.take(torch.arange(IMAGES))
    network, expected = trace(model, as_inputs(images[:2])), model(as_inputs(images))
    allowed = torch.ones(IMAGES, 1, dtype=torch.bool)
    logits, _ = verification.verified_logits(network, images, allowed)
    errors = (logits - expected).abs().amax(1) / expected.abs().max()
    assert errors.max() < 0.1
    assert IMAGES / 2 < (errors > 1e-5).sum() <= IMAGES - 64


@needs_vnni
@torch.no_grad()
def test_an_image_beyond_the_range_of_the_sample_gets_no_rough_logits(digits, models):
    bright = digits.take(torch.arange(8))
    network = trace(models["cnn", "trained"], as_inputs(bright))
    logits = int8.Int8Network(network, bright // 8)(torch.cat([bright // 8, bright]))
    assert logits.isnan().all(1).tolist() == [False] * 8 + [True] * 8


@torch.no_grad()
def test_a_resnet_is_twenty_convolutions_and_its_head(models):
    _, *steps = trace(models["resnet", "trained"], torch.rand(2, *SHAPE)).steps
    assert [isinstance(step.operation, Convolution) for step in steps] == [True] * 20 + [False] * 3


class Own(nn.Module):
    """A user's model, with `middle(self, values)` between two convolutions."""

    def __init__(self, middle):
        super().__init__()
        self.middle, self.calls = middle, 0
        self.first = nn.Conv2d(1, 8, 3, padding="same")
        self.inner = nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=4)
        self.norm, self.last = nn.BatchNorm2d(8), nn.Conv2d(8, 10, (2, 3), stride=(2, 1))
        self.norm.running_mean.normal_()
        self.norm.weight.data.normal_()

    def forward(self, images):
        values = self.last(self.middle(self, self.first((images - 0.1) / 0.3)))
        return functional.log_softmax(values.view(values.size(0), 10, -1).mean(2), dim=1)


def own(middle):
    torch.manual_seed(0)
    return Own(middle).eval()


def change_in_place(model, values):
    before = model.inner(values)
    values.relu_()
    return values + before


def count_calls(model, values):
    model.calls += 1
    return values.relu() if model.calls % 50 else values


SERVED = {
    "a residual added in place": lambda m, x: m.norm(m.inner(x)).add_(x).relu_(),
    "norm after ReLU": lambda m, x: m.norm(functional.relu(x, inplace=True)),
    "norm after pooling": lambda m, x: m.norm(functional.max_pool2d(x, 2)),
    "pooling an odd size": lambda m, x: functional.max_pool2d(functional.max_pool2d(x, 2), 2),
    "other pooling": lambda m, x: functional.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "a result used twice": lambda m, x: m.norm(x) + x.relu(),
    "a sum with itself": lambda m, x: x + x,
    "a sum after ReLU": lambda m, x: m.inner(x).relu() + x,
    "a shared layer": lambda m, x: m.inner(functional.gelu(m.inner(x))),
    "dropout": lambda m, x: functional.dropout(x, 0.5, m.training),
    "in place": change_in_place,
}
REFUSED = {
    "a branch on values": (lambda m, x: x if x.sum() > -1e9 else -x, "use of torch.Tensor.sum"),
    "the batch's mean": (lambda m, x: x - x.mean(0), "use of torch.Tensor.mean"),
    "the batch's statistics": (
        lambda m, x: functional.batch_norm(x, None, None, training=True),
        "batch_norm",
    ),
    "dropout left on": (lambda m, x: functional.dropout(x, 1e-9), "dropout"),
    "NumPy": (lambda m, x: torch.from_numpy(x.numpy().clip(0)), "use of torch.Tensor.numpy"),
    "chance": (lambda m, x: x if random.random() < 2 else -x, "random numbers"),
    "a counter": (count_calls, "changes its state"),
    "the batch's size": (lambda m, x: x.relu() if len(x) > 64 else x, "differ"),
}


@pytest.mark.parametrize("how", SERVED)
def test_a_users_model_is_served(digits, precision, how):
    assert assert_agrees(own(SERVED[how]), [digits], runs_user_code=True) == 0


@pytest.mark.parametrize("how", REFUSED)
def test_a_users_model_is_refused_and_left_untouched(digits, how):
    middle, reason = REFUSED[how]
    model, engine, state = own(middle), ConvolutionEngine([digits], True), random.getstate()
    engine.check(model)
    assert reason in engine.fallback
    assert (model.calls, random.getstate()) == (0, state)


LARGE = "scenario.angles=[0,50,100]", "scenario.steps_per_task=2"  # Up to 300 images at a step.


@pytest.mark.parametrize("more", ["model=cnn normalise=true", "model=resnet18 model.width=2"])
def test_a_run_is_the_plain_one_to_the_last_bit(more):
    given = *LARGE, *more.split(), "optimizer=rmsprop"
    ours, plain = (trained(small(*given, f"accelerate={on}").prepare()) for on in (True, False))
    assert (ours.record["engine"], ours.record["fallback"]) == ("tuned", None)
    assert ours.record["weights_sha256"] == plain.record["weights_sha256"]
    assert small(*given, "threads=3").prepare().training_threads == 3
    assert curves_to_csv(ours.curves) == curves_to_csv(plain.curves)


def test_an_operation_that_fails_during_the_run_is_a_fallback(monkeypatch):
    run, plain = (small(*LARGE, "model=cnn", f"accelerate={on}").prepare() for on in (True, False))
    monkeypatch.setattr(Network, "run", lambda *given: 1 / 0)
    result = trained(run)
    assert "ZeroDivisionError" in result.record["fallback"]
    assert curves_to_csv(result.curves) == curves_to_csv(trained(plain).curves)
