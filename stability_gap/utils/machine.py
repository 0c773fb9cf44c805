"""What this machine offers a process: cores and memory. Imports no torch."""

import platform
from contextlib import suppress
from pathlib import Path

import joblib
import psutil

from stability_gap.errors import InputError

_MEMBERSHIPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def cores() -> int:
    """Count the cores that this process may use, by its affinity and its container's quota."""
    return int(joblib.cpu_count())


def free_memory() -> int:
    """Return the bytes that this process can still take."""
    process = psutil.Process()
    used = process.memory_info()
    limits = [psutil.virtual_memory().available]
    limits += [limit - used.rss for limit in _cgroup_limits()]
    if hasattr(psutil, "RLIMIT_AS"):
        address_space = process.rlimit(psutil.RLIMIT_AS)[0]
        if address_space != psutil.RLIM_INFINITY:
            limits.append(address_space - used.vms)
    return max(0, min(limits))


def check_data_fit(path: Path, size: int) -> None:
    """Raise `InputError` unless the memory holds `size` bytes of data twice, as loading needs."""
    if 2 * size > free_memory():
        raise InputError(f"{path} holds {size / 1e9:,.1f} GB of data, too much for the memory.")


def _cgroup_limits() -> list[int]:
    """Return the memory limits of this process's control group, and of all that contain it."""
    files = [_CGROUPS / "memory.max", _CGROUPS / "memory" / "memory.limit_in_bytes"]
    with suppress(OSError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, place = line.split(":", 2)
            group = Path(place.lstrip("/"))
            for level in (group, *group.parents):
                if not controllers:  # Version 2.
                    files.append(_CGROUPS / level / "memory.max")
                elif "memory" in controllers.split(","):
                    files.append(_CGROUPS / "memory" / level / "memory.limit_in_bytes")
    limits = []
    for file in files:
        with suppress(OSError, ValueError):  # No such file, or "max".
            limits.append(int(file.read_text()))
    return limits


def cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
