"""Compiled AVX2 kernels. Ask `obstacle` before importing a module of this package."""

from functools import cache


@cache
def obstacle() -> str | None:
    """Why the kernels cannot run here, or None if they can."""
    try:
        from llvmlite import binding
        from numba import config
    except ImportError as error:
        return f"Numba is not available ({error})"
    if config.DISABLE_JIT:
        return "Numba's compiler is switched off"
    features = config.CPU_FEATURES
    if features is None:
        features = binding.get_host_cpu_features().flatten() if config.ENABLE_AVX else ""
    if not {"+avx2", "+fma"} <= set(features.split(",")):
        return "the CPU lacks AVX2"
    return None
