"""Each mitigation on numbers that fit on paper."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close

from stability_gap.data import Examples
from stability_gap.methods import Batch, Joint
from stability_gap.methods.reservoir import INCOMING, LABELLED
from stability_gap.mitigations import (
    ERACE,
    LPR,
    NGM,
    AdaptiveCurriculum,
    Balanced,
    Curriculum,
    MitigationContext,
    Mitigator,
    NearestClassMean,
    NeuronalDecay,
    Projection,
)


def layer(weight, bias=None):
    linear = nn.Linear(len(weight[0]), len(weight), bias is not None)
    linear.weight.data = tensor(weight).float()
    if bias is not None:
        linear.bias.data = tensor(bias).float()
    return linear


def examples(*labels, inputs=2):
    return Examples(torch.ones(len(labels), inputs), tensor(labels), (inputs,))


def context(model, task=2, step=0):
    return MitigationContext(model, task, step, old_inputs=None)


class Plane:
    """Two weights after a switch, under losses whose gradients are given."""

    def __init__(self, *mitigations, old_inputs=None):
        self.model = layer([[0, 0]])
        self.mitigator = Mitigator(self.model, mitigations)
        self.mitigator.switch(old_inputs)

    def __call__(self, *gradients, weights=None):
        self.model.zero_grad()
        self.mitigator.backward([self.model(tensor(g).float()).sum() for g in gradients], weights)
        return pytest.approx(self.model.weight.grad[0].tolist(), abs=1e-5)


def test_the_curriculum_rises_from_0_at_each_switch():
    update = Plane(Curriculum(steps=4))
    for new in (0, 2, 4, 6, 8, 8):
        assert update([1, 0], [0, 8]) == [1, new]
    update.mitigator.switch()
    assert update([1, 0], [0, 8]) == [1, 0]


def test_the_adaptive_curriculum_averages_the_ratio_and_clips_only_its_use():
    update = Plane(AdaptiveCurriculum(floor=0.2, momentum=0.5))
    assert update([1, 0], [0, 4]) == [1, 0.2 * 4]  # r = 0.125
    assert update([3, 0], [0, 4]) == [3, 0.4375 * 4]
    assert update([12, 0], [0, 4]) == [12, 4]  # r = 1.71875
    assert update([5, 0], [0, 0]) == [5, 0]  # No ratio.
    assert update([0, 0], [0, 4]) == [0, 0.859375 * 4]
    update.mitigator.switch()
    assert update([2, 0], [0, 4]) == [2, 0.25 * 4]


def test_balanced_gradients_have_length_1_and_a_curriculum_still_counts():
    assert Plane(Balanced())([3, 0], [0, 40]) == [0.5**0.5, 0.5**0.5]
    update = Plane(Balanced(), Curriculum(steps=4))
    found = [update([3, 0], [0, 40]) for _ in range(4)]
    assert (found[0], found[3]) == ([1, 0], [0.8, 0.6])  # (1, 0.75) / 1.25


@pytest.mark.parametrize(("only_new", "wanted"), [(False, [3, 1]), (True, [5, 4.6])])
def test_lpr_damps_each_direction_by_the_old_inputs_in_it(only_new, wanted):
    old = tensor([[1.0, 0], [0, 2]])  # I + 2 ZᵀZ / 2 = diag(2, 5)
    update = Plane(LPR(strength=2, only_new=only_new), old_inputs=old)
    assert update([4, 4.5], [2, 0.5]) == wanted


def test_lpr_fades_at_its_estimates():
    update = Plane(LPR(strength=2, every=2, fade=3), old_inputs=tensor([[1.0, 0]]))
    for strength in (2, 2, 2 / 3, 0):
        assert update([1, 1], [0, 0]) == [1 / (1 + strength), 1]


def test_lpr_takes_a_convolutions_patches_and_a_1_for_its_bias():
    model = nn.Conv2d(1, 1, (1, 2))
    mitigator = Mitigator(model, [LPR(strength=2)])
    # The patches (1, 0, 1) and (0, 0, 1) give I + ZᵀZ = [[2, 0, 1], [0, 1, 0], [1, 0, 3]].
    mitigator.switch(tensor([[[[1.0, 0, 0]]]]))
    mitigator.backward([5 * model.weight.sum(), 10 * model.bias.sum()])
    assert_close(model.weight.grad.flatten(), tensor([1.0, 5]))
    assert_close(model.bias.grad, tensor([3.0]))


def test_agem_removes_only_a_conflict():
    update = Plane(Projection("agem", reweight=False))
    assert update([2, 0], [-6, 4], weights=[0.5, 0.5]) == [0, 2]
    assert update([2, 0], [-1, 4], weights=[0.5, 0.5]) == [0.5, 2]


def test_gem_has_a_constraint_and_a_margin_per_old_task():
    update = Plane(Projection("gem", margin=0.5, reweight=False))
    # g = (-2, 1). The first task needs v = 2 / 1.001, and the second gets the margin.
    found = update([1, 0], [0, 2], [-4.5, 1], weights=[0.25, 0.25, 0.5])
    assert found == [-2 + 2 / 1.001, 1 + 0.5 * 2]


def test_the_projection_gives_the_new_task_a_share_of_1_in_t():
    batch = Batch(torch.zeros(6, 2), torch.zeros(6).long(), sizes=(1, 2, 1, 2))
    found = Projection().batch(batch, context(None, task=4))
    assert_close(found.weights, tensor([3 / 16] * 4 + [1 / 8] * 2))
    uneven = replace(batch, weights=tensor([1.0, 1, 1, 3, 0, 0]))  # As DER++'s are.
    found = Projection().batch(uneven, context(None, task=4))
    assert_close(found.weights, tensor([1 / 8] * 3 + [3 / 8] + [1 / 8] * 2))


def test_neuronal_decay_sums_the_squares_after_each_relu():
    model = nn.Sequential(layer([[1, 0], [0, -1]]), nn.ReLU(), layer([[2, 0]]), nn.ReLU())
    model.append(layer([[10]]))
    inputs = tensor([[1.0, 2], [3, -1]])  # The activations are 1, 0, 3, 1, and then 2, 6.
    loss = NeuronalDecay(0.5).loss(lambda: model(inputs).mean(), context(model))
    assert loss.item() == 40 + 0.5 * (11 + 40)


def test_ngm_raises_the_weights_gain_by_the_last_entropy():
    model, ngm = nn.Sequential(layer([[1, 1]], [1]), layer([[1], [1]], [0, 0])), NGM(0.5, 0.9)
    ngm.check(nn.Sequential(layer([[1, 1]]), layer([[1], [1]])), Joint(), [examples(0, 1)])
    rise = 0.5 * math.log(2)  # Both outputs are always equal.
    for gain in (1, 1 + rise, 1 + 1.9 * rise):
        ngm.start_update(context(model))
        logit = ngm.loss(lambda: model(torch.ones(1, 2))[0, 0], context(model))
        assert logit.item() == pytest.approx(gain * (2 * gain + 1))
    with torch.no_grad():
        assert model(torch.ones(1, 2))[0, 0] == 3
        ngm.readout(model, None)
        assert_close(model(torch.ones(1, 2))[0, 0], logit)


def test_er_ace_hides_other_classes_from_new_examples_alone():
    ace = ERACE()
    ace.check(nn.Linear(2, 5), Joint(), [examples(0, 1), examples(2, 3, 4)])
    batch = Batch(torch.zeros(4, 5), tensor([0, 2, 3, 3]), sizes=(1, 3))
    first, later = (ace.batch(batch, context(None, task)) for task in (1, 2))
    assert first.loss(first.inputs) == pytest.approx(math.log(5))
    assert later.loss(later.inputs) == pytest.approx((math.log(5) + 3 * math.log(2)) / 4)


def test_er_ace_replays_the_newest_task_by_its_share_of_the_updates():
    ace = ERACE()
    ace.check(nn.Linear(2, 3), Joint(), [examples(0), examples(1, 2)])
    logits = tensor([[2.0, 1, 1], [4, 3, 1], [4, 1, 3]]).log()
    batch = Batch(logits, tensor([0, 1, 2]), weights=tensor([0.5, 0.25, 0.25]), sizes=(1, 2))
    # Task 1 lies in the past, and counts as three updates. The inputs are taken as the logits.
    tasks = [examples(*[0] * 9), examples(1, 2)]
    ace.batch(batch, replace(context(None, 2, 0), tasks=tasks))
    batch = ace.batch(batch, replace(context(None, 2, 1), tasks=tasks))
    replayed = -3 / 4 * math.log(2 / 4) - 1 / 4 * math.log(3 / 8)
    assert batch.loss(batch.inputs) == pytest.approx((replayed - math.log(3 / 4)) / 2)


def test_er_ace_masks_no_example_from_a_reservoir():
    ace = ERACE()
    ace.check(nn.Linear(2, 5), Joint(), [examples(0, 1), examples(2, 3, 4)])
    roles = {"role": tensor([LABELLED, INCOMING, INCOMING, LABELLED])}
    batch = Batch(torch.zeros(4, 5), tensor([0, 2, 3, 4]), sizes=(1, 3), extras=roles)
    batch = ace.batch(batch, context(None))
    assert batch.loss(batch.inputs) == pytest.approx((math.log(5) + math.log(2)) / 2)


def test_the_class_means_are_normalised_twice_and_an_unseen_class_never_wins():
    model = nn.Sequential(layer([[9, 9]] * 3, [9] * 3))
    batch = Batch(tensor([[3.0, 4], [10, 0], [0, 2]]), tensor([2, 2, 1]), sizes=(3,))
    with torch.no_grad():
        NearestClassMean().readout(model, lambda count: batch)
    assert_close(model[0].weight[1:], tensor([[0, 1], [2 / 5**0.5, 1 / 5**0.5]]))
    queries = tensor([[1.0, 1], [1, 2], [-9, -9], [0, 0]])
    assert model(queries).argmax(1).tolist() == [2, 1, 1, 1]
