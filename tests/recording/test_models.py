"""The recorder on models and loops that are not plain. The loop itself gives the right values."""

import copy
import warnings
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import accelerate
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
)

from stability_gap import Recorder, RunWarning
from stability_gap.runs import store

pytestmark = pytest.mark.filterwarnings("error::stability_gap.RunWarning", "ignore::FutureWarning")
INPUTS = torch.randn(500, 6, generator=torch.Generator().manual_seed(0))
LABELS = INPUTS[:, :3].argmax(1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(6, 8), nn.Tanh()), nn.Linear(8, 3)
        self.sign = 1

    def forward(self, inputs):
        return self.sign * self.head(self.body(inputs))


def net():
    torch.manual_seed(0)
    return Net()


def accuracy(outputs):
    return (outputs.argmax(1) == LABELS).sum().item() / 5


def update(model):
    model.zero_grad()
    nn.functional.cross_entropy(model(INPUTS), LABELS).backward()
    torch.optim.SGD(model.parameters(), 0.5).step()


def record(folder, model, change=lambda model: None, **options):
    """Two tasks of 8 steps, each followed by `change`: the curves, and each step's accuracy."""
    expected = [accuracy(model(INPUTS))]
    with Recorder(model, folder, **options) as recorder:
        for task in range(2):
            recorder.start_task((INPUTS, LABELS))
            for _ in range(8):
                update(model)
                recorder.step()
                expected.append(accuracy(model(INPUTS)))
            if task == 0:
                change(model)
    return store.read_run(recorder.folder).curves, np.array(expected)


def grow_head(model):
    model.head.weight = nn.Parameter(torch.randn(5, 8))
    model.head.bias.data, model.head.bias.grad = torch.zeros(5), None


CHANGES = {
    "new head": lambda model: setattr(model, "head", nn.Linear(8, 5)),
    "grown head": grow_head,
    "reset head": lambda model: model.head.reset_parameters(),
    "added layer": lambda model: model.body.append(nn.Linear(8, 8)),
    "attribute": lambda model: setattr(model, "sign", -1),
    "hook": lambda model: model.head.register_forward_hook(lambda module, inputs, out: -out),
    "pruning": lambda model: prune.random_unstructured(model.head, "weight", 0.7),
    "weight norm": lambda model: nn.utils.weight_norm(model.head),
    "parametrization": lambda model: parametrizations.orthogonal(model.head),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_tasks_does_not_reach_back_into_the_old_task(tmp_path, change):
    curves, expected = record(tmp_path, net(), CHANGES[change], every=5)
    assert curves.steps.tolist() == [0, 5, 7, 8, 10, 15, 16]
    np.testing.assert_array_equal(curves.values[:, 0], expected[curves.steps])


def hook_into_attribute(model):
    """The hook and the model hold the same list."""
    model.features = features = []
    model.body.register_forward_hook(lambda module, inputs, out: features.append(out))
    model.head.register_forward_pre_hook(lambda module, inputs: model.features.pop())


@pytest.mark.parametrize("every", [1, 5])
@pytest.mark.parametrize("kind", ["pruning", "weight norm", "parametrization", "shared list"])
def test_pruned_hooked_and_normed_models(tmp_path, kind, every):
    (CHANGES | {"shared list": hook_into_attribute})[kind](model := net())
    curves, expected = record(tmp_path, model, every=every)
    np.testing.assert_array_equal(curves.values[:, 0], expected[curves.steps])
    assert len(set(expected)) > 5


def test_what_a_forward_pass_keeps_on_the_model_is_that_of_training(tmp_path):
    model = net()
    model.seen = []
    model.register_forward_hook(lambda module, inputs, out: module.seen.append(len(out)))
    prune.l1_unstructured(model.head, "weight", 0.5)
    model(INPUTS[:7])
    pruned = model.head.weight
    with Recorder(model, tmp_path) as recorder:
        recorder.start_task((INPUTS, LABELS))
        recorder.step()
    assert model.seen == [7]
    assert model.head.weight is pruned


def test_a_head_outside_the_model_is_noticed_and_then_evaluated_at_once(tmp_path):
    whole, expected = net(), {}
    options = {"every": 5, "forward": lambda body, inputs, task: whole.head(body(inputs))}
    with (
        pytest.warns(RunWarning, match="after every update"),
        Recorder(whole.body, tmp_path, **options) as recorder,
    ):
        recorder.start_task((INPUTS, LABELS))
        for step in range(1, 9):
            update(whole)
            recorder.step()
            expected[step] = accuracy(whole(INPUTS))
    steps, values = store.read_run(recorder.folder).curves.task(0)
    assert steps.tolist() == [0, 5, 7, 8]
    assert values[1:].tolist() == [expected[5], expected[7], expected[8]]


def test_steps_that_cannot_be_gone_back_to_are_left_out_and_named(tmp_path):
    signs = [1]
    with pytest.warns(RunWarning) as caught:
        curves, expected = record(
            tmp_path,
            net(),
            lambda model: signs.append(-1),
            every=5,
            forward=lambda model, inputs, task: signs[-1] * model(inputs),
        )
    assert [str(warning.message)[:18] for warning in caught[1:]] == [
        "Step 7 is left out",
        "Step 8 is left out",
    ]
    steps, values = curves.task(0)
    assert steps.tolist() == [0, 5, 10, 15, 16]
    assert values[1] == expected[5]


@pytest.mark.parametrize("every", [1, 5])
def test_inside_an_autocast_block_each_value_is_that_of_its_own_update(tmp_path, every):
    model, twin, expected = net(), net(), [np.nan]
    autocast = partial(torch.autocast, "cpu", torch.bfloat16)
    with Recorder(model, tmp_path, every=every) as recorder:
        recorder.start_task((INPUTS, LABELS))
        for _ in range(8):
            with autocast():
                update(model)
                recorder.step()
                assert torch.is_autocast_cache_enabled()
            with autocast():
                update(twin)
            with autocast():
                expected.append(accuracy(twin(INPUTS)))
    steps, values = store.read_run(recorder.folder).curves.task(0)
    assert values[1:].tolist() == [expected[step] for step in steps[1:]]
    assert len(set(expected)) > 5


class Noisy(Net):
    """Its own `train` switches the noise, and merges an update into a weight as LoRA layers do."""

    def __init__(self):
        super().__init__()
        self.settings = SimpleNamespace(noise=5.0)

    def train(self, mode=True):
        if mode != self.training:
            self.settings.noise = 5.0 * mode
            self.head.weight.data += (-0.1 if mode else 0.1) * torch.eye(3, 8)
            self.body.requires_grad_(False)
        return super().train(mode)

    def forward(self, inputs):
        return super().forward(inputs) + self.settings.noise * torch.randn(len(inputs), 3)


@pytest.mark.parametrize("every", [1, 3])
def test_a_modules_own_eval_is_called_and_undone(tmp_path, every):
    torch.manual_seed(0)
    model = Noisy()
    plain, expected = copy.deepcopy(model), []
    with torch.random.fork_rng(), Recorder(model, tmp_path, every=every) as recorder:
        recorder.start_task((INPUTS, LABELS))
        for _ in range(5):
            update(model)
            recorder.step()
    for _ in range(5):
        update(plain)
        with torch.random.fork_rng():
            expected.append(accuracy(copy.deepcopy(plain).eval()(INPUTS)))
    steps, values = store.read_run(recorder.folder).curves.task(0)
    assert values[1:].tolist() == [expected[step - 1] for step in steps[1:]]
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_first_layer_that_accelerate_has_offloaded(tmp_path):
    model = net()
    expected = accuracy(model(INPUTS))
    accelerate.dispatch_model(model, {"body": "disk", "head": "cpu"}, offload_dir=tmp_path / "disk")
    assert model.body[0].weight.is_meta
    run = record_one_step(tmp_path, (INPUTS, LABELS), model, every=2)
    assert run.curves.values[:, 0].tolist() == [expected, expected]


def test_the_step_of_divergence_is_the_one_evaluated(tmp_path):
    model = net()
    with Recorder(model, tmp_path, every=10) as recorder:
        recorder.start_task((INPUTS, LABELS))
        recorder.step()
        model.head.bias.data.fill_(torch.nan)
        recorder.step()
        recorder.step()
    assert store.read_run(recorder.folder).record["diverged_at"] == 2


def record_one_step(folder, test, model=None, **options):
    with Recorder(model or net(), folder, **options) as recorder:
        recorder.start_task(test)
        recorder.step()
    return store.read_run(recorder.folder)


@pytest.mark.parametrize("forward", [None, lambda model, inputs, task: inputs.argmax(1)])
def test_labels_from_one_are_named(tmp_path, forward):
    test = torch.eye(3), torch.tensor([1, 2, 3])
    with pytest.warns(RunWarning, match="Task 1's test labels go from 1 to 3, but .* 2"):
        record_one_step(tmp_path, test, nn.Identity(), forward=forward)


def test_a_head_may_grow_to_the_labels_after_the_task_has_started(tmp_path):
    model = net()
    with warnings.catch_warnings(record=True) as caught, Recorder(model, tmp_path) as recorder:
        warnings.simplefilter("always")
        recorder.start_task((INPUTS, LABELS + 2))
        grow_head(model)
        recorder.step()
    assert not caught


DATASET = TensorDataset(INPUTS, LABELS)


@pytest.mark.parametrize(
    ("options", "size", "warning"),
    [
        ({"batch_size": 300, "drop_last": True}, 300, "only 300 of 500"),
        ({"batch_size": 250, "drop_last": True}, 500, None),
        ({"sampler": DistributedSampler(DATASET, 2, 0)}, 250, "share of the examples, one in 2"),
        ({"sampler": RandomSampler(DATASET, replacement=True)}, 500, "with replacement"),
        ({"sampler": SubsetRandomSampler(range(40))}, 40, None),
    ],
)
def test_a_loader_that_leaves_out_examples_is_named(tmp_path, options, size, warning):
    with pytest.warns(RunWarning, match=warning) if warning else nullcontext():
        run = record_one_step(tmp_path, DataLoader(DATASET, **{"batch_size": 100, **options}))
    assert run.record["test_sizes"] == [size]
