"""The sparse pass, the quick optimizer calls and the compiled images, against plain PyTorch."""

import copy
import threading

import pytest
import torch
from helpers import KERNELS_EXPECTED, mnist

from stability_gap.data import Examples
from stability_gap.models import mlp
from stability_gap.models.normalising import Normalise
from stability_gap.scenarios import rotated

if not KERNELS_EXPECTED:
    pytest.skip("the kernels need an x86 CPU with AVX2", allow_module_level=True)

from stability_gap.accel import optimizers, sparse
from stability_gap.accel.examples import with_compiled_take
from stability_gap.accel.failsafe import Failsafe
from stability_gap.accel.rmsprop import quick_step
from stability_gap.accel.sparse import SparsePerceptron


@pytest.mark.parametrize("hidden", [[400, 400], [97, 20, 131, 80], []])
@pytest.mark.parametrize("channels", [None, 1, 4])
def test_sparse_training_pass_has_autograds_gradients(hidden, channels):
    torch.manual_seed(0)
    model, shape = mlp((1, 28, 28), 10, hidden), (channels or 1, 784 // (channels or 1))
    if channels:
        pixels = torch.rand(50, *shape) * torch.arange(1, channels + 1)[:, None]
        examples = Examples(pixels.flatten(1), torch.zeros(50), shape)
        model = torch.nn.Sequential(Normalise(examples), model)
    exact, failsafe = copy.deepcopy(model).double(), Failsafe(model)
    inputs, labels = torch.randn(37, *shape).relu(), torch.randint(10, (37,))
    for logits in (SparsePerceptron(model, failsafe)(inputs), exact(inputs.double())):
        torch.nn.functional.cross_entropy(logits, labels).backward()
    for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 1e-5 * theirs.grad.norm()
    assert failsafe.active


def test_threads_that_share_the_products_change_no_bit(monkeypatch):
    def watched(*given):
        threads.add(threading.get_ident())
        real(*given)

    threads, real, results = set(), sparse.sparse_product, []
    monkeypatch.setattr(sparse, "sparse_product", watched)
    model, inputs = mlp((784,), 10, [400, 400]), torch.randn(301, 784).relu()
    for count in (1, 3):
        logits = SparsePerceptron(model, Failsafe(model), count)(inputs)
        results.append([logits, *torch.autograd.grad(logits.square().sum(), model.parameters())])
        assert (len(threads) > 1) == (count > 1)
    assert all(map(torch.equal, *results))


def test_the_sparse_pass_refuses_second_derivatives():
    model = mlp((4,), 2, [80])
    total = SparsePerceptron(model, Failsafe(model))(torch.ones(1, 4)).sum()
    with pytest.raises(RuntimeError, match="second derivatives"):
        torch.autograd.grad(total, list(model.parameters()), create_graph=True)


def test_compiled_images_are_the_plain_ones():
    tasks, failsafe = rotated(mnist(), [0, 50, -33.3]), Failsafe(mlp((4,), 2, []))
    rows = torch.arange(0, 10_000, 37)
    for plain, compiled in zip(tasks, with_compiled_take(tasks, failsafe), strict=True):
        assert torch.equal(compiled.train.take(rows), plain.train.take(rows))
    assert failsafe.active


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
    def watched(*given):
        taken.append(quick_step(*given))
        return taken[-1]

    taken, model = [], mlp((1, 5, 7), 3, [13])
    monkeypatch.setattr(optimizers, "quick_step", watched)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    twin = copy.deepcopy(model)
    calls = optimizers.QuickOptimizerCalls(Failsafe(model))
    ours = calls.create(torch.optim.RMSprop, model.parameters(), **options)
    theirs, rng = torch.optim.RMSprop(twin.parameters(), **options), torch.manual_seed(0)
    for step in range(6):
        for weights, others in zip(model.parameters(), twin.parameters(), strict=True):
            sizes = torch.tensor([0, 1e-17, 1e-8, 1, 1e3])[torch.arange(weights.numel()) % 5]
            weights.grad = torch.randn(weights.shape, generator=rng) * sizes.view_as(weights)
            others.grad = weights.grad.clone()
        if step == 3:
            model[1].bias.grad = twin[1].bias.grad = None
        calls.step(ours)
        theirs.step()
    assert taken == [False, quick, quick, False, quick, quick]
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-6, atol=1e-8)
    states = ours.state_dict()["state"], theirs.state_dict()["state"]
    torch.testing.assert_close(*states, rtol=1e-6, atol=0)
