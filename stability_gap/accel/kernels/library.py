"""Compile the kernels once, keep their machine code on disk, and call it through ctypes.

Importing Numba and reading its own cache takes over a second of every run; this takes a tenth.
"""

import ctypes
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np
from llvmlite import binding

from stability_gap.accel.kernels import cpu
from stability_gap.accel.kernels.shapes import LANES, VNNI
from stability_gap.utils.files import write_atomically

Array = np.ndarray[Any, Any]
_HERE = Path(__file__).parent
# These variables do not change the machine code. joblib sets the second.
_HARMLESS = ("NUMBA_CACHE_DIR", "NUMBA_NUM_THREADS")
_alive: list[object] = []  # The engine owns the code that the functions point to.
_SPARE = np.zeros(2, np.int64)
_SPARE_AT = _SPARE.ctypes.data


def has_avx2() -> bool:
    return cpu.has("avx2", "fma")


def target_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(cpu.name(), cpu.features(), 3, jit=True)


def cache_files() -> list[Path]:
    """Return where the code for these sources, compilers and CPU may lie, the best place first."""
    options = {k: v for k, v in os.environ.items() if k.startswith("NUMBA_") and k not in _HARMLESS}
    compilers = version("numba"), llvmlite.__version__, sorted(options.items())
    machine = sys.platform, cpu.name(), cpu.features(), LANES, VNNI
    digest = hashlib.sha256(repr((compilers, machine)).encode())
    for path in (_HERE / "shapes.py", _HERE / "records.py", *sorted(_HERE.glob("source/*.py"))):
        digest.update(path.read_bytes())
    folders = [_HERE / "__pycache__", Path(os.path.expanduser("~/.cache/stability-gap"))]
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        folders = [Path(chosen)]
    return [folder / f"kernels-{digest.hexdigest()[:20]}.bin" for folder in folders]


def _code(compile_all: Callable[[], bytes]) -> bytes:
    """Return the cached code. A damaged file or a full disk costs a compilation, not the run."""
    files = cache_files()
    for path in files:
        with suppress(OSError):
            stored = path.read_bytes()
            if hashlib.sha256(stored[32:]).digest() == stored[:32]:
                return stored[32:]
    code = compile_all()
    for path in files:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, hashlib.sha256(code).digest() + code)
            break
    return code


def _compile() -> bytes:
    """Compile in another process, since LLVM aborts the one in which it meets an error."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "kernels")
        done = subprocess.run(
            [sys.executable, "-m", f"{__package__}.source.build", str(out)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            last_words = done.stderr.strip().rpartition("\n")[2][:200]
            raise RuntimeError(f"compiling them ended with status {done.returncode}: {last_words}")
        return out.read_bytes()


def load() -> dict[str, Any]:
    """Return each kernel by its name. A failure is remembered, since compiling takes long."""
    if isinstance(kernels := _load_once(), Exception):
        raise kernels
    return kernels


@cache
def _load_once() -> dict[str, Any] | Exception:
    try:
        return _link(_code(_compile))
    except Exception as error:
        return error


def _link(code: bytes) -> dict[str, Any]:
    header, _, machine_code = code.partition(b"\n")
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(machine_code))
    engine.finalize_object()
    _alive.append((engine, machine_code))
    return {
        name: ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_ssize_t] * (2 + count))(
            engine.get_function_address(name)
        )
        for name, count in json.loads(header).items()
    }


def address(array: Array) -> int:
    return array.ctypes.data


def call(name: str, *arguments: int | Array) -> None:
    """Call a kernel. Arrays go by their address. Other threads run meanwhile."""
    # Numba's functions take places for a result and an error first, and return 0 or, for None, -2.
    given = [a if isinstance(a, int) else address(a) for a in arguments]
    if load()[name](_SPARE_AT, _SPARE_AT, *given) not in (0, -2):
        raise RuntimeError(f"the kernel {name} failed")


def aligned(count: int, kind: Any = np.float32) -> Array:
    """Return uninitialised memory that starts on a cache line."""
    size = count * np.dtype(kind).itemsize
    memory = np.empty(size + 64, np.uint8)
    return memory[-address(memory) % 64 :][:size].view(kind)
