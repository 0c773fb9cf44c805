"""The instructions that the kernels may use. Numba's variables can hold them to fewer."""

import os

from llvmlite import binding


def name() -> str:
    return os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()


def features() -> str:
    """Return the CPU's features as Numba will see them."""
    if "NUMBA_CPU_FEATURES" in os.environ:
        return os.environ["NUMBA_CPU_FEATURES"]
    return "" if name().lower() == "generic" else binding.get_host_cpu_features().flatten()


def has(*wanted: str) -> bool:
    both = features(), binding.get_host_cpu_features().flatten()
    return all(f"+{feature}" in listed.split(",") for feature in wanted for listed in both)
