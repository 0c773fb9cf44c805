"""The batch files of CIFAR-10 and CIFAR-100, which are pickles."""

import io
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from stability_gap.data.idx import md5
from stability_gap.data.memory import check_room
from stability_gap.errors import InputError

_SHAPE = (3, 32, 32)
_NUMPY_CORE = "numpy._core" if np.lib.NumpyVersion(np.__version__).major > 1 else "numpy.core"
_ALLOWED = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    (f"{_NUMPY_CORE}.multiarray", "_reconstruct"),
    (f"{_NUMPY_CORE}.multiarray", "scalar"),
    (f"{_NUMPY_CORE}.numeric", "_frombuffer"),
    ("_codecs", "encode"),
}


class _ArraysOnly(pickle.Unpickler):
    """Read a pickle's arrays, and run nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        installed = module.replace("numpy._core", "numpy.core").replace("numpy.core", _NUMPY_CORE)
        if (installed, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(installed, name)


def read_batch(path: Path, key: str, digest: str | None, advice: str) -> tuple[Any, Any]:
    """Read one batch, as images [examples, 3, 32, 32] and their labels.

    Args:
        path: The file.
        key: The name of the labels in it.
        digest: The MD5 that it must have, if any.
        advice: A sentence to end the refusal of its checksum with.
    """
    try:
        check_room(path, path.stat().st_size)
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if digest and md5(content) != digest:
        raise InputError(f"{path} fails its checksum: it is cut off, or other data. {advice}")
    try:
        raw = _ArraysOnly(io.BytesIO(content), encoding="latin1").load()
        batch = {k.decode() if isinstance(k, bytes) else k: value for k, value in raw.items()}
        images, labels = np.asarray(batch["data"]), np.asarray(batch[key])
    except Exception as error:  # A damaged pickle can raise anything.
        raise InputError(f"{path} is cut off, or no CIFAR batch ({error!r:.200}).") from error
    if images.shape[1:] not in (_SHAPE, (np.prod(_SHAPE),)) or images.dtype.kind not in "iuf":
        raise InputError(
            f"{path} holds {images.dtype} of shape {list(images.shape)}. CIFAR's images are rows "
            "of 3072 values: the red ones, then the green and the blue."
        )
    if labels.shape not in ((len(images),), (len(images), 1)) or labels.dtype.kind not in "biuf":
        raise InputError(
            f"{path} holds {len(images)} images, but as labels {labels.dtype} of shape "
            f"{list(labels.shape)}."
        )
    return images.reshape(-1, *_SHAPE), labels.ravel()
