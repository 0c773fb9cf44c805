"""Schedule-free optimizers and gradient scalers, which a loop does not tell the recorder of."""

import copy
import weakref

import pytest
import pytorch_optimizer
import schedulefree
import torch
from torch import nn
from torch.nn import functional
from torch.optim.optimizer import _global_optimizer_pre_hooks

from stability_gap import InputError, Recorder
from stability_gap.runs import store

pytestmark = pytest.mark.filterwarnings("error::stability_gap.RunWarning")
INPUTS = torch.randn(50, 6, generator=torch.Generator().manual_seed(0))
TEST = INPUTS, INPUTS[:, :3].argmax(1)
SCHEDULE_FREE = {
    "adamw": lambda parameters: schedulefree.AdamWScheduleFree(parameters, lr=0.3),
    "wrapper": lambda parameters: schedulefree.ScheduleFreeWrapper(torch.optim.SGD(parameters, 2)),
    "another package": lambda parameters: pytorch_optimizer.ScheduleFreeSGD(parameters, lr=2),
}


def loss(model):
    return functional.cross_entropy(model(TEST[0]), TEST[1])


def update(model, optimizer):
    optimizer.zero_grad()
    loss(model).backward()
    optimizer.step()


def trained(kind, steps):
    torch.manual_seed(0)
    model = nn.Linear(6, 3)
    optimizer = SCHEDULE_FREE[kind](model.parameters())
    optimizer.train()
    for _ in range(steps):
        update(model, optimizer)
    return model, optimizer


def evaluated(kind, steps):
    model, optimizer = trained(kind, steps)
    optimizer.eval()
    return pytest.approx(loss(model).item(), rel=1e-5)


@pytest.mark.parametrize("every", [1, 4])
@pytest.mark.parametrize("kind", SCHEDULE_FREE)
def test_the_averaged_weights_are_evaluated_and_training_is_unchanged(tmp_path, kind, every):
    model, optimizer = trained(kind, 0)
    with Recorder(model, tmp_path, score="loss", every=every) as recorder:
        recorder.start_task(TEST)
        for _ in range(7):
            update(model, optimizer)
            recorder.step()
    steps, values = store.read_run(recorder.folder).curves.task(0)
    assert values.tolist() == [evaluated(kind, step) for step in steps]
    assert steps[-2:].tolist() == [6, 7]
    assert loss(model).item() != evaluated(kind, 7)
    assert torch.equal(model.weight, trained(kind, 7)[0].weight)


@pytest.mark.parametrize("how", ["not told", "told", "switched by the loop"])
def test_an_optimizer_that_has_trained_before_the_recording(tmp_path, how):
    model, optimizer = trained("adamw", 5)
    switch = optimizer.eval if how == "switched by the loop" else optimizer.train
    told = optimizer if how == "told" else None
    recorder = Recorder(model, tmp_path, score="loss", optimizer=told)
    switch()
    recorder.start_task(TEST)
    first = recorder.latest[0]
    optimizer.train()
    update(model, optimizer)
    switch()
    if how == "not told":
        with pytest.raises(InputError, match="optimizer=optimizer"), recorder:
            recorder.step()
        return
    with recorder:
        recorder.step()
        assert [first, recorder.latest[0]] == [evaluated("adamw", 5), evaluated("adamw", 6)]
    assert optimizer.param_groups[0]["train_mode"] == (how == "told")


def test_restored_weights_are_those_that_the_optimizer_evaluates(tmp_path):
    model, optimizer = trained("adamw", 0)
    with Recorder(model, tmp_path, score="loss", budget=9) as recorder:
        recorder.start_task(TEST)
        recorder.start_task(None)
        for _ in range(3):
            update(model, optimizer)
            recorder.step()
    recorder.budget.restore()
    optimizer.eval()
    assert loss(model).item() == evaluated("adamw", 3)


def test_finding_the_optimizer_keeps_no_variable_of_the_loop_alive(tmp_path):
    model = nn.Linear(6, 3)
    recorder = Recorder(model, tmp_path)
    outputs = model(INPUTS)
    reference = weakref.ref(outputs)
    torch.optim.SGD(model.parameters()).step()
    del outputs
    recorder.abort(KeyboardInterrupt())
    assert reference() is None


def test_a_later_optimizer_takes_over_from_a_schedule_free_one(tmp_path):
    model, first = trained("adamw", 0)
    with Recorder(model, tmp_path, score="loss") as recorder:
        for optimizer in (first, torch.optim.SGD(model.parameters(), 0.1)):
            recorder.start_task(TEST)
            for _ in range(3):
                update(model, optimizer)
                recorder.step()
        assert recorder.latest[0] == pytest.approx(loss(model).item())


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("every", "steps"), [(1, [0, 1, 2, 3, 4, 5]), (9, [0, 4, 5])])
def test_an_update_that_the_scaler_skips_is_no_step(tmp_path, fused, every, steps):
    model, scaler = nn.Linear(6, 3), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam(model.parameters(), 0.1, fused=fused)
    copies = [copy.deepcopy(model)]
    with Recorder(model, tmp_path, score="loss", every=every) as recorder:
        recorder.start_task(TEST, steps=8)
        for factor in (torch.inf, 1, 1, torch.inf, 1, 1, torch.inf, 1):
            scaler.scale(factor * loss(model)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            recorder.step()
            copies += [copy.deepcopy(model)] * (factor == 1)
    run = store.read_run(recorder.folder)
    assert (run.curves.steps.tolist(), run.record["skipped_updates"]) == (steps, [3])
    assert run.curves.values[:, 0] == pytest.approx([loss(copies[step]).item() for step in steps])


def test_the_hooks_go_with_the_last_recorder(tmp_path, monkeypatch):
    monkeypatch.setattr("stability_gap.recording.optimizers._WATCHES", set())
    first, second = (Recorder(nn.Linear(6, 3), tmp_path, seed=seed) for seed in (0, 1))
    first.abort(KeyboardInterrupt())
    assert _global_optimizer_pre_hooks
    second.abort(KeyboardInterrupt())
    assert not _global_optimizer_pre_hooks
    assert not hasattr(torch.amp.GradScaler.step, "__wrapped__")
