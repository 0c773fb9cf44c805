import pytest
import torch
from helpers import KERNELS_EXPECTED, options, small, small_run, trained
from torch import nn

from stability_gap.errors import InputError
from stability_gap.models import mlp

BASE = ("scenario.angles=[0,50]", "model.hidden=[96]", "+model.zero_biases=true")


def layers(model):
    return [part for part in model.modules() if isinstance(part, nn.Linear)]


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def test_each_layer_starts_with_its_own_normal_weights():
    torch.manual_seed(0)
    model = mlp((300,), 100, [200], init_sd=[0.01, 0.5])
    for layer, deviation in zip(layers(model), (0.01, 0.5), strict=True):
        scaled = layer.weight.detach() / deviation
        assert (scaled.mean().item(), scaled.std().item()) == pytest.approx((0, 1), abs=0.03)
        assert (scaled.abs() > 2).float().mean().item() == pytest.approx(0.0455, abs=0.005)


def test_inputs_are_standardised_by_the_given_numbers():
    model = mlp((2, 1, 1), 1, [], zero_biases=True, standardise=[0.5, 0.25])
    nn.init.ones_(layers(model)[0].weight)
    assert model(torch.tensor([1.0, 2.0]).view(1, 2, 1, 1)).item() == 2 + 6


@pytest.mark.parametrize(
    "setting", [*(f"optimizer={name}" for name in options("optimizer")), "method=gem", "probe=all"]
)
def test_zero_biases_stay_zero_while_the_weights_train(setting):
    run = small(*BASE, setting).prepare()
    before = [layer.weight.clone() for layer in layers(run.model)]
    for layer, start in zip(layers(trained(run).model), before, strict=True):
        assert not layer.bias.any()
        assert layer.weight.isfinite().all() and not torch.equal(layer.weight, start)


@pytest.mark.skipif(not KERNELS_EXPECTED, reason="the kernels need an x86 CPU with AVX2")
def test_the_tuned_path_serves_all_options_as_plain_pytorch_does():
    given = *BASE, "+model.init_sd=[0.01,0.05]", "+model.standardise=[0.2,0.3]"
    run = small(*given).prepare()
    start, ours, plain = flat(run.model), trained(run), small_run(*given, "accelerate=false")
    assert (ours.record["engine"], ours.record["fallback"]) == ("tuned", None)
    assert (flat(ours.model) - flat(plain.model)).norm() < 1e-3 * (flat(plain.model) - start).norm()
    assert ours.curves.values == pytest.approx(plain.curves.values, abs=1.01, nan_ok=True)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("init_sd", 0.01, "list of numbers"),
        ("init_sd", [0.01], "needs 2 numbers"),
        ("init_sd", [0.01, -1], "at least 0"),
        ("zero_biases", 1, "true or false"),
        ("standardise", [0.1], "a mean and a deviation"),
        ("standardise", [0.1, 0], "above 0"),
    ],
)
def test_bad_options_are_refused(key, value, cause):
    with pytest.raises(InputError, match=f"model.{key}.*{cause}"):
        mlp((4,), 2, [3], **{key: value})
