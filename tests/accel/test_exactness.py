"""The 8-bit network predicts as PyTorch does on images that are too rare for its audit to meet."""

import numpy as np
import pytest
import torch
from helpers import KERNELS_EXPECTED
from torch import nn

from stability_gap.data import embedded_mnist

if not KERNELS_EXPECTED:
    pytest.skip("the kernels need an x86 CPU with AVX2", allow_module_level=True)

from stability_gap.accel.kernels.images import Images, Picks
from stability_gap.accel.kernels.int8 import Network

COUNT = 3000
COLUMNS = np.arange(784) % 28
BACKGROUNDS = {
    "flat": 24,
    "too dark for a level": 6,
    "gradient": COLUMNS * 40 // 27,
    "stripes": COLUMNS % 2 * 24,
    "faint noise": np.random.default_rng(0).integers(8, size=(COUNT, 784)),
}


@pytest.fixture(scope="module")
def trained():
    """A model after 30 steps of Adam at 0.01, the same in 8 bits, and test images."""
    (images, labels), (test_images, _) = embedded_mnist()
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for rows in np.arange(30 * 128).reshape(30, 128):
        optimizer.zero_grad()
        logits = model(torch.tensor(images[rows]).flatten(1) / 255)
        nn.functional.cross_entropy(logits, torch.tensor(labels[rows]).long()).backward()
        optimizer.step()
    arrays = [parameter.numpy() for parameter in model.requires_grad_(False).parameters()]
    network = Network(arrays[::2], arrays[1::2])
    assert network.quantize()
    return model, network, test_images[:COUNT].reshape(COUNT, 784)


def with_background(model, plain, background):
    """The plain images and then the same on a background, with PyTorch's logits for them."""
    pixels = np.concatenate([plain, np.maximum(plain, BACKGROUNDS[background])]).astype(np.uint8)
    images = Images(pixels, np.zeros(len(pixels)), np.ones(10, bool))
    return images, model(torch.tensor(pixels) / 255).numpy()


@pytest.mark.parametrize("background", BACKGROUNDS)
def test_a_background_errs_about_as_much_per_estimated_error(trained, background):
    """One threshold serves all images, so the estimate must mean the same for each kind."""
    model, network, plain = trained
    images, expected = with_background(model, plain, background)
    logits, errors = network.logits(Picks([images], [np.arange(2 * COUNT)]))
    ratios = np.ptp(logits - expected, axis=1) / errors
    usual, unusual = np.quantile(ratios.reshape(2, COUNT), 0.99, axis=1)
    assert usual / 2 < unusual < usual * 2


@pytest.mark.parametrize("background", ["flat", "too dark for a level"])
def test_a_rare_background_changes_at_most_one_prediction_in_100_000(trained, background):
    """Each evaluation has one such image, from the tenth with the smallest margins."""
    model, network, plain = trained
    images, expected = with_background(model, plain, background)
    margins = np.diff(np.sort(expected[COUNT:])[:, -2:])[:, 0]
    hardest = COUNT + margins.argsort()[: COUNT // 10]
    rng, different, size = np.random.default_rng(0), 0, 2048
    for rare in hardest:
        rows = rng.integers(COUNT, size=size)
        rows[rng.integers(size)] = rare
        picks = Picks([images], [rows])
        classes, _ = network.verify(picks, *network.logits(picks))
        decided = classes >= 0  # The engine gives the others to PyTorch.
        different += np.count_nonzero(decided & (classes != expected[rows].argmax(1)))
    assert different <= len(hardest) * size / 100_000
