"""Muon against its equations, and AdamW against torch's own."""

import copy
import io

import pytest
import torch
from torch import nn

from stability_gap import train
from stability_gap.errors import InputError
from stability_gap.models import resnet18
from stability_gap.optimizers import Muon, moments
from stability_gap.optimizers.composites import leaves
from stability_gap.runs import store

LR, ADAMW_LR, DECAY, MOMENTUM = 0.02, 0.003, 0.5, 0.8


def muon(model, **more):
    return Muon(model.parameters(), LR, ADAMW_LR, DECAY, momentum=MOMENTUM, **more)


def network():
    """Its hidden weights flatten to a wide and to a tall matrix."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 6, 3), nn.Flatten(), nn.Linear(6, 24), nn.Linear(24, 4))


def step(model, optimizer, seed):
    """Update by random gradients that depend on `seed` alone, in each parameter's layout."""
    rng = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        values = torch.randn(parameter.shape, generator=rng)
        if parameter.requires_grad:
            parameter.grad = torch.empty_like(parameter).copy_(values)
    optimizer.step()


def orthogonalised(matrix):
    """Newton-Schulz as five rounds of its polynomial on the singular values, in float64."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values @ right).float()


def shapes(part):
    return [tuple(parameter.shape) for parameter in part.param_groups[0]["params"]]


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("layer", [0, 2])
def test_hidden_weights_follow_muons_equations(layer, layout):
    model = network().to(memory_format=layout)
    optimizer, weight, momentum = muon(model), model[layer].weight, 0
    for seed in range(3):
        weight.data.mul_(2)  # As a user's hook might, between two updates.
        before = weight.detach().clone()
        step(model, optimizer, seed)
        gradient = weight.grad.flatten(1)
        momentum = MOMENTUM * momentum + gradient
        rows, columns = gradient.shape
        expected = orthogonalised(gradient + MOMENTUM * momentum) * max(1, rows / columns) ** 0.5
        found = ((1 - LR * DECAY) * before - weight.detach()).flatten(1) / LR
        assert (found - expected).norm() < 0.05 * expected.norm()  # torch iterates in bfloat16.


def test_the_head_and_the_biases_follow_adamw():
    ours, theirs = network(), network()
    optimizers = muon(ours), torch.optim.AdamW(theirs.parameters(), ADAMW_LR, weight_decay=DECAY)
    for seed in range(3):
        step(ours, optimizers[0], seed)
        step(theirs, optimizers[1], seed)
    same = [name for name, p in ours.named_parameters() if p.equal(theirs.get_parameter(name))]
    assert same == ["0.bias", "2.bias", "3.weight", "3.bias"]


def test_muon_trains_all_twenty_convolutions_of_a_resnet():
    hidden, rest = leaves(muon(resnet18((1, 28, 28), 10, 2)))
    assert len(shapes(hidden)) == 20
    assert [shape for shape in shapes(rest) if len(shape) > 1] == [(10, 16)]


@pytest.mark.parametrize(
    ("positions", "expected"),
    [([0, -1], [(5, 4)]), ([0, -3], [(5, 4), (3, 5)]), ([], [(9, 4), (5, 4), (3, 5)])],
)
def test_the_user_chooses_adamws_weights(positions, expected):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 5), nn.Linear(5, 3))
    hidden, rest = leaves(muon(model, adamw_weights=positions))
    assert shapes(hidden) == expected
    assert len(shapes(rest)) == 5 - len(expected)


@pytest.mark.parametrize("positions", [[3], [-4], [0.5], ["head"], -1, "0", None])
def test_positions_that_name_no_weight_are_refused(positions):
    with pytest.raises(InputError, match="adamw_weights"):
        muon(network(), adamw_weights=positions)


def test_a_model_with_only_a_head_is_adamws_and_warns():
    ours = nn.Linear(5, 3)
    theirs = copy.deepcopy(ours)
    with pytest.warns(UserWarning, match="no hidden weights"):
        step(ours, muon(ours), 0)
    step(theirs, torch.optim.AdamW(theirs.parameters(), ADAMW_LR, weight_decay=DECAY), 0)
    assert_same_weights(ours, theirs)


def test_frozen_layers_stay_and_a_frozen_head_is_still_the_head():
    frozen, free, start = network(), network(), network()
    for layer in (0, 3):
        frozen[layer].requires_grad_(False)
    for model in (frozen, free):
        step(model, muon(model), 0)
    for layer, expected in ((0, start), (2, free), (3, start)):
        assert_same_weights(frozen[layer], expected[layer])


def test_a_saved_state_resumes_to_the_same_weights():
    whole, resumed, file = network(), network(), io.BytesIO()
    first, second = muon(whole), muon(resumed)
    step(whole, first, 0)
    torch.save(first.state_dict(), file)
    file.seek(0)
    second.load_state_dict(torch.load(file))
    resumed.load_state_dict(whole.state_dict())
    step(whole, first, 1)
    step(resumed, second, 1)
    assert_same_weights(whole, resumed)


def test_a_state_that_shared_the_weights_otherwise_is_refused():
    """Its groups are as long as ours, so torch would load it."""
    state = muon(network(), adamw_weights=[0]).state_dict()
    for saved in (state, {"parts": state["parts"]}):
        with pytest.raises(ValueError, match="other weights"):
            muon(network()).load_state_dict(saved)


def test_reset_first_drops_the_momentum_of_kernels_too():
    model = network()
    optimizer = muon(model)
    step(model, optimizer, 0)
    assert moments.can_reset(optimizer, moments.FIRST)
    moments.reset(optimizer, moments.FIRST)
    fresh = copy.deepcopy(model)
    step(model, optimizer, 1)
    step(fresh, muon(fresh), 1)
    assert all(model[layer].weight.equal(fresh[layer].weight) for layer in (0, 2))


def test_a_schedule_reaches_every_parameter_through_the_leaves():
    model = network()
    optimizer = muon(model)
    for leaf in leaves(optimizer):
        leaf.param_groups[0]["lr"] = 0.0
    step(model, optimizer, 0)
    assert_same_weights(model, network())


def test_the_override_works_from_the_command_line(call, tmp_path):
    """With the head under Muon as well, it must end on other weights."""
    settings = (
        "optimizer=muon model=cnn model.channels=[2] model.hidden=[8] scenario.angles=[0,50]"
        " scenario.steps_per_task=2 eval.samples=50 switch=reset_first schedule.warmup=2 threads=1"
    )
    for more in ([], ["+optimizer.adamw_weights=[]"]):
        done = call(train.main, "-m", "hydra/launcher=basic", *settings.split(), *more)
        assert done.status == 0, done.err
    runs = [store.read_run(folder) for folder in store.find_runs([tmp_path])]
    assert len({run.record["weights_sha256"] for run in runs}) == 2
