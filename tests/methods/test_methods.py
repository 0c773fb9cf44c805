"""Each method against its paper's equations, on a linear model of two inputs and two classes.

At zero weights both classes have probability 1/2, so an example (x, y) gives the gradient -x/2 in
row y of the weights and x/2 in the other.
"""

import math
from dataclasses import replace
from itertools import islice, product

import numpy as np
import pytest
import torch
from helpers import small, small_run
from remedies import numbered
from torch import nn

from stability_gap.data import Examples
from stability_gap.errors import InputError
from stability_gap.methods import AGEM, EWC, GEM, Batch, Finetune, Joint, LwF, Replay
from stability_gap.methods.gem import project
from stability_gap.methods.joint import JointIID
from stability_gap.training.stacking.rules import unsupported_reason


def task(*points, label=0, copies=1):
    inputs = torch.tensor(points, dtype=torch.float32).repeat(copies, 1)
    return Examples(inputs, torch.full((len(inputs),), label), (2,))


def linear(classes=2):
    model = nn.Linear(2, classes, bias=False)
    nn.init.zeros_(model.weight)
    return model


def learn(method, model, tasks):
    for seen in range(1, len(tasks) + 1):
        method.end_task(model, tasks[:seen], np.random.default_rng(seen))


def update(method, model, tasks, size=1):
    """The loss, and the gradient in the first row of the weights."""
    model.zero_grad()
    loss = method.backward(model, next(method.batches(tasks, size, np.random.default_rng(0))))
    return loss.item(), model.weight.grad[0].tolist()


def gradient(method, *tasks, size=1):
    model = linear()
    learn(method, model, tasks[:-1])
    return pytest.approx(update(method, model, tasks, size)[1], abs=1e-6)


OLD, NEW = task([2, 0]), task([2, 2], label=1)  # Their gradients are (-1, 0) and (1, 1).


def test_a_batch_scales_the_bytes_of_one_task_beside_the_floats_of_another():
    in_bytes = replace(OLD, pixels=torch.tensor([[255, 0]], dtype=torch.uint8))
    assert Batch.of([in_bytes, NEW], [np.arange(1)] * 2).inputs.tolist() == [[1, 0], [2, 2]]


def test_joint_and_fine_tuning():
    assert gradient(Joint(), OLD, NEW, size=2) == [0, 0.5]
    assert gradient(Finetune(), OLD, NEW) == [1, 1]


def test_replay_weighs_new_against_old():
    many = task([2, 2], label=1, copies=4)
    assert gradient(Replay(9, 0.3), OLD, many, size=4) == [0.3 - 0.7, 0.3]
    assert gradient(Replay(9, 0.3), OLD) == [-1, 0]
    assert gradient(Replay(9, 0.3, scale_first=True), OLD) == [-0.3, 0]


def test_replay_can_sum_its_losses():
    many = task([2, 2], label=1, copies=4)
    assert gradient(Replay(9, 0.5, summed=True), OLD, many, size=4) == [1 - 1, 1]
    assert gradient(Replay(9, 0.5, summed=True), OLD) == [-1, 0]
    for settings in ({"alpha": 0.3}, {"alpha": 0.5, "scale_first": True}):
        with pytest.raises(InputError, match="weight of 1"):
            Replay(9, summed=True, **settings)


def drawn(method, tasks, size):
    batches = islice(method.batches(tasks, size, np.random.default_rng(0)), 500)
    return torch.stack([batch.inputs[:, 0] for batch in batches]).long()


def assert_drawn_with_replacement(rows):
    """Four of four examples are all different in 4! / 4⁴ of the draws."""
    assert (rows.flatten().bincount() / 2000).tolist() == pytest.approx([0.25] * 4, abs=0.03)
    assert np.mean([len(row.unique()) == 4 for row in rows]) == pytest.approx(24 / 256, abs=0.04)


def test_joint_training_can_draw_with_replacement():
    assert_drawn_with_replacement(drawn(JointIID(), numbered(1, 3), 4))
    assert unsupported_reason(small("method=joint_iid").prepare())  # A stack draws in epochs.


def test_replay_can_draw_with_replacement():
    tasks, method = numbered(2, 2, 4), Replay(4, 0.5, replacement=True)
    assert drawn(method, tasks[:1], 2).unique().tolist() == [0, 1]
    learn(method, None, tasks[:2])
    rows = drawn(method, tasks, 4)
    assert_drawn_with_replacement(rows[:, :4])
    assert (rows[:, 4:] == torch.arange(4, 8)).all()


def test_the_buffer_is_bounded_balanced_and_the_only_source_of_old_examples():
    numbers = torch.arange(300)
    labels = 2 * (numbers // 100) + (numbers % 10 == 0)
    tasks = [Examples(numbers[:, None].float(), labels, (1,))[i : i + 100] for i in (0, 100, 200)]
    method, kept = Replay(12, 0.5), []
    for seen in (1, 2):
        method.end_task(None, tasks[:seen], np.random.default_rng(0))
        batches = list(islice(method.batches(tasks[: seen + 1], 5, np.random.default_rng(0)), 60))
        assert all(len(batch.inputs.unique()) == 10 for batch in batches)
        old = torch.cat([batch.inputs[:5, 0] for batch in batches]).unique().long()
        assert labels[old].bincount().tolist() == [6 // seen] * 2 * seen
        kept.append({n for n in old.tolist() if n < 100})
    assert kept[1] < kept[0]


def test_gem():
    # Over both rows of the weights, GGᵀ is 2 and Gg is -2. With the ridge, v is 2 / 2.001.
    assert gradient(GEM(5, 0), OLD, NEW) == [1 - 2 / 2.001, 1]
    assert gradient(GEM(5, 1.5), OLD, NEW) == [-0.5, 1]
    assert gradient(GEM(5, 0.5), task([2, 0], label=1), NEW) == [1, 1]
    # (0, 1) would conflict with a second memory, whose gradient is (1, -1), so both bind:
    # 2.001 v₁ - 2 v₂ = 2 and -2 v₁ + 4.001 v₂ = 0.
    first, second = 8.002 / 4.006001, 4 / 4.006001
    assert gradient(GEM(5, 0), OLD, task([-2, 2]), NEW) == [1 - first + second, 1 - second]


def test_gems_ridge_limits_the_share_of_a_short_old_gradient():
    """v is 0.01 / (0.0001 + 0.001). Without the ridge it would be 100."""
    found = project(torch.tensor([1.0, 1.0]), torch.tensor([[-0.01, 0.0]]), 0.5)
    assert found.tolist() == pytest.approx([10 / 11, 1])


def solve_by_enumeration(quadratic, linear, least):
    """Minimise vᵀ quadratic v / 2 + linear · v over v ≥ least, by trying each set of bounds."""
    for choice in product([False, True], repeat=len(linear)):
        free, v = np.array(choice), np.full(len(linear), float(least))
        v[free] -= np.linalg.solve(quadratic[free][:, free], (quadratic @ v + linear)[free])
        if (v >= least).all() and ((quadratic @ v + linear)[~free] >= 0).all():
            return v
    raise AssertionError("no point meets the conditions of optimality")


@pytest.mark.parametrize("margin", [0, 0.5])
@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_gems_projection_solves_its_authors_problem(margin, scale):
    """The old gradients are long, short, nearly opposed and zero."""
    rng = np.random.default_rng(0)
    for _ in range(10):
        g = scale * rng.normal(size=6)
        old = scale * rng.normal(size=(5, 6)) * [[1], [10], [0.01], [0.01], [0]]
        old[3] -= old[0]
        old[1] *= -np.sign(old[1] @ g)  # There is a conflict.
        v = solve_by_enumeration(old @ old.T + 1e-3 * np.eye(5), old @ g, margin)
        found = project(torch.tensor(g), torch.tensor(old), margin)
        np.testing.assert_allclose(found, g + v @ old, atol=1e-6 * scale)


def test_gem_copes_with_the_gradients_of_a_diverging_run():
    g, twice = torch.tensor([1.0, 1.0]), torch.tensor([[-1.0, 0.0], [-1.0, 0.0]])
    assert (project(1e15 * g, 1e15 * twice, 0) / 1e15).tolist() == pytest.approx([0, 1], abs=1e-6)
    assert torch.equal(project(g, torch.inf * twice, 0.5), g)


def test_agem():
    assert gradient(AGEM(5, 5), OLD, NEW) == [0, 1]
    assert gradient(AGEM(5, 5), task([2, 0], label=1), NEW) == [1, 1]
    # The memories' mean gradient r is (-1, -1/2), so g - (g·r / r·r) r = (1, 1) + 1.2 r.
    assert gradient(AGEM(5, 5), OLD, task([2, 2]), NEW) == [-0.2, 0.4]


def test_ewc_sums_a_penalty_per_task():
    """With equal rows each class has probability 1/2, and F is x²/4 whichever label is drawn."""
    model, method = linear(), EWC(strength=3, samples=9)
    tasks = [task([2, 0], [-2, 4]), task([4, 2]), task([0, 0])]  # F is (1, 2), then (4, 1).
    for seen, weight in ((1, 1.0), (2, 5.0)):
        method.end_task(model, tasks[:seen], np.random.default_rng(0))
        nn.init.constant_(model.weight, weight)
    loss, row = update(method, model, tasks)
    assert row == pytest.approx([3 * (1 * 5 + 4 * 4), 3 * (2 * 5 + 1 * 4)])
    assert loss == pytest.approx(math.log(2) + 3 / 2 * 2 * (3 * 25 + 5 * 16))


def test_ewcs_penalty_stays_with_its_parameters_when_others_are_frozen_or_unfrozen():
    """F is 1/4 for each bias, and (1, 0) for each row of the weights."""
    model, method, tasks = nn.Linear(2, 2), EWC(strength=2, samples=1), [task([2, 0])] * 3

    def penalty_at(weight, bias):
        nn.init.constant_(model.weight, weight)
        nn.init.constant_(model.bias, bias)
        return method.loss(model, Batch.of([task([0, 0])], [np.arange(1)])).item() - math.log(2)

    penalty_at(0, 0)
    model.weight.requires_grad_(False)
    method.end_task(model, tasks[:1], np.random.default_rng(0))
    model.weight.requires_grad_(True)
    model.bias.requires_grad_(False)
    assert penalty_at(5, 2) == pytest.approx(2 * 2**2 / 4)
    method.end_task(model, tasks[:2], np.random.default_rng(0))
    model.bias.requires_grad_(True)
    assert penalty_at(8, 4) == pytest.approx(2 * 4**2 / 4 + 2 * 3**2)


def test_ewcs_fisher_draws_labels_from_the_model():
    model, method = linear(), EWC(1, 1500)
    model.weight.data[0, 0] = math.log(4)  # p = 0.8: Fisher 0.16; with the true label, 0.04.
    learn(method, model, [task([1, 0], copies=1500)])
    assert method.fisher[0].item() == pytest.approx(0.16, abs=0.02)


def test_lwf_distils_the_old_outputs_at_a_temperature():
    model, method = linear(4), LwF(strength=3, temperature=2)
    old, new = replace(task([1, 0], [0, 1]), labels=torch.tensor([0, 1])), task([1, 0], label=2)
    model.weight.data[0, 0] = math.log(16)  # Softened, the old classes have 4/5 and 1/5.
    learn(method, model, [old])
    nn.init.zeros_(model.weight)
    loss, row = update(method, model, [old, new])
    assert row == pytest.approx([1 / 4 + 3 * (0.5 - 0.8) / 2, 0])
    assert loss == pytest.approx(math.log(4) + 3 * (0.8 * math.log(1.6) + 0.2 * math.log(0.4)))
    headed = replace(new, outputs=torch.tensor([False, False, True, True]))
    assert update(method, model, [old, headed])[1] == pytest.approx([3 * (0.5 - 0.8) / 2, 0])


def test_every_method_trains_the_first_task_alike_and_replay_remembers_it():
    schedule = "scenario=split_class", "scenario.tasks=2", "scenario.steps_per_task=30"
    names = ("finetune", "joint", "replay", "gem", "agem", "ewc", "lwf")
    runs = {
        n: small_run(f"method={n}", *schedule, "model.hidden=[20]", "eval.every=10") for n in names
    }
    assert len({run.curves.values[:4].tobytes() for run in runs.values()}) == 1
    assert runs["finetune"].curves.values[-1, 0] < 30 < 90 < runs["replay"].curves.values[-1, 0]
