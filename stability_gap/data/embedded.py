"""The MNIST database that ships inside the package."""

import gzip
import hashlib
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from stability_gap.data.examples import Examples, Task
from stability_gap.errors import InputError

FOLDER = Path(__file__).parent / "mnist"
VALIDATION_SIZE = 10_000
_MD5 = {  # Of the decompressed files.
    "train-images-idx3": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1": "27ae3e4e09519cfbb04c329615203637",
}


def _read(name: str, header: int) -> Tensor:
    path = FOLDER / f"{name}-ubyte.gz"
    try:
        content = gzip.decompress(path.read_bytes())
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path} ({error}). Install the package again.") from error
    if hashlib.md5(content, usedforsecurity=False).hexdigest() != _MD5[name]:
        raise InputError(f"{path} fails its checksum. Install the package again.")
    return torch.from_numpy(np.frombuffer(content, np.uint8, offset=header).copy())


def _examples(part: str) -> Examples:
    pixels = _read(f"{part}-images-idx3", 16).view(-1, 28 * 28)
    return Examples(pixels, _read(f"{part}-labels-idx1", 8).long(), (1, 28, 28))


@cache
def mnist(split: str, device: torch.device) -> Task:
    """MNIST as one task, evaluated on its test set or on held-out training images."""
    train = _examples("train").to(device)
    if split == "validation":
        return Task(train[:-VALIDATION_SIZE], train[-VALIDATION_SIZE:], classes=10)
    return Task(train, _examples("t10k").to(device), classes=10)
