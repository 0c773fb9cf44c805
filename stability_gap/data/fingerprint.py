"""A digest of a user's data files, since their path alone does not say what they hold."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from stability_gap.config.schema import DataConfig, Settings
from stability_gap.config.targets import instantiate
from stability_gap.data.folders import list_images, walk
from stability_gap.data.pictures import survey
from stability_gap.data.published import lacks_checksums
from stability_gap.errors import InputError

# Stored runs are found by their digest, so what follows describes release 0.2.0 for good.
_FILES_IN_0_2 = "*/*/**/[!.]*"
_ENDINGS_IN_0_2 = {
    *(".png", ".jpg", ".jpeg", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".tif", ".tiff", ".webp"),
}
_needs_background: dict[str, bool] = {}  # By digest, so that a sweep opens the images only once.


def anchored(data: DataConfig, base: Path) -> DataConfig:
    """Start a built-in dataset's relative paths at `base`."""

    def anchor(path: Any) -> str:
        return str(base / Path(str(path)).expanduser())

    if not data.is_builtin:
        return data
    arguments = dict(data.arguments)
    for key, value in data.arguments.items():
        if key in ("path", "root") and value is not None:
            arguments[key] = anchor(value)
        elif key == "files" and isinstance(value, list):
            arguments[key] = list(map(anchor, value))
        elif key == "datasets" and isinstance(value, list):
            arguments[key] = [
                anchor(name) if str(name).endswith(".npz") else name for name in value
            ]
    return replace(data, arguments=arguments)


def data_digest(settings: Settings) -> str | None:
    """Return the SHA-256 of built-in data that no checksum vouches for, if they can be read."""
    data = settings.data
    arguments = data.arguments
    if not data.is_builtin:
        return None
    if "path" in arguments:
        has_layout = bool(arguments.get("layout") or arguments.get("label_column"))
        return fingerprint(Path(arguments["path"]), has_layout or settings.scenario.by_domain)
    if isinstance(arguments.get("files"), list):
        digests = [fingerprint(Path(file)) for file in arguments["files"]]
        return None if None in digests else hashlib.sha256(repr(digests).encode()).hexdigest()
    if not lacks_checksums(data):
        return None
    try:
        arrays = instantiate(replace(data, arguments=arguments | {"download": False}))
    except InputError:
        return None
    return array_digest(_arrays_in(arrays))


def _arrays_in(nested: Any) -> list[Any]:
    if isinstance(nested, np.ndarray):
        return [nested]
    parts = nested.values() if isinstance(nested, dict) else nested
    return [array for part in parts for array in _arrays_in(part)]


def fingerprint(path: Path, all_files: bool = False) -> str | None:
    """Return the SHA-256 of a file, or of the names and contents of a folder's files.

    A folder of images that release 0.2.0 misread has another digest than it had there, so that a
    run on the misread images does not pass for a run on this folder.

    Args:
        path: A file, or a folder of images.
        all_files: Whether the folder is read in another way than as `train/CLASS/`.

    Returns:
        The digest in hexadecimal digits, or None if the data cannot be read.

    Example:
        is_same_data = fingerprint(Path("pets")) == run.record["data_sha256"]
    """
    try:
        if not path.is_dir():
            return _digest(path, [path])
        with suppress(InputError):
            if not all_files and (listing := list_images(path)).is_plain:
                return _digest_of_images(path, [entry.path for entry in listing.entries])
        return _digest(path, filter(Path.is_file, walk(path)), b"all files")
    except OSError:
        return None


def short_hash(content: bytes) -> int:
    """Return the first 64 bits of the SHA-256."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def array_digest(arrays: Iterable[Any]) -> str:
    """Return the SHA-256 of the arrays' shapes and values."""
    digest = hashlib.sha256()
    for array in map(np.ascontiguousarray, arrays):
        digest.update(repr(array.shape).encode())
        digest.update(array.data)
    return digest.hexdigest()


def _digest_of_images(root: Path, images: list[Path]) -> str:
    """Keep the digest that release 0.2.0 gave a folder, unless that release misread the folder."""
    files = sorted(root.glob(_FILES_IN_0_2))
    if _same_files_as_in_0_2(root, files, images):
        try:
            digest = _digest(root, files)
        except OSError:
            survey(images)  # Raises InputError if the unreadable file is one of the images.
            raise
        if digest not in _needs_background:
            _needs_background[digest] = survey(images).background is not None
        if not _needs_background[digest]:
            return digest
    return _digest(root, images, b"revision 1")


def _same_files_as_in_0_2(root: Path, files: list[Path], images: list[Path]) -> bool:
    """Return whether release 0.2.0 took exactly `images` from among `files`."""
    depth = len(root.parts)
    parts = {image.parts[depth] for image in images}
    taken = {
        file
        for file in files
        if file.parts[depth] in parts
        and not file.parts[depth + 1].startswith((".", "__MACOSX"))
        and file.suffix.lower() in _ENDINGS_IN_0_2
    }
    return taken == set(images)


def _digest(root: Path, files: Iterable[Path], prefix: bytes = b"") -> str:
    digest = hashlib.sha256(prefix)
    for file in files:
        if file.exists() and not file.is_file():  # A folder, or a pipe, which has no end.
            continue
        digest.update(file.relative_to(root).as_posix().encode(errors="replace"))
        with file.open("rb") as content:
            digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()
