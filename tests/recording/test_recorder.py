import copy
import json
import random
import runpy
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import stability_gap
from stability_gap import InputError, Recorder, measure
from stability_gap.runs import store


def data(task, size=60):
    inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(task))
    return inputs, (inputs[:, task] > 0).long() + (inputs[:, 3] > 1).long()


class Meddler(nn.Module):
    """Does in eval mode all that could leak into training."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("replaced", torch.zeros(()))
        self.table = nn.Embedding(3, 8, max_norm=0.1)
        self.scale = nn.Parameter(torch.ones(()))

    def train(self, mode=True):
        self.scale.data *= 1.01
        return super().train(mode)

    def forward(self, values):
        self.calls += 1
        self.replaced = self.replaced + 1
        noise = random.random() + np.random.rand() + torch.rand(())
        row = self.table(torch.tensor(0 if self.training else 1))
        return self.scale * values + row + 0.01 * (noise + self.calls + self.replaced)


class Augmented(TensorDataset):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + random.random() + np.random.rand() + torch.rand(()), label


def loop(folder, lengths=(7, 5), record=True, **options):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    layers = [nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), Meddler(), nn.BatchNorm1d(8)]
    model = nn.Sequential(*layers, nn.Linear(8, 3))
    model[4].eval()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    shared = torch.Generator().manual_seed(1)
    recorder = Recorder(model, folder, **options) if record else None
    for task, length in enumerate(lengths):
        if record:
            recorder.start_task(DataLoader(Augmented(*data(task)), 16, True, generator=shared))
        for _ in range(length):
            inputs, labels = next(
                iter(DataLoader(Augmented(*data(task)), 8, True, generator=shared))
            )
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            if record:
                recorder.step()
    if record:
        recorder.close()
    return {
        "state": {key: value.tolist() for key, value in model.state_dict().items()},
        "gradients": [p.grad.tolist() for p in model.parameters()],
        "modes": [module.training for module in model.modules()],
        "rng": (random.random(), np.random.rand(), torch.rand(1).item()),
        "loader": torch.rand(1, generator=shared).item(),
    }


@pytest.mark.parametrize("options", [{}, {"every": 4, "samples": 20}])
def test_training_is_what_it_would_be_without_the_recorder(tmp_path, options):
    assert loop(tmp_path, **options) == loop(tmp_path, record=False)


class Stream(IterableDataset):
    def __init__(self, inputs, labels):
        self.pairs = list(zip(inputs, labels, strict=True))

    def __iter__(self):
        return iter(self.pairs)


FORMS = {
    "tensors": lambda x, y: (x, y),
    "arrays": lambda x, y: [x.numpy(), y.numpy()[:, None]],
    "dataset": TensorDataset,
    "with task labels": lambda x, y: TensorDataset(x, y, y),
    "list": lambda x, y: list(zip(x, y.tolist(), strict=True)),
    "iterable dataset": Stream,
    "loader": lambda x, y: DataLoader(TensorDataset(x, y), 7, shuffle=True),
    "generator": lambda x, y: zip(x.split(50), y.split(50), strict=True),
    "batches": lambda x, y: list(zip(x.split(50), y.split(50), strict=True)),
}


def record(folder, form=FORMS["tensors"], lengths=(7, 5, 6), **options):
    """The stored run, and the accuracy that each step's copy of the model has."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    optimizer, copies = torch.optim.SGD(model.parameters(), 0.5), [copy.deepcopy(model)]
    with Recorder(model, folder, batch_size=25, **options) as recorder:
        for task, length in enumerate(lengths):
            recorder.start_task(form(*data(task)))
            for _ in range(length):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(data(task)[0]), data(task)[1]).backward()
                optimizer.step()
                recorder.step()
                copies.append(copy.deepcopy(model))
    expected = np.full((len(copies), len(lengths)), np.nan)
    for task, start in enumerate(np.cumsum([0, *lengths[:-1]])):
        inputs, labels = data(task)
        for step in range(start, len(copies)):
            right = (copies[step].eval()(inputs).argmax(1) == labels).sum().item()
            expected[step, task] = 100 * right / 60
    return store.read_run(recorder.folder), expected


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_test_data_gives_each_steps_accuracy(tmp_path, form):
    run, expected = record(tmp_path, FORMS[form])
    assert run.curves.switches == (7, 12)
    np.testing.assert_array_equal(run.curves.values, expected)


def test_sparse_recording_keeps_the_last_two_steps_of_each_task(tmp_path):
    run, expected = record(tmp_path, every=5)
    assert run.curves.steps.tolist() == [0, 5, 6, 7, 10, 11, 12, 15, 17, 18]
    np.testing.assert_array_equal(run.curves.values, expected[run.curves.steps])


@pytest.mark.parametrize("form", ["tensors", "dataset", "iterable dataset"])
def test_a_subset_is_the_same_for_every_form(tmp_path, form):
    run, _ = record(tmp_path / "a", FORMS[form], samples=10)
    other, _ = record(tmp_path / "b", FORMS["batches"], samples=10)
    assert run.record["test_sizes"] == [10, 10, 10]
    np.testing.assert_array_equal(run.curves.values, other.curves.values)


def test_recorded_runs_pool_by_name_and_settings(tmp_path):
    for name, lr, seed in [("a", 0.1, 0), ("a", 0.1, 1), ("a", np.float64(0.2), 0), ("b", 0.1, 0)]:
        _, expected = record(tmp_path, name=name, seed=seed, settings={"lr": lr})
    table = stability_gap.load_summary(tmp_path)
    assert table[["name", "lr", "n"]].values.tolist() == [
        ["a", 0.1, 2],
        ["a", 0.2, 1],
        ["b", 0.1, 1],
    ]
    assert table["ACC"][0] == pytest.approx(expected[-2].mean())
    assert table["GD_floor"][0] == 0


def test_a_stored_run_is_replaced_only_on_request(tmp_path):
    first, _ = record(tmp_path)
    with pytest.raises(InputError, match="overwrite=True"):
        record(tmp_path, lengths=(3, 3))
    with pytest.raises(KeyError), Recorder(nn.Linear(4, 3), tmp_path, overwrite=True):
        raise KeyError
    assert store.read_run(first.folder).curves.switches == (7, 12)
    assert record(tmp_path, lengths=(3, 3), overwrite=True)[0].curves.switches == (3,)


def test_a_crash_keeps_the_curves_so_far(tmp_path, call):
    with pytest.raises(RuntimeError, match="boom"), Recorder(nn.Linear(4, 3), tmp_path) as recorder:
        for task in range(2):
            recorder.start_task(data(task))
            for _ in range(6):
                recorder.step()
        raise RuntimeError("boom")
    with pytest.raises(store.UnreadableRun, match="boom"):
        store.read_run(recorder.folder)
    done = call(measure.main, recorder.folder / "partial.csv", "--format", "json", "--no-plot")
    assert json.loads(done.out)["GD"] == 0


def test_a_forward_function_gets_the_task_and_nested_inputs(tmp_path):
    inputs, labels = data(0)

    def forward(model, batch, task):
        return batch["answer"] if task else (batch["answer"] + 1) % 3

    with Recorder(nn.Linear(4, 3), tmp_path, forward=forward) as recorder:
        for _ in range(2):
            recorder.start_task([({"x": inputs, "answer": labels}, labels)])
            recorder.step()
    assert store.read_run(recorder.folder).curves.values[-1].tolist() == [0, 100]


def test_divergence_is_recorded(tmp_path):
    model = nn.Linear(4, 3)
    with Recorder(model, tmp_path) as recorder:
        recorder.start_task(data(0))
        recorder.step()
        model.weight.data.fill_(torch.nan)
        recorder.step()
    assert store.read_run(recorder.folder).record["diverged_at"] == 2


@pytest.mark.parametrize(
    ("model", "test", "cause"),
    [
        (nn.Linear(4, 1), data(0), "scores"),
        (nn.LazyLinear(3), data(0), "lazy"),
        (nn.Linear(4, 3), (data(0)[0], torch.eye(3)[data(0)[1]]), "one-hot"),
        (nn.Linear(4, 3), (data(0)[0], data(0)[1][:5]), "60 inputs but 5 labels"),
        (nn.Linear(4, 3), data(0)[0], "a pair"),
        (nn.Linear(4, 3), [], "empty"),
        (nn.Linear(4, 3), [{"x": 1, "z": 2}], "inputs and labels"),
    ],
)
def test_bad_input_is_named_before_training(tmp_path, model, test, cause):
    with pytest.raises(InputError, match=cause), Recorder(model, tmp_path) as recorder:
        recorder.start_task(test)
    assert model.training


def test_calls_out_of_order_are_named(tmp_path):
    recorder = Recorder(nn.Linear(4, 3), tmp_path)
    with pytest.raises(InputError, match="start_task"):
        recorder.step()
    with pytest.raises(InputError, match="Another recorder"):
        Recorder(nn.Linear(4, 3), tmp_path)
    recorder.start_task(data(0))
    with pytest.raises(InputError, match="Nothing was recorded"):
        recorder.close()
    with pytest.raises(InputError, match="closed"):
        recorder.step()
    with Recorder(nn.Linear(4, 3), tmp_path) as recorder:
        recorder.start_task(data(0))
        recorder.step()
        recorder.start_task(data(1))
        with pytest.raises(InputError, match="no update"):
            recorder.start_task(data(2))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("script", "size", "bounds"),
    [("plain_pytorch", 30, (0, 30, 60)), ("with_avalanche", 2560, (0, 20, 60))],
)
def test_the_examples_record_a_run(tmp_path, monkeypatch, capsys, script, size, bounds):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))  # Avalanche writes its settings there.
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [script, str(size)])
    runpy.run_path(str(ROOT / "examples" / f"{script}.py"))
    (folder,) = store.find_runs([tmp_path / "outputs"])
    curves = store.read_run(folder).curves
    assert curves.bounds == bounds
    assert len(curves.steps) == 61
    assert curves.values[0, 0] < 25 < 65 < curves.values[-1, 0]
    assert "Verdict: " in capsys.readouterr().out
