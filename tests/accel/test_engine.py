import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import KERNELS_EXPECTED, TINY, experiment, trained

from stability_gap.evaluation.reference import ReferenceEngine
from stability_gap.models.normalising import Normalise

if not KERNELS_EXPECTED:
    pytest.skip("the kernels need an x86 CPU with AVX2", allow_module_level=True)

from stability_gap.accel.kernels.int8 import Network

EVERYTHING = [np.arange(10_000)] * 2


@pytest.fixture(scope="module")
def fitted():
    run = experiment("model.hidden=[400,400]", "scenario.steps_per_task=60", "eval.every=60")
    untrained = copy.deepcopy(run.model)
    trained(run)
    return run, untrained


@torch.no_grad()
def differences(engine, model):
    pairs = engine.predict(model, EVERYTHING), ReferenceEngine.predict(engine, model, EVERYTHING)
    return sum(int((ours != theirs).sum()) for ours, theirs in zip(*pairs, strict=True))


CHANGES = {
    "trained": lambda m: None,
    "huge": lambda m: [p.mul_(1e9) for p in m.parameters()],
    "overflowing": lambda m: [p.mul_(1e25) for p in m.parameters()],
    "tiny": lambda m: [p.mul_(1e-24) for p in m.parameters()],
    "one NaN weight": lambda m: m[1].weight[3, 0].fill_(torch.nan),
    "one NaN bias": lambda m: m[3].bias[3].fill_(torch.nan),
    "one infinite bias": lambda m: m[5].bias[3].fill_(torch.inf),
    "dead": lambda m: m[3].bias.fill_(-1e4),
    "all zero": lambda m: [p.zero_() for p in m.parameters()],
    "one outlier on a black pixel": lambda m: m[1].weight[:, 0].fill_(1e5),
    "identical units": lambda m: m[1].weight.copy_(m[1].weight[:4].repeat(100, 1)),
    "two equal classes": lambda m: [p[1].copy_(p[7]) for p in m[5].parameters()],
    "two classes a rounding apart": lambda m: [
        p[1].copy_(p[7] * (1 + 1e-7 * torch.arange(p[7].numel()).cos().squeeze()))
        for p in m[5].parameters()
    ],
    "huge biases": lambda m: [m[i].bias.mul_(1e4) for i in (1, 3)],
    "one unit with a bias alone": lambda m: (m[1].weight[3].zero_(), m[1].bias[3].fill_(30)),
    "two near-equal classes": lambda m: [p[1].copy_(p[7] * 1.001) for p in m[5].parameters()],
}


@pytest.mark.parametrize("change", CHANGES)
def test_tuned_engine_predicts_as_the_reference_does(fitted, change):
    model = copy.deepcopy(fitted[0].model)
    with torch.no_grad():
        CHANGES[change](model)
    assert differences(fitted[0].engine, model) == 0


@pytest.mark.parametrize("change", ["trained", "one NaN weight", "two classes a rounding apart"])
def test_a_normalised_model_predicts_as_the_reference_does(fitted, change):
    """Each row of pixels is a channel, with numbers that change between two evaluations."""
    engine, network = fitted[0].engine, copy.deepcopy(fitted[0].model)
    model = torch.nn.Sequential(Normalise(engine.tests[0][:100]), network)
    with torch.no_grad():
        CHANGES[change](network)
    assert differences(engine, model) == 0
    model[0].mean = torch.linspace(0, 0.3, 28).view(28, 1)
    model[0].spread = torch.linspace(1, 0.2, 28).view(28, 1)
    assert differences(engine, model) == 0
    assert fitted[0].fallback is None


def test_tuned_engine_on_untrained_weights(fitted):
    assert differences(fitted[0].engine, fitted[1]) == 0


def test_eight_bits_settle_most_images_and_float32_nearly_all_others(fitted, monkeypatch):
    def watched(*arguments):
        results.append(honest(*arguments))
        return results[-1][0].copy(), results[-1][1]

    honest, results = Network.verify, []
    monkeypatch.setattr(Network, "verify", watched)
    assert differences(fitted[0].engine, fitted[0].model) == 0
    ((classes, recomputed),) = results
    assert 0.005 < recomputed.mean() < 0.15
    assert (classes < 0).mean() < 0.001


FAULTS = {
    "skewed logits": lambda logits, errors: (logits + np.arange(10, dtype="f"), errors),
    "errors far too small": lambda logits, errors: (logits, errors / 100),
    "errors of zero": lambda logits, errors: (logits, 0 * errors),
    "another image's logits": lambda logits, errors: (np.roll(logits, 1, 0), errors),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_audit_catches_a_kernel_that_errs(fitted, monkeypatch, fault):
    honest = Network.logits
    monkeypatch.setattr(Network, "logits", lambda *given: FAULTS[fault](*honest(*given)))
    assert differences(fitted[0].engine, fitted[0].model) == 0


def test_the_engine_follows_weights_that_change_in_place_or_move(fitted):
    engine, model = fitted[0].engine, copy.deepcopy(fitted[1])
    assert differences(engine, model) == 0
    model.load_state_dict(fitted[0].model.state_dict())
    assert differences(engine, model) == 0
    model[5].weight.data = model[5].weight.data.flip(0)
    assert differences(engine, model) == 0


@pytest.mark.parametrize(
    "settings",
    [
        ("optimizer=adam", "model=mlp3", "model.hidden=[100,90,17]"),
        ("optimizer=rmsprop", "model.hidden=[7]"),
        ("optimizer.lr=1e6",),
        ("optimizer=adam", "normalise=true"),
    ],
)
def test_both_engines_give_the_same_curves(settings):
    ours, theirs = (
        trained(experiment(*settings, f"eval.engine={e}")) for e in ("auto", "reference")
    )
    assert (ours.record["engine"], theirs.record["engine"]) == ("tuned", "reference")
    np.testing.assert_array_equal(ours.curves.values, theirs.curves.values)


def test_a_run_imports_no_compiler(tmp_path):
    code = (
        "import sys; from stability_gap.train import main; main(sys.argv[1:]);"
        "print({'numba', 'torch._dynamo', 'torchvision', 'scipy', 'pandas'} & set(sys.modules))"
    )
    out = subprocess.check_output([sys.executable, "-c", code, *TINY], cwd=tmp_path, text=True)
    assert out.endswith("set()\n")
