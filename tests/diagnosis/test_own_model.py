"""Most batches here hold all the data, so every order gives what a plain loop does."""

import copy
import random

import numpy as np
import pytest
import torch
from schedulefree import AdamWScheduleFree
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR, ReduceLROnPlateau
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset
from tqdm import tqdm

import stability_gap
from stability_gap import InputError
from stability_gap.diagnosis import arms
from stability_gap.diagnosis.engine import ArmRunner
from stability_gap.diagnosis.optimization import Optimization
from stability_gap.diagnosis.own_model import ModelSwitch
from stability_gap.diagnosis.training_data import read_training_data

SIZE = 24
STEPS = 4
QUICK = {"steps": STEPS, "orders": 2, "output_dir": None, "progress": False, "score": "loss"}


def task(seed, offset=0.0):
    rng = torch.Generator().manual_seed(seed)
    labels = torch.arange(SIZE) % 3
    centres = 2 * torch.randn(3, 6, generator=rng)
    return centres[labels] + torch.randn(SIZE, 6, generator=rng) + offset, labels


OLD = task(0)
NEW = task(1)
DATA = {"old_train": OLD, "old_test": OLD, "new_train": NEW, "new_test": NEW}


def trained(make_optimizer, norm=nn.Identity, steps=20):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8, bias=False), norm(8), nn.Tanh(), nn.Linear(8, 3))
    optimizer = make_optimizer(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        cross_entropy(model(OLD[0]), OLD[1]).backward()
        optimizer.step()
    return model, optimizer


def heavy_sgd(parameters):
    return SGD(parameters, 0.1, momentum=0.9)


def adam(parameters):
    return Adam(parameters, 0.1)


def old_loss(model):
    with torch.no_grad():
        return float(cross_entropy(copy.deepcopy(model).eval()(OLD[0]), OLD[1]))


def plain_loop(model, optimizer, scheduler=None, steps=STEPS, new=NEW, every=1):
    losses = [old_loss(model)]
    inputs, labels = map(torch.cat, zip(OLD, new, strict=True))
    for step in range(1, steps * every + 1):
        optimizer.zero_grad()
        cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        if step % every == 0:
            losses.append(old_loss(model))
            if scheduler:
                scheduler.step()
    return pytest.approx(losses, rel=2e-3)


def switch_of(model, optimizer, scheduler=None, lr_before=None, sizes=(SIZE, SIZE)):
    optimization = Optimization(model, optimizer, scheduler, lr_before, None)
    return ModelSwitch(optimization, DATA, None, "loss", None, sizes, None)


def losses_of(switch, arm):
    return list(-ArmRunner(switch, 1, None, tqdm(disable=True)).run(arm, STEPS).old[0])


def warm_up(optimizer):
    return LambdaLR(optimizer, lambda step: 0.5 + step)


@pytest.mark.parametrize(
    ("arm", "changes", "loop"),
    [
        (arms.PLAIN, {}, {}),
        (arms.RESTART_ONLY, {}, {"new": OLD}),
        (arms.LARGER_OLD_BATCH, {}, {}),
        (arms.ladder(3), {"lr": 0.1 / 3}, {"every": 3}),
        (arms.NO_MOMENTUM, {"lr": 1.0, "momentum": 0}, {}),
        (arms.RATE_0, {"lr": 0.0}, {}),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_an_arm_is_the_plain_loop_with_its_one_change(arm, changes, loop):
    model, optimizer = trained(heavy_sgd, nn.BatchNorm1d)
    found = losses_of(switch_of(model, optimizer, warm_up(optimizer)), arm)
    model, optimizer = trained(heavy_sgd, nn.BatchNorm1d)
    optimizer.param_groups[0].update(changes)
    assert found == plain_loop(model, optimizer, warm_up(optimizer), **loop)


def test_the_control_holds_the_rate_from_before_the_switch():
    model, optimizer = trained(heavy_sgd)
    switch = switch_of(model, optimizer, LambdaLR(optimizer, lambda step: 5), lr_before=0.1)
    assert switch.restarts
    assert losses_of(switch, arms.CONTROL) == plain_loop(*trained(heavy_sgd), new=OLD)


@pytest.mark.parametrize(
    ("kind", "make_optimizer", "scheduled"),
    [
        ("lower_rate", adam, False),
        ("lower_rate", adam, True),
        ("no_momentum", heavy_sgd, False),
        ("no_momentum", adam, False),
        ("emptied", heavy_sgd, False),
        ("reset_second", adam, False),
        ("freeze_batch_norm", adam, False),
    ],
)
def test_the_printed_lines_give_the_remedys_curve_in_a_plain_loop(kind, make_optimizer, scheduled):
    model, optimizer = trained(make_optimizer, nn.BatchNorm1d)
    scheduler = warm_up(optimizer) if scheduled else None
    switch = switch_of(model, optimizer, scheduler)
    remedy = switch.remedy(kind, optimizer, 3, STEPS)
    found = losses_of(switch, arms.Arm("remedy", "", remedy=remedy))
    assert found != pytest.approx(losses_of(switch, arms.PLAIN), rel=2e-3)
    exec(remedy.code, {"torch": torch, "model": model, "optimizer": optimizer})
    assert found == plain_loop(model, optimizer, scheduler)


@pytest.mark.parametrize(
    ("kind", "sizes", "wanted"),
    [
        ("ramp", (4, 8), [12, 12, 12, 12, 0, 2, 4, 6]),
        ("ramp", (0, 8), [16, 16, 16, 16, 8, 8, 8, 8]),
        ("more_old", (1, 20), [40, 40, 40, 40, 20, 20, 20, 20]),
    ],
)
def test_the_printed_batch_sizes_are_those_that_are_trained_on(kind, sizes, wanted):
    model, optimizer = trained(adam, steps=1)
    batches = []
    model.register_forward_pre_hook(lambda _, given: batches.append(given[0]))
    switch = switch_of(model, optimizer, sizes=sizes)
    arm = arms.Arm("remedy", "", remedy=switch.remedy(kind, optimizer, 3, STEPS))
    with switch.trial(arm, 1) as trial:
        for _ in range(STEPS):
            trial.update()
        new = [int(torch.isin(batch[:, 0], NEW[0][:, 0]).sum()) for batch in batches]
        assert [*map(len, batches), *new] == wanted


def test_moved_statistics_are_named_and_the_layers_add_up():
    model, optimizer = trained(adam, nn.BatchNorm1d, steps=60)
    optimizer = SGD(model.parameters(), 0.001)
    moved = task(0, offset=6)
    data = DATA | {"new_train": moved, "new_test": moved}
    found = stability_gap.diagnose(model, optimizer, **data, **QUICK, batch_size=(SIZE, SIZE))
    record = found.record
    assert found.cause == "batch_norm"
    assert record["remedy"]["remedied"]["depth"]["mean"] < record["gap"]["mean"] / 10
    assert "layer.eval()" in str(found)
    rises = {layer["name"]: layer["rise"]["mean"] for layer in record["layers"]}
    assert sum(rises.values()) == pytest.approx(record["loss_rise"]["mean"], rel=1e-3)
    assert max(rises, key=rises.get) == "running statistics"


def test_a_fresh_optimizer_on_the_same_data_is_a_restart_and_going_on_is_no_gap():
    model, optimizer = trained(adam)
    same = DATA | {"new_train": OLD, "new_test": OLD, "batch_size": (SIZE, SIZE)}
    assert stability_gap.diagnose(model, optimizer, **same, **QUICK).cause == "none"
    fresh = Adam(model.parameters(), 2.0)
    found = stability_gap.diagnose(model, fresh, **same, **QUICK)
    assert found.cause == "restart"
    rises = [layer["rise"]["mean"] for layer in found.record["layers"]]
    assert sum(rises) == pytest.approx(found.record["loss_rise"]["mean"], rel=0.03)


def test_a_rate_that_ruins_the_control_too_is_not_called_no_gap():
    model, _ = trained(adam, steps=3)
    same = DATA | {"new_train": OLD, "new_test": OLD, "batch_size": (SIZE, SIZE)}
    optimizer = SGD(model.parameters(), 30.0)
    found = stability_gap.diagnose(model, optimizer, **same, **QUICK)
    assert found.cause == "undecided"
    assert "lr_before" in str(found)
    assert (
        stability_gap.diagnose(model, optimizer, **same, **QUICK, lr_before=0.1).cause == "restart"
    )


def test_a_refreshed_second_moment_is_that_of_the_new_mixture():
    model, optimizer = trained(lambda parameters: Adam(parameters, 0.1, betas=(0.0, 0.5)), steps=40)
    switch = switch_of(model, optimizer)
    (arm,) = (arm for arm in arms.choose_arms(switch)[0] if arm.cause == "second_moment")
    inputs, labels = map(torch.cat, zip(OLD, NEW, strict=True))
    weight = model[0].weight
    (gradient,) = torch.autograd.grad(cross_entropy(model(inputs), labels), weight)
    wanted = optimizer.state[weight]["exp_avg_sq"].maximum(gradient.square())
    with switch.trial(arm, 1):
        torch.testing.assert_close(optimizer.state[weight]["exp_avg_sq"], wanted)


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_of_the_users_is_changed(fails):
    model, optimizer = trained(adam, nn.BatchNorm1d)
    model.insert(2, nn.Dropout(0.1)).eval()
    scheduler = OneCycleLR(optimizer, 1.0, total_steps=STEPS + 2)
    shuffler = torch.Generator()
    loader = DataLoader(TensorDataset(*NEW), 8, shuffle=True, generator=shuffler)
    calls = iter(range(30 if fails else 10**6))

    def loss(outputs, labels):
        next(calls, None) is not None or 1 / 0
        return cross_entropy(outputs, labels)

    def snapshot():
        tensors = [model.state_dict(), optimizer.state_dict()["state"], shuffler.get_state()]
        tensors += [[weight.grad for weight in model.parameters()], torch.get_rng_state()]
        others = [optimizer.state_dict()["param_groups"], scheduler.state_dict(), random.getstate()]
        others += [np.random.get_state()[1].tolist(), [m.training for m in model.modules()]]
        return copy.deepcopy((tensors, [*others, len(optimizer._optimizer_step_pre_hooks)]))

    tensors, others = snapshot()
    arguments = DATA | QUICK | {"new_train": loader, "scheduler": scheduler, "loss": loss}
    if fails:
        with pytest.raises(ZeroDivisionError):
            stability_gap.diagnose(model, optimizer, **arguments)
    else:
        assert stability_gap.diagnose(model, optimizer, **arguments).record["gap"]["mean"] > 0
    torch.testing.assert_close(snapshot()[0], tensors, rtol=0, atol=0)
    assert snapshot()[1] == others


def test_training_data_of_every_kind_give_the_same_batch():
    inputs, labels = OLD
    dicts = [{"x": x, "label": int(label)} for x, label in zip(inputs, labels, strict=True)]
    padded = TensorDataset(torch.cat([inputs, -inputs]), torch.cat([labels, labels]))
    batches = list(zip(inputs.split(8), labels.split(8), strict=True))
    kinds = [
        (OLD, SIZE),
        (TensorDataset(*OLD), 32),
        (DataLoader(dicts, 6, shuffle=True), 6),
        (DataLoader(padded, 5, sampler=SubsetRandomSampler(range(SIZE))), 5),
        ({"x": inputs, "y": labels}, SIZE),
        (batches, 8),
        (iter(batches), 8),
    ]
    rows = np.random.default_rng(3).choice(SIZE, 7, replace=False)
    for data, batch_size in kinds:
        read = read_training_data(data)
        batch = read.draw(7, np.random.default_rng(3))
        assert read.batch_size == batch_size
        assert torch.equal(batch.inputs["x"] if batch.label_key else batch.inputs, inputs[rows])
        assert torch.equal(batch.labels, labels[rows])


class Bigrams(nn.Embedding):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids)


def test_padded_texts_are_trained_on_their_next_tokens():
    def pad(texts):
        tokens = nn.utils.rnn.pad_sequence(texts, batch_first=True)
        return {"input_ids": tokens, "attention_mask": (tokens > 0).long()}

    old = [torch.tensor([1, 2, 3]), torch.tensor([2, 3])]
    new = [torch.tensor([1, 3, 2, 1]), torch.tensor([2, 1])]
    model = Bigrams(4, 4, _weight=torch.zeros(4, 4))
    data = {key: DataLoader(old if "old" in key else new, 2, collate_fn=pad) for key in DATA}
    optimization = Optimization(model, SGD(model.parameters(), 1.0), None, None, None)
    switch = ModelSwitch(optimization, data, None, None, None, None, None)
    assert switch.score.name == "loss"
    with switch.trial(arms.PLAIN, 1) as trial:
        trial.update()
        # After a 2 come two 3s among 3 old tokens, and two 1s among 4 new ones. Each half counts.
        wanted = (torch.eye(4)[3] - 0.25) * 2 / 3 / 2 + (torch.eye(4)[1] - 0.25) * 2 / 4 / 2
        torch.testing.assert_close(model.weight[2], wanted)


def test_a_schedule_free_optimizer_is_scored_at_its_average():
    def make_optimizer(parameters):
        optimizer = AdamWScheduleFree(parameters, 0.05)
        optimizer.train()
        return optimizer

    model, optimizer = trained(make_optimizer)
    found = losses_of(switch_of(model, optimizer), arms.PLAIN)
    plain_loop(model, optimizer)
    optimizer.eval()
    assert found[-1] == pytest.approx(old_loss(model), rel=1e-3)


def test_weights_outside_the_optimizer_count_as_frozen():
    model, _ = trained(adam)
    found = stability_gap.diagnose(model, SGD(model[-1].parameters(), 5.0), **DATA, **QUICK)
    assert [layer["name"] for layer in found.record["layers"]] == ["3"]
    assert all(weight.requires_grad for weight in model.parameters())


def test_divergence_shows_under_an_accuracy():
    def loss(outputs, labels):
        return cross_entropy(outputs, labels) * torch.inf

    options = QUICK | {"score": "accuracy", "loss": loss}
    record = stability_gap.diagnose(*trained(heavy_sgd), **DATA, **options).record
    before, *after = record["arms"][1]["curves"]["old"]
    assert after == [None] * STEPS
    assert record["arms"][1]["depth"]["mean"] == before
    assert "diverged" in record["notes"][-1]


def test_forward_is_told_each_examples_task():
    def forward(model, inputs, task):
        assert torch.isin(inputs[:, 0], (OLD, NEW)[task][0][:, 0]).all()
        return model(inputs)

    found = stability_gap.diagnose(*trained(heavy_sgd), **DATA, **QUICK, forward=forward)
    assert found.record["gap"]["mean"] > 0


def test_a_regression_is_scored_by_its_own_loss():
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    old = torch.ones(2, 1), torch.ones(2)
    new = torch.ones(2, 1), torch.full([2], 3.0)
    data = {key: old if "old" in key else new for key in DATA}
    options = QUICK | {"score": None, "tolerance": 0.1}
    found = stability_gap.diagnose(
        model, SGD([model.weight], 0.1), **data, **options, loss=mse_loss
    )
    # The weight goes from 1 towards 2, by a fifth of the rest in each step.
    wanted = [(1 - 0.8**step) ** 2 for step in range(STEPS + 1)]
    assert found.record["arms"][1]["curves"]["old"] == pytest.approx(wanted, abs=1e-6)
    assert found.cause == "path"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda o: {"optimizer": SGD(nn.Linear(1, 1).parameters())}, "not the model's"),
        (lambda o: {"scheduler": ReduceLROnPlateau(o)}, "steps after each update"),
        (lambda o: {"scheduler": warm_up(SGD(nn.Linear(1, 1).parameters()))}, "another optimizer"),
        (lambda o: {"batch_size": 32}, "old and the new examples"),
        (lambda o: {"new_train": TensorDataset(torch.zeros(0))}, "new_train cannot be used"),
        (lambda o: {"orders": 1}, "orders"),
        (lambda o: {"old_test": (OLD[0] * torch.nan, OLD[1])}, "not finite before the switch"),
    ],
)
def test_bad_input_is_refused_by_its_name(change, message):
    model, optimizer = trained(adam, steps=1)
    arguments = {"optimizer": optimizer} | DATA | QUICK | change(optimizer)
    with pytest.raises(InputError, match=message):
        stability_gap.diagnose(model, **arguments)
