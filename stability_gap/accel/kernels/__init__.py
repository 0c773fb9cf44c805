"""Compiled AVX2 kernels. Ask `obstacle` before calling one."""

import sys
from functools import cache


@cache
def obstacle() -> str | None:
    """Why the kernels cannot run here, or None if they can. The first call may compile them."""
    if sys.platform == "win32":
        return "the kernels are not built for Windows"
    try:
        from stability_gap.accel.kernels import library

        if not library.has_avx2():
            return "the CPU lacks AVX2"
        library.load()
    except ImportError as error:
        return f"Numba is not available ({error})"
    return None
