"""The batch files of CIFAR-10 and CIFAR-100, which are pickles."""

import io
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stability_gap.data.idx import md5
from stability_gap.errors import InputError
from stability_gap.utils.machine import check_data_fit

_SHAPE = (3, 32, 32)


class _Dtype:
    """Stands in for a pickled `np.dtype`, whose own `__setstate__` crashes on a damaged state."""

    def __init__(self, code: str, *flags: object) -> None:
        self.code = code
        self.byte_order = "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]


@dataclass
class _Array:
    """Stands in for a pickled array or scalar."""

    content: Any = None
    dtype: Any = None
    shape: tuple[int, ...] = ()
    order: Any = "C"
    axes: tuple[int, ...] | None = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _version, self.shape, self.dtype, is_fortran, self.content = state
        self.order = "F" if is_fortran else "C"

    def to_numpy(self) -> Any:
        content = self.content  # Python 2, which wrote the published files, had bytes as `str`.
        content = content.encode("latin1") if isinstance(content, str) else content
        dtype = np.dtype(self.dtype.code).newbyteorder(self.dtype.byte_order)
        values = np.frombuffer(content, dtype).copy()
        if self.axes is not None:
            return values.reshape(self.shape).transpose(self.axes)
        return values.reshape(self.shape, order=self.order)


class _ArraysOnly(pickle.Unpickler):
    """Read a pickle's arrays, and run nothing that it names."""

    def find_class(self, module: str, name: str) -> Any:
        match module.partition(".")[0], name:
            case "numpy", "dtype":
                return _Dtype
            case "numpy", "ndarray" | "_frombuffer":
                return _Array
            case "numpy", "_reconstruct":
                return lambda *placeholders: _Array()
            case "numpy", "scalar":
                return lambda dtype, content: _Array(content, dtype)
            case "_codecs", "encode":
                return lambda text, encoding: text.encode("latin1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def _to_numpy(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return np.asarray([item.to_numpy() if isinstance(item, _Array) else item for item in value])
    return value.to_numpy() if isinstance(value, _Array) else np.asarray(value)


def read_batch(path: Path, key: str, digest: str | None, advice: str) -> tuple[Any, Any]:
    """Read one batch, as images [examples, 3, 32, 32] and their labels.

    Args:
        path: The file.
        key: The name of the labels in it.
        digest: The MD5 that it must have, if any.
        advice: A sentence to end the refusal of its checksum with.
    """
    try:
        check_data_fit(path, path.stat().st_size)
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if digest and md5(content) != digest:
        raise InputError(f"{path} fails its checksum: it is cut off, or other data. {advice}")
    try:
        raw = _ArraysOnly(io.BytesIO(content), encoding="latin1").load()
        batch = {k.decode() if isinstance(k, bytes) else k: value for k, value in raw.items()}
        images = _to_numpy(batch["data"])
        labels = _to_numpy(batch[key])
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
