"""What this machine offers a process: cores and memory. Imports no torch."""

import platform
from contextlib import suppress
from pathlib import Path

import joblib
import psutil

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def cores() -> int:
    """Cores that this process may use, by its affinity and its container's quota."""
    return int(joblib.cpu_count())


def free_memory() -> int:
    """Bytes that this process can still take."""
    process = psutil.Process()
    used = process.memory_info()
    limits = [psutil.virtual_memory().available]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()) - used.rss)
    if hasattr(psutil, "RLIMIT_AS"):
        address_space = process.rlimit(psutil.RLIMIT_AS)[0]
        if address_space != psutil.RLIM_INFINITY:
            limits.append(address_space - used.vms)
    return max(0, min(limits))


def cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
