"""A user's own loop with the model on a GPU, and the data that we are given on the CPU."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

import stability_gap
from stability_gap import Guard, Recorder, mitigations
from stability_gap.evaluation.batch_engine import device_of
from stability_gap.runs import store
from stability_gap.utils.hardware import torch_settings

GPU = "cuda"
STEPS = 8


def task(seed):
    rng = torch.Generator().manual_seed(seed)
    labels = torch.arange(48) % 3
    return torch.randn(3, 6, generator=rng)[labels] + torch.randn(48, 6, generator=rng), labels


OLD = task(0)
NEW = task(1)


class Recurrent(nn.Module):
    """cuDNN gives no gradient of a recurrent layer in eval mode."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.lstm = nn.LSTM(2, 8, 2, batch_first=True, dropout=dropout)
        self.head = nn.Linear(8, 3)

    def forward(self, inputs):
        return self.head(self.lstm(inputs.view(-1, 3, 2))[0][:, -1])


def normed(dropout=0.0):
    layers = nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(dropout)
    return nn.Sequential(*layers, nn.Linear(8, 3))


def loss_on(model, data):
    device = device_of(model)
    return cross_entropy(model(data[0].to(device)), data[1].to(device))


def update(model, optimizer, data):
    optimizer.zero_grad()
    loss_on(model, data).backward()
    optimizer.step()


def trained(make, device):
    torch.manual_seed(0)
    model = make().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.3, 0.8)
    for _ in range(30):
        update(model, optimizer, OLD)
    return model, optimizer


def weights(model):
    return parameters_to_vector(model.parameters()).detach().cpu()


@pytest.fixture(autouse=True)
def without_tf32():
    with torch_settings(1):
        yield


@pytest.mark.parametrize("make", [normed, Recurrent])
@pytest.mark.parametrize("schedule", ["regular", "near_switch"])
def test_the_recorder_gives_a_plain_loops_losses_and_changes_no_weight(tmp_path, make, schedule):
    plain, optimizer = trained(lambda: make(dropout=0.3), GPU)
    losses = []
    for _ in range(STEPS):
        update(plain, optimizer, NEW)
        losses.append(loss_on(copy.deepcopy(plain).eval(), OLD).item())

    model, optimizer = trained(lambda: make(dropout=0.3), GPU)
    start = loss_on(copy.deepcopy(model).eval(), OLD).item()
    options = {"score": "loss", "schedule": schedule, "budget": 0.02, "on_breach": lambda _: False}
    with Recorder(model, output_dir=tmp_path, **options) as recorder:
        recorder.start_task(OLD)
        recorder.start_task(NEW)
        for _ in range(STEPS):
            update(model, optimizer, NEW)
            recorder.step()
    assert torch.equal(weights(model), weights(plain))
    np.testing.assert_allclose(store.read_run(recorder.folder).curves.values[1:, 0], losses, 1e-5)
    recorder.budget.restore()
    assert loss_on(model.eval(), OLD).item() <= start + 0.02 < losses[-1]


@pytest.mark.parametrize("fused", [False, True])
def test_the_recorder_does_not_count_an_update_that_overflows(tmp_path, fused):
    model, _ = trained(normed, GPU)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=fused)
    scaler = torch.amp.GradScaler(GPU, 2.0**22)
    changes = 0
    with Recorder(model, output_dir=tmp_path) as recorder:
        recorder.start_task(OLD)
        recorder.start_task(NEW)
        for _ in range(2 * STEPS):
            before = weights(model)
            optimizer.zero_grad()
            with torch.autocast(GPU, torch.float16):
                loss = loss_on(model, NEW)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            recorder.step()
            changes += not torch.equal(before, weights(model))
    assert 0 < store.read_run(recorder.folder).curves.steps[-1] == changes < 2 * STEPS


@pytest.mark.parametrize("make", [normed, Recurrent])
def test_the_guard_gives_the_cpus_weights_and_resumes_from_the_cpu(tmp_path, make):
    def guarded(device):
        model, optimizer = trained(make, device)
        guard = Guard(model, optimizer, OLD, 0.05, replay=task(0), score="loss")
        for _ in range(STEPS):
            update(model, optimizer, NEW)
            guard.step()
            torch.save(guard.state_dict(), tmp_path / "guard.pt")
            guard.load_state_dict(torch.load(tmp_path / "guard.pt", "cpu"))
        assert guard.record()["steered"]
        return weights(model)

    assert_close(guarded(GPU), guarded("cpu"), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: [mitigations.Curriculum(4), mitigations.LPR(1)],
        lambda: [mitigations.AdaptiveCurriculum(), mitigations.Projection(reweight=False)],
        lambda: [mitigations.Balanced(), mitigations.HeadWarmup(2)],
    ],
)
def test_a_mitigator_under_a_scaler_gives_the_cpus_weights(make):
    def mitigated(device):
        model, optimizer = trained(normed, device)
        scaler = torch.amp.GradScaler(device, 256.0, enabled=device == GPU)
        mitigator = mitigations.Mitigator(model, make())
        mitigator.switch(OLD[0].to(device))
        for _ in range(STEPS):
            optimizer.zero_grad()
            mitigator.backward(scaler.scale([loss_on(model, OLD), loss_on(model, NEW)]))
            scaler.step(optimizer)
            scaler.update()
        return weights(model)

    assert_close(mitigated(GPU), mitigated("cpu"), atol=1e-3, rtol=0)


@pytest.mark.parametrize("make", [normed, Recurrent])
def test_a_diagnosis_names_the_cpus_cause_and_leaves_the_model_alone(make):
    def cause(device):
        model, optimizer = trained(make, device)
        before = weights(model)
        data = {"old_train": OLD, "old_test": OLD, "new_train": NEW, "new_test": NEW}
        quick = {"steps": 20, "orders": 2, "output_dir": None, "progress": False}
        finding = stability_gap.diagnose(model, optimizer, **data, **quick, score="loss")
        assert torch.equal(weights(model), before)
        return finding.cause

    assert cause(GPU) == cause("cpu")
