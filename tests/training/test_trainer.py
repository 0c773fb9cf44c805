import copy

import numpy as np
import pytest
import torch
from helpers import config, experiment, mnist, small, small_run, trained
from torchvision.transforms.functional import rotate

from stability_gap import InputError
from stability_gap.training.result import diverged_at
from stability_gap.training.run import Job
from stability_gap.utils.streams import Stream, generator

NARROW = "model.hidden=[16]"
PLAIN = {
    "sgd": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9),
    "nag": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, nesterov=True),
    "adagrad": lambda p: torch.optim.Adagrad(p, lr=0.01),
    "rmsprop": lambda p: torch.optim.RMSprop(p, lr=0.001, alpha=0.9),
    "adam": lambda p: torch.optim.Adam(p, lr=0.001, betas=(0.9, 0.99)),
}


def weights(result):
    return result.record["weights_sha256"]


def flat(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize("name", PLAIN)
def test_a_run_is_the_protocol_in_plain_pytorch(name):
    """One optimizer across the switch, batches of 128 per task seen, step k after k updates."""
    run = experiment(f"optimizer={name}", "scenario.steps_per_task=3")
    model, start = copy.deepcopy(run.model), flat(run.model)
    optimizer, data = PLAIN[name](model.parameters()), mnist()
    expected = np.full((7, 2), np.nan)

    def images(examples, rows, angle):
        return rotate(examples.pixels[rows].view(-1, 1, 28, 28), angle) / 255

    def evaluate(step):
        for task, angle in enumerate([0, 50] if step >= 3 else [0]):
            rows = run.schedule.images(0, step, task)
            guesses = model(images(data.test, rows, angle)).argmax(1)
            expected[step, task] = (guesses == data.test.labels[rows]).sum() / 2

    for step in range(6):
        evaluate(step)
        seen = step // 3 + 1
        epoch = generator(0, Stream.DATA_ORDER, seen).permutation(60_000 * seen)
        batch = epoch[step % 3 * 128 * seen :][: 128 * seen]
        parts = [batch[batch // 60_000 == task] % 60_000 for task in range(seen)]
        inputs = torch.cat([images(data.train, rows, 50 * i) for i, rows in enumerate(parts)])
        optimizer.zero_grad()
        labels = data.train.labels[np.concatenate(parts)]
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    evaluate(6)

    np.testing.assert_array_equal(trained(run).curves.values, expected)
    assert (flat(run.model) - flat(model)).norm() < 1e-3 * (flat(model) - start).norm()


def test_default_models_have_the_thesis_sizes():
    sizes = [len(flat(Job(config(f"model={m}")).prepare().model)) for m in ("mlp", "mlp3")]
    assert sizes == [478_410, 478_410 + 160_400]


@pytest.mark.parametrize("model", ["stability_gap.models.mlp", "targets.stochastic"])
def test_measuring_never_changes_the_weights(model):
    ways = ("eval.every=1", "eval.every=50", "eval.samples=7", "eval.resample=true")
    given = f"model._target_={model}", "data.size=28", "model.hidden=[96]", "eval.samples=50"
    runs = (small_run(*given, "scenario.angles=[0,50]", way) for way in ways)
    assert len(set(map(weights, runs))) == 1


def test_a_seed_fixes_the_run():
    first, again, other = (small_run(NARROW, f"seed={seed}") for seed in (3, 3, 4))
    np.testing.assert_array_equal(first.curves.values, again.curves.values)
    assert weights(first) == weights(again) != weights(other)


def test_helper_threads_change_nothing():
    one, four = experiment("threads=1"), experiment("threads=4")
    if one.fallback:
        pytest.skip("without the kernels, training itself runs on several threads")
    np.testing.assert_array_equal(trained(one).curves.values, trained(four).curves.values)
    assert torch.equal(flat(one.model), flat(four.model))


def test_init_seed_pins_the_weights_and_nothing_else():
    ways = ["seed=5"], ["init_seed=5"], ["seed=5", "optimizer=adam"]
    runs = [small(NARROW, *way).prepare() for way in ways]
    assert all(torch.equal(flat(run.model), flat(runs[0].model)) for run in runs)
    assert not torch.equal(flat(small(NARROW).prepare().model), flat(runs[0].model))
    assert weights(trained(runs[0])) != weights(trained(runs[1]))


def test_a_sparse_curve_is_a_subset_of_the_dense_one():
    given = NARROW, "scenario.angles=[0,50]", "scenario.steps_per_task=6", "eval.samples=50"
    dense, sparse = (small_run(*given, f"eval.every={every}").curves for every in (1, 4))
    assert sparse.steps.tolist() == [0, 4, 5, 6, 8, 11, 12]
    np.testing.assert_array_equal(sparse.values, dense.values[sparse.steps])


@pytest.mark.parametrize(
    ("losses", "finite", "expected"),
    [
        ([2.3, 1, 0.5], True, None),
        ([2.3] * 20, True, None),  # Learning nothing is not diverging.
        ([2.3, 400] + [0.5] * 10, True, None),
        ([2.3, 2, 400] + [2.3] * 10, True, 2),
        ([2.3, 1, np.nan], True, 2),
        ([2.3, 1], False, 2),
        ([-5.0, -5.5] + [-4.0] * 10, True, None),
    ],
)
def test_divergence(losses, finite, expected):
    assert diverged_at(np.array(losses), finite) == expected


@pytest.mark.parametrize("offset", [-100, -2.3])
def test_a_loss_with_an_offset_or_a_penalty_is_no_divergence(offset):
    shifted = "method._target_=targets.Shifted", f"+method.offset={offset}"
    result = small_run(*shifted, "scenario.angles=[0,50]", "scenario.steps_per_task=30")
    assert result.curves.values[-1, 1] > 90
    assert result.record["diverged_at"] is None


def test_a_method_with_its_own_loss_can_still_diverge():
    result = small_run("method=lwf", "optimizer.lr=30", "scenario.steps_per_task=10")
    assert result.curves.values[-1].max() < 15
    assert result.record["diverged_at"] is not None


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_a_gpu_run_tracks_the_cpu_run(device):
    if not getattr(torch, device).is_available():
        pytest.skip(f"no {device} device")
    cpu, gpu = (trained(experiment(f"device={name}")).curves for name in ("cpu", device))
    np.testing.assert_allclose(gpu.values, cpu.values, atol=1.01)


def test_evaluation_does_not_reach_what_a_methods_hook_collects():
    runs = (small_run("method._target_=targets.QuietUnits", f"eval.every={n}") for n in (1, 3))
    assert len(set(map(weights, runs))) == 1


def test_the_seed_fixes_what_a_users_class_draws_when_it_is_made():
    def scale(seed):
        torch.seed()
        return float(small("method._target_=targets.Shuffling", seed).prepare().method.scale)

    assert scale("seed=1") == scale("seed=1") != scale("seed=2")


def test_a_change_of_the_learning_rate_that_a_schedule_would_undo_is_refused():
    with pytest.raises(InputError, match="changed within a step"):
        small_run("optimizer._target_=targets.Halving", "schedule.decay=cosine")
