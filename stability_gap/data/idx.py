"""The IDX files of MNIST and its look-alikes."""

import gzip
import hashlib
import io
import math
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stability_gap.errors import InputError
from stability_gap.utils.machine import check_data_fit

Pairs = tuple[tuple[Any, Any], tuple[Any, Any]]  # Images and labels, for training and for tests.
NAMES = tuple(
    f"{part}-{kind}-ubyte" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")
)


def md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def read_idx(path: Path, digests: Collection[str], advice: str) -> NDArray[np.uint8]:
    """Read an IDX file of images or labels, as its name says, packed with gzip or not.

    Args:
        path: The file.
        digests: If there are any, the file as it is, or unpacked, must have one of them as its MD5.
        advice: A sentence to end each refusal with.
    """
    axes = 3 if "images" in path.name else 1
    try:
        check_data_fit(path, path.stat().st_size)
        stored = path.read_bytes()
        file = io.BytesIO(stored)
        unpacked = gzip.GzipFile(fileobj=file) if stored.startswith(b"\x1f\x8b") else file
        header = unpacked.read(4 + 4 * axes)
        if len(header) < 4 + 4 * axes or header[:4] != bytes([0, 0, 8, axes]):
            raise InputError(f"{path} does not hold the IDX data that its name promises. {advice}")
        shape = np.frombuffer(header, ">u4", offset=4).tolist()
        size = math.prod(shape)
        check_data_fit(path, size)
        values = unpacked.read(size + 1)  # No further, since a small file can unpack to any size.
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path} ({error}). {advice}") from error
    if not size or len(values) != size:
        raise InputError(f"{path} is cut off, empty, or longer than its header says. {advice}")
    if digests and md5(stored) not in digests and md5(header + values) not in digests:
        raise InputError(f"{path} fails its checksum: it is damaged, or other data. {advice}")
    return np.frombuffer(values, np.uint8).reshape(shape).copy()
