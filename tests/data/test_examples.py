import gzip
import shutil
from itertools import islice

import numpy as np
import pytest
import torch
from helpers import mnist
from torchvision.transforms.functional import rotate

from stability_gap.data import embedded
from stability_gap.data.examples import Examples, Task, as_inputs
from stability_gap.errors import InputError
from stability_gap.methods import Joint
from stability_gap.scenarios import evenly_rotated, permuted, rotated, split

ROWS = torch.arange(0, 10_000, 37)


@pytest.fixture
def data():
    return mnist()


def test_mnist_is_the_published_one(data):
    assert len(data.train) == 60_000
    counts = [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009]
    assert data.test.labels.bincount().tolist() == counts
    assert data.train.labels[:5].tolist() == [5, 0, 4, 1, 9]
    inputs = as_inputs(data.train.take(torch.arange(0, 60_000, 7)))
    assert (inputs.min(), inputs.max()) == (0, 1)
    assert inputs.mean() == pytest.approx(0.1307, abs=0.001)


def test_validation_images_are_held_out_of_training(data):
    held = mnist("validation")
    assert torch.equal(held.train.pixels, data.train.pixels[:50_000])
    assert torch.equal(held.test.pixels, data.train.pixels[50_000:])
    assert torch.equal(held.test.labels, data.train.labels[50_000:])


@pytest.mark.parametrize("damage", [lambda b: b[:100], lambda b: gzip.compress(b"other"), None])
def test_a_damaged_file_is_refused(damage, tmp_path, monkeypatch):
    shutil.copytree(embedded.FOLDER, tmp_path / "mnist")
    path = tmp_path / "mnist" / "train-images-idx3-ubyte.gz"
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    monkeypatch.setattr(embedded, "FOLDER", path.parent)
    with pytest.raises(InputError, match=r"train-images.*Install the package again"):
        embedded.embedded_mnist()


@pytest.mark.parametrize("angle", [0, 50, 100, 150, -33.3, 45, 720])
def test_rotation_is_torchvisions(data, angle):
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
    batches = [
        (b.inputs, b.labels)
        for b in islice(Joint().batches([pool[:10], pool[10:]], 5, np.random.default_rng(0)), 40)
    ]
    assert all(torch.equal((x[:, 0] * 255).round().long(), y) for x, y in batches)
    epochs = torch.stack([labels for _, labels in batches]).view(10, 20)
    assert all(len(epoch.unique()) == 20 for epoch in epochs)
    assert len(epochs.unique()) == 23
    assert len(epochs.unique(dim=0)) == 10


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32), (2, 9, 14)])
def test_rotation_is_torchvisions_at_any_angle_and_shape(shape):
    image = torch.arange(1.0, np.prod(shape) + 1).view(1, *shape)
    examples = Examples(image.flatten(1), torch.zeros(1), shape)
    angles = [*range(-360, 361, 15), *np.linspace(0, 150, 40).tolist()]
    for angle, task in zip(angles, rotated(Task(examples, examples, 2), angles), strict=True):
        assert torch.equal(task.train.take(torch.tensor([0])), rotate(image, angle)), angle


def test_any_number_of_rotations_share_one_copy_of_the_images(data):
    tasks, thesis = evenly_rotated(data, 40, 150), rotated(data, [0, 50, 100, 150])
    assert all(task.train.pixels is data.train.pixels for task in tasks)
    assert all(
        torch.equal(a.test.source, b.test.source) for a, b in zip(tasks[::13], thesis, strict=True)
    )


def test_a_permutation_moves_whole_pixels_alike_in_training_and_test():
    image = torch.arange(48, dtype=torch.uint8)[None]
    examples, row = Examples(image, torch.zeros(1), (3, 4, 4)), torch.tensor([0])
    tasks = permuted(Task(examples, examples, 2), 3, 0)
    images = [task.train.take(row).view(3, 16) for task in tasks]
    assert torch.equal(images[0].flatten(), image[0])
    assert len({tuple(moved[0].tolist()) for moved in images}) == 3
    for task, moved in zip(tasks, images, strict=True):
        assert sorted(moved[0].tolist()) == list(range(16))
        assert torch.equal(moved[2], moved[0] + 32)
        assert torch.equal(task.test.take(row).view(3, 16), moved)


def test_split_mnist(data):
    tasks = split(data, 5, "task", None)
    assert [len(task.train) for task in tasks] == [12665, 12089, 11263, 12183, 11800]
    assert tasks[1].test.labels.unique().tolist() == [2, 3]
    assert tasks[1].test.outputs.nonzero().flatten().tolist() == [2, 3]
    shuffled = [task.train.labels.unique().tolist() for task in split(data, 3, "class", 1)]
    assert sorted(np.concatenate(shuffled)) == list(range(10)) != list(np.concatenate(shuffled))
