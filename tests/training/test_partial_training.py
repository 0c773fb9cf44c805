"""Frozen parts, rates by name, accumulation, bfloat16, schedules, and a task in the past."""

import copy
import math

import numpy as np
import pytest
import torch
from helpers import killed_at, small, small_run, trained
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector
from torch.utils._pytree import tree_leaves

from stability_gap import InputError, RunWarning
from stability_gap.runs import store
from stability_gap.runs.measuring import measure_run
from stability_gap.training.state import TrainState

BASE = "model.hidden=[12] scenario.angles=[0,50]"
BATCH_NORM = "model._target_=targets.stochastic data.size=28"


def job(text):
    return small(*BASE.split(), *text.split())


def changes(run):
    """Train the run, and return how far each tensor of its model has moved."""
    before = copy.deepcopy(run.model.state_dict())
    trained(run)
    return {name: value - before[name] for name, value in run.model.state_dict().items()}


def moved(text):
    return {name for name, change in changes(job(text).prepare()).items() if change.any()}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("freeze=[backbone] optimizer=adamw", "3.weight 3.bias"),
        ("freeze=[head,*.bias] method=agem", "1.weight"),
        ("freeze=[1] mitigation=curriculum", "3.weight 3.bias"),
        ("freeze=[backbone] branch.task=2 branch.freeze=[*.weight]", "1.bias 3.weight 3.bias"),
    ],
)
def test_only_what_is_not_frozen_trains(settings, expected):
    assert moved(settings) == set(expected.split())


def test_frozen_batch_norm_keeps_its_statistics_until_a_branch_lets_them_go_on():
    assert not any("running" in name for name in moved(f"{BATCH_NORM} freeze_batch_norm=true"))
    thawed = f"{BATCH_NORM} freeze_batch_norm=true branch.task=2 branch.freeze_batch_norm=false"
    assert changes(job(thawed).prepare())["2.num_batches_tracked"] == 4


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("freeze=[bakbone]", "matches no parameter. Did you mean 'backbone'"),
        ("lr_factors={fc:2}", "'fc' in lr_factors matches no parameter"),
        ("freeze=[*]", "nothing would train"),
        (f"{BATCH_NORM} accumulate=2", "Set freeze_batch_norm=true"),
        ("scenario.steps_per_task=[3,0]", "Only the first tasks may have 0 steps"),
        ("mitigation=ncm scenario.angles=[0,1,2] scenario.steps_per_task=[0,0,3]", "only one task"),
        ("freeze=[1] switch=reset_first branch.task=2 branch.freeze=[]", "no moments yet"),
    ],
)
def test_what_cannot_be_right_is_refused_before_training(settings, cause):
    with pytest.raises(InputError, match=cause):
        job(settings).prepare()


def test_rates_by_name_are_torchs_parameter_groups_and_a_branch_keeps_the_moments():
    settings = "optimizer=adam lr_factors={backbone:0.1,*.bias:3} method=finetune branch.task=2"
    state = TrainState(job(f"{settings} branch.lr_factors={{head:0.5}}").prepare())
    model = copy.deepcopy(state.experiment.model)
    groups = [{"params": [parameter]} for parameter in model.parameters()]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99))
    for step in range(8):
        state.update()
        batch = state._batches._last
        factors = [0.1, 0.3, 1, 3] if step < 4 else [0.1, 0.3, 0.5, 1.5]
        for group, factor in zip(optimizer.param_groups, factors, strict=True):
            group["lr"] = 0.001 * factor
        optimizer.zero_grad()
        cross_entropy(model(batch.inputs), batch.labels).backward()
        optimizer.step()
    torch.testing.assert_close(state.experiment.model.state_dict(), model.state_dict())


@pytest.mark.parametrize("optimizer", ["muon", "sam", "schedulefree", "lion"])
def test_a_factor_scales_the_first_update_of_any_optimizer(optimizer):
    settings = f"optimizer={optimizer} model=cnn model.channels=[2] scenario.steps_per_task=[0,1]"
    plain = changes(job(settings).prepare())
    halved = changes(job(f"{settings} lr_factors={{backbone:0.5}}").prepare())
    head = list(plain)[-2:]
    for name, change in plain.items():
        torch.testing.assert_close(halved[name], change if name in head else change / 2)


@pytest.mark.parametrize(
    "settings",
    [
        "method=replay method.alpha=0.2 clip=0.5",
        "method=ewc method.samples=4 optimizer=sam",
        "method=lwf",
        "method=gem scenario=split_class scenario.tasks=2",
        "mitigation=[curriculum,ngm,neuronal_decay] optimizer.lr=0.01",
        "method=replay mitigation=[projection,er_ace] scenario=split_class scenario.tasks=2",
    ],
)
def test_an_accumulated_update_is_the_unsplit_one_and_no_pass_takes_the_whole_batch(settings):
    given = "model.hidden=[12]", "accelerate=false", "scenario.growing=false", *settings.split()
    whole = TrainState(small(*given).prepare())
    split = TrainState(small(*given, "accumulate=3").prepare())
    sizes = {whole: [], split: []}
    for state, seen in sizes.items():
        state.experiment.model.register_forward_pre_hook(
            lambda model, inputs, seen=seen: seen.append(len(inputs[0]) * torch.is_grad_enabled())
        )
        for _ in range(8):
            state.update()
    weights = [parameters_to_vector(state.experiment.model.parameters()) for state in sizes]
    torch.testing.assert_close(*weights)
    torch.testing.assert_close(split.losses, whole.losses)
    assert max(sizes[split]) <= math.ceil(max(sizes[whole]) / 3)


def test_bfloat16_is_autocast_around_the_forward_pass():
    state = TrainState(job("precision=bf16 optimizer.momentum=0").prepare())
    model = copy.deepcopy(state.experiment.model)
    state.update()
    batch = state._batches._last
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(batch.inputs)
    loss = cross_entropy(logits.float(), batch.labels)
    assert state.losses[0] == loss != cross_entropy(model(batch.inputs), batch.labels)
    loss.backward()
    expected = [parameter - 0.1 * parameter.grad for parameter in model.parameters()]
    torch.testing.assert_close(list(state.experiment.model.parameters()), expected)


@pytest.mark.parametrize(
    ("restart", "shares"),
    [(True, [3, 6, 6, 3, 3, 6, 6, 3]), (False, [3, 6, 6, 5, 4, 3, 2, 1])],
)
def test_a_schedule_starts_anew_in_each_task_or_goes_on(restart, shares):
    settings = f"schedule.warmup=2 schedule.decay=linear schedule.restart={restart}"
    result = trained(
        job(f"{settings} optimizer.momentum=0 optimizer.lr=0.06 probe=update").prepare()
    )
    rates = result.readings["learning rate"]["lr"]
    assert list(rates.values()) == pytest.approx([share / 100 for share in shares])
    assert result.readings["update"]["effective step size"] == pytest.approx(rates, rel=1e-3)


def test_a_checkpoint_leaves_out_the_frozen_weights_that_building_brings_back(tmp_path):
    settings = f"freeze=[backbone] eval.average=0.5 checkpoint_every=3 output_dir={tmp_path}"
    for more, stored in [
        ("", {"3.weight", "3.bias"}),
        (
            "hooks.a._target_=targets.Shrink hooks.a.factor=0.9",
            {"1.weight", "1.bias", "3.weight", "3.bias"},
        ),
    ]:
        run = job(f"{settings} {more}")
        killed_at(run, 7)
        state = torch.load(run.folder / store.CHECKPOINT)["state"]
        assert set(state["model"]) == set(state["average"]) == stored
        record = run.run(run.prepare()).record
        assert record["resumed_at"] == 6
        assert record["weights_sha256"] == trained(run.prepare()).record["weights_sha256"]


def test_a_checkpoint_leaves_out_the_copies_of_frozen_weights_too(tmp_path):
    settings = "freeze=[backbone] method=lwf probe=path scenario.steps_per_task=6"
    run = job(f"{settings} checkpoint_every=3 output_dir={tmp_path}")
    killed_at(run, 10)
    state = torch.load(run.folder / store.CHECKPOINT)["state"]
    shapes = {leaf.shape for leaf in tree_leaves(state) if isinstance(leaf, torch.Tensor)}
    assert (10, 12) in shapes
    assert run.prepare().model[1].weight.shape not in shapes
    resumed = run.run(run.prepare())
    whole = job(f"{settings} output_dir={tmp_path / 'whole'}")
    unbroken = whole.run(whole.prepare())
    assert resumed.record["resumed_at"] == 9
    assert resumed.record["weights_sha256"] == unbroken.record["weights_sha256"]
    assert (run.folder / "probes.csv").read_text() == (whole.folder / "probes.csv").read_text()


def test_a_checkpoint_is_not_put_on_top_of_other_frozen_weights(tmp_path):
    run = job(f"freeze=[backbone] checkpoint_every=3 output_dir={tmp_path}")
    killed_at(run, 7)
    experiment = run.prepare()
    experiment.model[1].bias.data[0] += 1
    with pytest.warns(RunWarning, match="frozen parameter 1.bias has other values"):
        assert run.run(experiment).record["resumed_at"] is None


@pytest.mark.parametrize("method", ["replay", "ewc method.samples=4"])
def test_a_task_in_the_past_gives_the_second_half_of_the_run_that_trained_it(tmp_path, method):
    settings = f"method={method} switch=reset output_dir={tmp_path}"
    first = job(f"{settings} scenario.angles=[0] scenario.steps_per_task=20 save_weights=true")
    weights = first.run(first.prepare()).folder / store.WEIGHTS
    later = job(
        f"{settings} scenario.steps_per_task=[0,9] init_weights={weights} checkpoint_every=2"
    )
    killed_at(later, 3)
    run = later.run(later.prepare())
    whole = small_run(*BASE.split(), *settings.split(), "scenario.steps_per_task=[20,9]")
    assert run.curves.switches == (0,)
    assert run.record["weights_sha256"] == whole.record["weights_sha256"]
    np.testing.assert_array_equal(run.curves.values, whole.curves.values[20:])
    old = run.curves.values[:, 0]
    assert measure_run(run).record["depth"] == old[0] - old[1:].min()
