import gzip
import shutil
from itertools import islice

import numpy as np
import pytest
import torch
from torchvision.transforms.functional import rotate

from stability_gap import kernels
from stability_gap.data import embedded
from stability_gap.data.examples import Examples, as_inputs
from stability_gap.errors import InputError
from stability_gap.methods.joint import joint_batches
from stability_gap.scenarios import rotated

CPU = torch.device("cpu")
ROWS = torch.arange(0, 10_000, 37)


@pytest.fixture
def data():
    return embedded.mnist("test", CPU)


def test_mnist_is_the_published_one(data):
    assert len(data.train) == 60_000
    counts = [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009]
    assert data.test.labels.bincount().tolist() == counts
    assert data.train.labels[:5].tolist() == [5, 0, 4, 1, 9]
    inputs = as_inputs(data.train.take(torch.arange(0, 60_000, 7)))
    assert (inputs.min(), inputs.max()) == (0, 1)
    assert inputs.mean() == pytest.approx(0.1307, abs=0.001)


def test_validation_images_are_held_out_of_training(data):
    split = embedded.mnist("validation", CPU)
    assert torch.equal(split.train.pixels, data.train.pixels[:50_000])
    assert torch.equal(split.test.pixels, data.train.pixels[50_000:])
    assert torch.equal(split.test.labels, data.train.labels[50_000:])


@pytest.mark.parametrize("damage", [lambda b: b[:100], lambda b: gzip.compress(b"other"), None])
def test_a_damaged_file_is_refused(damage, tmp_path, monkeypatch):
    shutil.copytree(embedded.FOLDER, tmp_path / "mnist")
    path = tmp_path / "mnist" / "train-images-idx3-ubyte.gz"
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    monkeypatch.setattr(embedded, "FOLDER", path.parent)
    with pytest.raises(InputError, match=r"train-images.*Install the package again"):
        embedded.mnist.__wrapped__("test", CPU)


@pytest.mark.parametrize("angle", [0, 50, 100, 150, -33.3, 45, 720])
@pytest.mark.parametrize("compiled", [True, False])
def test_rotation_is_torchvisions(data, angle, compiled, monkeypatch):
    if not compiled:
        monkeypatch.setattr(kernels, "obstacle", lambda: "switched off")
    (task,) = rotated(data, [angle])
    for ours, plain in ((task.train, data.train), (task.test.applied(), data.test)):
        assert torch.equal(ours.take(ROWS), rotate(plain.take(ROWS), angle))


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_right_angle_is_rot90(data, turns):
    (task,) = rotated(data, [90 * turns])
    assert torch.equal(task.test.take(ROWS), data.test.take(ROWS).rot90(turns, (2, 3)))


def test_joint_epochs_draw_without_replacement_and_drop_the_last_batch():
    numbers = torch.arange(23)
    pool = Examples(numbers.to(torch.uint8)[:, None], numbers, (1,))
    batches = list(islice(joint_batches([pool[:10], pool[10:]], 5, np.random.default_rng(0)), 40))
    assert all(torch.equal((x[:, 0] * 255).round().long(), y) for x, y in batches)
    epochs = torch.stack([labels for _, labels in batches]).view(10, 20)
    assert all(len(epoch.unique()) == 20 for epoch in epochs)
    assert len(epochs.unique()) == 23
    assert len(epochs.unique(dim=0)) == 10
