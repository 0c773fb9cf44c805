"""What a user's function may return: torch Datasets, sources, and several domains."""

import random

import numpy as np
import pytest
import torch
from helpers import config, trained
from PIL import Image
from torch.utils.data import Dataset, TensorDataset
from torchvision import datasets, transforms

from stability_gap import InputError
from stability_gap.data import DatasetSource, Source, Task
from stability_gap.data.fingerprint import data_digest
from stability_gap.data.holdout import with_validation_set
from stability_gap.data.loading import make_domains
from stability_gap.methods import Batch
from stability_gap.training.run import Job

X = torch.rand(20, 1, 3, 3, generator=torch.Generator().manual_seed(0))
Y = torch.arange(20) % 2
QUICK = ("scenario.steps_per_task=3", "scenario.batch_size=4", "model.hidden=[8]", "threads=1")


class Noisy(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, row):
        noise = [float(torch.rand(())), np.random.rand(), random.random()]
        return {"values": torch.tensor(noise), "label": row}


class Numbers(Source):
    shape = (1,)

    def __len__(self):
        return 12

    def fetch(self, rows, rng):
        return Batch(torch.from_numpy(rows)[:, None].float(), torch.from_numpy(rows) // 6)

    def digest(self):
        return "0 to 11"


def test_a_datasets_own_randomness_follows_the_generator_and_leaves_the_global_ones():
    source = DatasetSource(Noisy())
    state = torch.get_rng_state()

    def values(rows, seed):
        rng = None if seed is None else np.random.default_rng(seed)
        return source.fetch(np.array(rows), rng).inputs["values"]

    assert torch.equal(values([1, 2], 0), values([1, 2], 0))
    assert (values([1, 2], 0) != values([1, 2], 1)).all()
    assert torch.equal(values([2], None)[0], values([0, 2], None)[1])
    assert values(np.arange(0), None).shape == (0, 3)
    assert torch.equal(torch.get_rng_state(), state)


def test_datasets_give_the_run_of_their_arrays():
    runs = [
        trained(
            Job(
                config("scenario=domains", f"data._target_=tests.data.own_parts.{name}", *QUICK)
            ).prepare()
        )
        for name in ("as_datasets", "as_arrays")
    ]
    assert runs[0].curves.names == ("dark", "light")
    assert runs[0].record["test_sizes"] == [20, 4]
    assert runs[0].record["weights_sha256"] == runs[1].record["weights_sha256"]


def test_domains_need_their_scenario_and_that_needs_domains():
    with pytest.raises(InputError, match=r"domains \(dark, light\)\. Set scenario=domains"):
        Job(config("data._target_=tests.data.own_parts.as_arrays")).prepare()
    with pytest.raises(InputError, match="needs data with domains"):
        Job(config("scenario=domains", "data._target_=targets.blobs")).prepare()


def test_a_list_holds_domains_and_a_tuple_a_split():
    both = TensorDataset(X, Y), TensorDataset(X + 1, Y)
    assert list(make_domains(list(both), "mine")) == ["dataset 1", "dataset 2"]
    assert list(make_domains([both, both, both], "mine")) == [f"dataset {n}" for n in (1, 2, 3)]
    assert len(make_domains(both, "mine")[""].test) == 20


def test_torchvisions_folders_name_their_classes_and_must_agree_on_them(tmp_path):
    for number, name in enumerate(["1/ant/0", "1/bee/0", "2/bee/0", "2/cat/0"]):
        (tmp_path / name).parent.mkdir(parents=True)
        Image.new("RGB", (5, 5), (255, number, 0)).save(tmp_path / f"{name}.png")
    first = datasets.ImageFolder(tmp_path / "1")
    task = make_domains((first, first), "mine")[""]
    assert task.class_names == ("ant", "bee")
    expected = transforms.ToTensor()(first[1][0])
    assert torch.equal(task.train.fetch(np.array([1]), None).inputs[0], expected)
    with pytest.raises(InputError, match="'bee' is number 1 in one dataset and 0 in another"):
        make_domains([first, datasets.ImageFolder(tmp_path / "2")], "mine")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (TensorDataset(X, Y, Y), r"must be \(inputs, label\)"),
        (TensorDataset(X, Y + 1), "without a hole"),
        (TensorDataset(X / 0, Y), "NaN"),
        (TensorDataset(X, Y) + TensorDataset(X[..., :2], Y), "Cannot read the training items 0 to"),
        (Numbers(), "needs a second one"),
        (Task(TensorDataset(X, Y), TensorDataset(X, Y), 2), "DatasetSource"),
        (None, "must return"),
    ],
)
def test_what_cannot_be_trained_on_is_refused(given, cause):
    with pytest.raises(InputError, match=f"^mine: .*{cause}"):
        make_domains(given, "mine")


def test_a_test_share_that_would_be_ignored_is_refused():
    with pytest.raises(InputError, match="test_share has no effect"):
        make_domains([(X, Y), (X + 1, Y)], "mine", test_share=0.5)


def test_an_own_source_has_classes_and_a_validation_part():
    task = with_validation_set(make_domains((Numbers(), Numbers()), "mine")[""], tail=False)
    assert task.classes == 2
    assert task.test.fetch(np.arange(2), None).inputs.flatten().tolist() == [0, 6]
    assert task.train.class_labels().tolist() == [0] * 5 + [1] * 5
    assert task.train.digest() != task.test.digest()


def test_a_list_of_files_on_the_command_line(tmp_path):
    np.savez(tmp_path / "old.npz", x_train=X, y_train=Y, x_test=X, y_test=Y)
    np.savez(tmp_path / "new.npz", images=X + 1, labels=Y)
    keys = "scenario=domains", "data=list", "data.datasets=[old.npz,new.npz]", *QUICK
    job = Job(config(*keys, "data.test_share=0.5"), base=tmp_path)
    tasks = job.prepare().tasks
    assert [(task.name, len(task.test)) for task in tasks] == [("old", 20), ("new", 10)]
    before = data_digest(job.settings)
    np.savez(tmp_path / "new.npz", images=X + 2, labels=Y)
    assert data_digest(job.settings) != before
