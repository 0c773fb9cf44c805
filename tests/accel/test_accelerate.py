"""Speed never changes the experiment: what `accelerate` serves, and what it leaves to PyTorch."""

import subprocess
import sys

import numpy as np
import pytest
import targets
import torch
from helpers import KERNELS_EXPECTED, SMALL, TINY, small, small_run, trained
from torch import nn

from stability_gap import train
from stability_gap.data.examples import as_inputs
from stability_gap.utils.streams import Stream, generator

if not KERNELS_EXPECTED:
    pytest.skip("the kernels need an x86 CPU with AVX2", allow_module_level=True)

from stability_gap.accel import examples, rmsprop, sparse, support
from stability_gap.accel.kernels import int8

TWO = ("scenario.angles=[0,50]", "model.hidden=[96,96]")


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def assert_like_plain_pytorch(run, *overrides):
    start = flat(run.model)
    ours, plain = trained(run), small_run(*overrides, "accelerate=false")
    assert (flat(ours.model) - flat(plain.model)).norm() < 1e-3 * (flat(plain.model) - start).norm()
    np.testing.assert_allclose(ours.curves.values, plain.curves.values, atol=1.01)
    return ours


@pytest.mark.parametrize("method", ["joint", "replay", "agem", "lwf"])
@pytest.mark.parametrize("normalise", [False, True])
def test_a_served_run_is_the_plain_one_up_to_rounding(method, normalise):
    given = *TWO, f"method={method}", f"normalise={normalise}"
    run = small(*given).prepare()
    assert isinstance(run.training_model(), sparse.SparsePerceptron)
    result = assert_like_plain_pytorch(run, *given)
    assert (result.record["engine"], result.record["fallback"]) == ("tuned", None)


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("shared_layer", "shares"),
        ("shared_weight", "shares"),
        ("method", "patched"),
        ("closure", "patched"),
        ("whole_forward", "patched"),
        ("forward_hook", "hooks"),
        ("backward_hook", "hooks"),
        ("gradient_hook", "hooks"),
        ("pruned", "hooks"),
        ("parametrised", "parametrised"),
        ("random_buffer", "not a plain ReLU"),
    ],
)
def test_an_altered_perceptron_trains_as_in_a_loop_by_hand(how, reason):
    settings = "model._target_=targets.altered", f"+model.how={how}", "scenario.angles=[0]"
    run, twin = (small(*settings, "optimizer.lr=0.5").prepare() for _ in range(2))
    model, (task,) = twin.model, twin.tasks
    optimizer, expected = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9), []
    for rows in torch.from_numpy(generator(0, Stream.DATA_ORDER, 1).permutation(400)).split(16)[:4]:
        optimizer.zero_grad()
        logits = model(as_inputs(task.train.take(rows)))
        nn.functional.cross_entropy(logits, task.train.labels[rows]).backward()
        optimizer.step()
        guesses = model(as_inputs(task.test.take(torch.arange(100)))).argmax(1)
        expected.append(int((guesses == task.test.labels).sum()))
    assert reason in run.fallback
    assert trained(run).curves.values[1:, 0].tolist() == expected
    torch.testing.assert_close(flat(run.model), flat(model))


def test_the_same_perceptron_unaltered_is_served():
    assert small("model._target_=targets.altered", "+model.how=not").prepare().fallback is None


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("model.hidden=[2049]", "wider"),
        ("model._target_=targets.altered +model.how=random_buffer", "not a plain ReLU"),
    ],
)
def test_a_fallback_is_announced(call, override, reason):
    out = call(train.main, *SMALL, *override.split()).out
    assert "engine: reference (no fast path, as " in out and reason in out


@pytest.mark.parametrize(("mean", "spread"), [(0.9, 0.1), (0.5, 1)])
def test_a_channel_that_hardly_varies_is_normalised_by_pytorch(mean, spread):
    run = small("normalise=true").prepare()
    assert support.unsupported_reason(run.model, run.tasks) is None
    run.model[0].mean.fill_(mean)
    run.model[0].spread.fill_(spread)
    assert "hardly varies" in support.unsupported_reason(run.model, run.tasks)


def test_a_normalising_layer_that_is_hooked_or_patched_is_not_served(monkeypatch):
    run = small("normalise=true").prepare()
    with run.model[0].register_forward_hook(lambda *given: None):
        assert "hooks" in support.unsupported_reason(run.model, run.tasks)
    monkeypatch.setattr(type(run.model[0]), "forward", lambda self, inputs: inputs)
    assert "patched" in support.unsupported_reason(run.model, run.tasks)


def test_global_hooks_patched_classes_and_other_cpus_are_not_served(monkeypatch):
    with nn.modules.module.register_module_forward_hook(lambda *given: None):
        assert "hooks" in small().prepare().fallback
    with monkeypatch.context() as patch:
        patch.setattr(nn.Linear, "forward", targets.masked_forward)
        assert "patched" in small().prepare().fallback
    monkeypatch.setattr(support.platform, "machine", lambda: "arm64")
    assert small().prepare().fallback == "the kernels are for x86 CPUs, and this is arm64"


def test_a_method_does_not_inherit_the_sparse_pass():
    given = *TWO, "method._target_=targets.GradientPenalty"
    run = small(*given).prepare()
    assert run.training_model() is run.model
    assert assert_like_plain_pytorch(run, *given).record["engine"] == "tuned"


@pytest.mark.parametrize("more", [(), ("eval.average=0.5",), ("optimizer=schedulefree",)])
def test_a_model_that_is_hooked_during_the_run_is_trained_and_measured_as_it_then_is(more):
    given = *TWO, *more, "+hooks.a._target_=targets.Silence", "+hooks.a.task=2", "probe=loss"
    result = assert_like_plain_pytorch(small(*given, "threads=2").prepare(), *given)
    assert "hooks since the run began" in result.record["fallback"]
    assert (result.curves.values[5:] == 10).all()  # The share of class 0.
    assert result.readings["loss"]["task 1"][8] == pytest.approx(np.log(10))


@pytest.mark.parametrize("name", ["sgd", "adam", "rmsprop"])
def test_an_optimizer_is_torchs_own_class_and_its_hooks_fire(name):
    targets.CountSteps.seen.clear()
    result = small_run(*TWO, f"optimizer={name}", "+hooks.a._target_=targets.CountSteps")
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "rmsprop": torch.optim.RMSprop}[name]
    assert targets.CountSteps.seen == [kind] * 8
    assert result.record["fallback"] is None


def scaled_product(real):
    def product(left, right, out, bias):
        real(left, right, out, bias)
        out *= 1 if bias is not None else 1.01  # Only the gradients are wrong.

    return product


@pytest.mark.parametrize(
    ("module", "name", "spoil", "reason"),
    [
        (sparse, "sparse_product", scaled_product, "gradients"),
        (examples, "take_moved", lambda real: lambda *given: real(*given) // 2, "images"),
        (rmsprop, "call", lambda real: lambda *given: None, "optimizer steps"),
        (
            int8.Picks,
            "__init__",
            lambda real: lambda me, sets, rows: real(me, sets, [r[::-1] for r in rows]),
            "predictions",
        ),
    ],
)
def test_a_kernel_that_disagrees_with_pytorch_never_serves(
    monkeypatch, module, name, spoil, reason
):
    monkeypatch.setattr(module, name, spoil(getattr(module, name)))
    fallback = small(*TWO).prepare().fallback
    assert reason in fallback and "differ from PyTorch's" in fallback


@pytest.mark.parametrize("good_calls", [2, 3])
@pytest.mark.parametrize(
    ("module", "name"),
    [(sparse, "sparse_product"), (examples, "take_moved"), (rmsprop, "call"), (int8, "call")],
)
def test_a_kernel_that_fails_during_the_run_is_a_fallback(monkeypatch, module, name, good_calls):
    def failing(*given):
        if next(calls) >= good_calls:
            raise MemoryError("no room")
        return real(*given)

    given = *TWO, "optimizer=rmsprop", "+optimizer.eps=0.01"
    run, real, calls = small(*given).prepare(), getattr(module, name), iter(range(10**6))
    monkeypatch.setattr(module, name, failing)
    assert "MemoryError: no room" in assert_like_plain_pytorch(run, *given).record["fallback"]


def test_accelerate_false_imports_no_compiled_code(tmp_path):
    code = (
        "import sys; from stability_gap.train import main; main(sys.argv[1:]);"
        "print([m for m in sys.modules if m.startswith(('stability_gap.accel', 'llvm', 'numba'))])"
    )
    command = [sys.executable, "-c", code, *TINY, "optimizer=rmsprop", "accelerate=false"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).endswith("\n[]\n")
