"""The checks of the arrays that any dataset returns."""

import numpy as np
import pytest
import torch

from stability_gap import InputError, RunWarning
from stability_gap.data.holdout import with_validation_set
from stability_gap.data.loading import make_domains

pytestmark = pytest.mark.filterwarnings("error::stability_gap.RunWarning")
LABELS = np.arange(12) % 2


def integers(limit, *shape):
    return np.random.default_rng(0).integers(limit, size=(12, *shape))


def task_of(images, labels=LABELS):
    return make_domains([(images, labels)] * 2, "mine.npz")[""]


@pytest.mark.parametrize(
    ("images", "doubt"),
    [
        (integers(200, 16), "vectors of integers, and are divided by 255"),
        (integers(256, 16).astype(np.uint8), "vectors of integers"),
        (integers(200, 16, 1), "vectors of integers"),
        (integers(2, 8, 8), "go up to only 1, but are divided by 255"),
        (integers(17, 8, 8), "go up to only 16"),
        (np.zeros((12, 8, 8)), "All training images are equal"),
        (integers(256, 8, 8, 2), "taken as 8 channels of 8 by 2"),
        (integers(256, 4, 4, 3), "taken as 4 channels of 4 by 3"),
    ],
)
def test_inputs_that_are_hardly_what_they_are_taken_for_are_named(images, doubt):
    with pytest.warns(RunWarning, match=f"^mine.npz: .*{doubt}"):
        assert len(task_of(images).train) == 12


@pytest.mark.parametrize(
    ("images", "shape"),
    [
        (integers(256, 8, 8), (1, 8, 8)),
        (integers(256, 8, 8, 3), (3, 8, 8)),
        (integers(256, 5, 8, 8), (5, 8, 8)),
        (integers(2, 8, 8).astype(bool), (1, 8, 8)),
    ],
)
def test_images_pass_without_a_word(images, shape):
    assert task_of(images).train.shape == shape


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_token_numbers_as_floats_stay_as_they_are(dtype):
    tokens = integers(200, 16)
    assert task_of(torch.tensor(tokens, dtype=dtype)).train.pixels.tolist() == tokens.tolist()


@pytest.mark.parametrize(
    ("images", "labels", "cause"),
    [
        (integers(256, 8, 8), LABELS + 1, "without a hole, but they are 1, 2"),
        (integers(50_000, 16), LABELS, "beyond 0 to 255"),
        ([[1.0], [1.0, 2.0]], [0, 1], "training images do not form one array"),
    ],
)
def test_a_refusal_names_the_file(images, labels, cause):
    with pytest.raises(InputError, match=f"^mine.npz: .*{cause}"):
        task_of(images, labels)


def test_validation_takes_a_sixth_of_each_class():
    task = with_validation_set(task_of(np.arange(12.0)[:, None], np.arange(12) // 6), tail=False)
    assert task.test.pixels.flatten().tolist() == [0, 6]
    assert len(task.train) == 10
