"""The head start, frozen rows and the head's warm-up, by hand and against plain loops."""

import copy

import pytest
import torch
from helpers import small, small_run
from remedies import Tape
from torch import nn, tensor
from torch.nn.functional import cross_entropy, normalize
from torch.testing import assert_close

from stability_gap import InputError
from stability_gap.mitigations import (
    FrozenRows,
    HeadStart,
    HeadWarmup,
    Mitigator,
    init_from_class_means,
)
from stability_gap.training.state import TrainState

SPLIT = ("scenario=split_class", "model.hidden=[8]", "accelerate=false", "method=replay")
HEAVY = ("optimizer.lr=0.1", "optimizer.momentum=0.9", "optimizer.weight_decay=0.1")


def heavy_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)


def test_a_new_row_is_the_mean_of_its_unit_length_features():
    model = nn.Sequential(nn.Dropout(), nn.Linear(2, 3))
    before = copy.deepcopy(model[1])
    batches = [(tensor([[3.0, 4], [0, 2]]), tensor([2, 1])), (tensor([[10.0, 0]]), tensor([2]))]
    init_from_class_means(model, iter(batches))
    assert_close(model[1].weight[1:], tensor([[0, 1], [0.8, 0.4]]))
    assert_close((model[1].weight[0], model[1].bias), (before.weight[0], before.bias))
    assert model.training


def test_the_head_start_sets_only_the_new_classes_rows_at_each_switch():
    run = small(*SPLIT, "mitigation=head_start", "optimizer.lr=0").prepare()
    wanted = run.model[-1].weight.detach().clone()
    state = TrainState(run)
    for number, task in enumerate(run.tasks[1:3], 1):
        state.train(until=4 * number)
        assert_close(run.model[-1].weight, wanted)
        features = normalize(run.model[:-1](task.train.pixels / 255)).detach()
        for label in (2 * number, 2 * number + 1):
            wanted[label] = features[task.train.labels == label].mean(0)
        state.train(until=4 * number + 1)
        assert_close(run.model[-1].weight, wanted)


def test_a_control_brings_no_new_classes_and_is_not_refused():
    given = *SPLIT, "scenario.tasks=2", "branch.task=2", "branch.scenario.control=true"
    mitigated = small_run(*given, "mitigation=head_start")
    assert mitigated.record["weights_sha256"] == small_run(*given).record["weights_sha256"]


@pytest.mark.parametrize("optimizer", ["adamw", "sam", "soap"])
def test_old_rows_stay_put_under_any_optimizer(optimizer):
    given = f"optimizer={optimizer}", "++optimizer.weight_decay=0.1", "mitigation=frozen_rows"
    run = small(*SPLIT, *given).prepare()
    state = TrainState(run)
    state.train(until=4)
    for old in (2, 4):
        before = [parameter.detach().clone() for parameter in run.model[-1].parameters()]
        state.train(until=state.step + 4)
        for now, then in zip(run.model[-1].parameters(), before, strict=True):
            assert torch.equal(now[:old], then[:old])
            assert not torch.equal(now[old : old + 2], then[old : old + 2])


def plain_update(model, optimizer, batch, task, step):
    """Freeze the old rows, and the backbone for two updates, with nothing but PyTorch."""
    old = 2 * (task - 1)
    model[:-1].requires_grad_(task == 1 or step >= 2)
    optimizer.zero_grad()
    batch.loss(model(batch.inputs)).backward()
    kept = [parameter[:old].detach().clone() for parameter in model[-1].parameters()]
    for parameter in model[-1].parameters():
        parameter.grad[:old] = 0
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    for parameter, rows in zip(model[-1].parameters(), kept, strict=True):
        parameter.data[:old] = rows


def test_the_trainer_and_a_mitigator_follow_the_plain_loop():
    chosen = "mitigation=[frozen_rows,head_warmup]", "mitigation.head_warmup.steps=2", "clip=0.5"
    run = small(*SPLIT, *HEAVY, *chosen, "+hooks.tape._target_=remedies.Tape").prepare()
    plain, own = copy.deepcopy(run.model), copy.deepcopy(run.model)
    Tape.updates.clear()
    TrainState(run).train()

    plain_optimizer, optimizer = heavy_sgd(plain), heavy_sgd(own)
    mitigator = Mitigator(own, [FrozenRows(torch.arange(10).view(5, 2)), HeadWarmup(steps=2)])
    for number, (task, batch) in enumerate(Tape.updates):
        plain_update(plain, plain_optimizer, batch, task, number % 4)
        if task > 1 and number % 4 == 0:
            mitigator.switch()
        loss = batch.loss(own(batch.inputs))
        mitigator.backward([loss / 2, loss / 2] if task > 1 else [loss])
        nn.utils.clip_grad_norm_(own.parameters(), 0.5)
        optimizer.step()
    assert_close(run.model.state_dict(), plain.state_dict())
    assert_close(own.state_dict(), plain.state_dict())


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 2)
        self.body = nn.Linear(4, 3)

    def forward(self, inputs):
        return self.head(self.body(inputs))


def test_an_own_loops_head_is_the_layer_that_is_called_last():
    model = HeadFirst()
    mitigator = Mitigator(model, [HeadWarmup()])
    mitigator.switch()
    loss = model(torch.ones(4)).sum()
    model.body(torch.ones(4))  # As gradient checkpointing would.
    mitigator.backward([loss, loss])
    assert model.body.weight.grad is None
    assert_close(model.head.bias.grad, tensor([2.0, 2.0]))
    assert not nn.modules.module._global_forward_hooks


@pytest.mark.parametrize(
    ("mitigation", "advice"),
    [(HeadStart(), "init_from_class_means"), (FrozenRows(), "classes of task 1")],
)
def test_an_own_loop_is_told_what_is_missing(mitigation, advice):
    model = nn.Linear(2, 2)
    loss = cross_entropy(model(torch.ones(2)), tensor(0))
    with pytest.raises(InputError, match=advice):
        mitigator = Mitigator(model, [mitigation])
        mitigator.switch()
        mitigator.backward([loss, loss])
