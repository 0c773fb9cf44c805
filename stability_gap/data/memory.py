"""Refuse data that would not fit into the memory, before they are read."""

from pathlib import Path

from stability_gap.errors import InputError
from stability_gap.utils.machine import free_memory


def check_room(path: Path, size: int) -> None:
    """Raise `InputError` unless the memory holds `size` bytes twice, as loading needs."""
    if 2 * size > free_memory():
        raise InputError(f"{path} holds {size / 1e9:,.1f} GB of data, too much for the memory.")
