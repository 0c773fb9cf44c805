"""Compress the page's data. assets/unpack.js is the other half."""

import base64
import json
import zlib
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from stability_gap.errors import InputError
from stability_gap.runs.store import without_nan

MOST_VALUES = 30_000_000  # They take 120 MB of the browser's memory.
_LEVEL = 3  # Of zlib.


class Line(TypedDict):
    """Where a line is in a `LineStore`."""

    x: int  # An index into its `axes`.
    start: int  # The place of the first value.


class LineStore:
    """The values of all lines, as one array of float32. Lines share their x where it is equal."""

    def __init__(self) -> None:
        self.axes: list[list[float]] = []
        self._axis_index: dict[bytes, int] = {}
        self._values = bytearray()

    def add(self, x: NDArray[Any], y: NDArray[Any]) -> Line:
        start = len(self._values) // np.float32().itemsize
        if start + len(y) > MOST_VALUES:
            raise InputError(
                f"These runs have over {MOST_VALUES:,} values, too many for one page. "
                "Keep fewer with --where."
            )
        key = x.astype(float).tobytes()
        if key not in self._axis_index:
            self._axis_index[key] = len(self.axes)
            self.axes.append(x.tolist())
        with np.errstate(over="ignore"):  # A diverging loss can outgrow float32, and is not drawn.
            self._values += y.astype("<f4").tobytes()
        return {"x": self._axis_index[key], "start": start}

    def packed_values(self) -> str:
        return _pack(self._values)


def pack_json(content: dict[str, Any]) -> str:
    return _pack(json.dumps(without_nan(content), separators=(",", ":")).encode())


def _pack(data: bytes | bytearray) -> str:
    return base64.b64encode(zlib.compress(data, _LEVEL)).decode()
