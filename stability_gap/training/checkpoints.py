"""The state of a run under way, as one file. Loading one runs no code from it."""

import io
import sys
import zipfile
from pathlib import Path
from typing import Any

import torch

from stability_gap.errors import InputError
from stability_gap.utils.files import write_atomically

FORMAT_VERSION = 1


def save(path: Path, state: dict[str, Any], stamp: str) -> None:
    """`stamp` stands for all that the state depends on and its path does not say."""
    content = io.BytesIO()
    torch.save({"format_version": FORMAT_VERSION, "stamp": stamp, "state": state}, content)
    content.seek(0)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(content):
        raise InputError(
            f"A checkpoint cannot hold {', '.join(unsafe)}. The state_dict() of the method and of "
            "the optimizer must give tensors, numbers, text, and lists or dicts of them."
        )
    write_atomically(path, content.getvalue())


def load(path: Path, stamp: str, device: torch.device) -> dict[str, Any] | None:
    """The state, or None if there is no usable one. An unusable file is set aside, not lost."""
    if not path.exists():
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch does not look at the checksums that it writes.
                raise ValueError("it fails its checksum")
        content = torch.load(path, _place(device), weights_only=True)
        if (version := content["format_version"]) <= FORMAT_VERSION:
            if content["stamp"] != stamp:
                raise ValueError("the data have changed since")
            return content["state"]
    except Exception as error:  # A damaged archive can raise anything.
        print(f"warning: cannot resume from {path} ({error}). Starting anew.", file=sys.stderr)
        path.replace(path.with_name(f"{path.name}.damaged"))
        return None
    raise InputError(f"{path} has format {version}. Upgrade stability-gap to resume from it.")


def _place(device: torch.device) -> Any:
    """What was on the CPU stays there, and what was on a GPU goes to this run's device."""
    return lambda storage, where: storage if where == "cpu" else storage.to(device=device)
