"""A digest of a user's data files, since their path alone does not say what they hold."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from stability_gap.data.folders import TRAIN, list_images, survey
from stability_gap.errors import InputError

# Stored runs are found by their digest, so what follows describes release 0.2.0 for good.
_FILES_IN_0_2 = "*/*/**/[!.]*"
_ENDINGS_IN_0_2 = {
    *(".png", ".jpg", ".jpeg", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".tif", ".tiff", ".webp"),
}
_needs_background: dict[str, bool] = {}  # By digest, so that a sweep opens the images only once.


def fingerprint(path: Path) -> str | None:
    """Return the SHA-256 of a file, or of the names and contents of a folder's files.

    A folder of images that release 0.2.0 misread has another digest than it had there, so that a
    run on the misread images does not pass for a run on this folder.

    Args:
        path: An .npz file, or a folder with `train/CLASS/` and `test/CLASS/`.

    Returns:
        The digest in hexadecimal digits, or None if the data cannot be read.

    Example:
        is_same_data = fingerprint(Path("pets")) == run.record["data_sha256"]
    """
    try:
        if not path.is_dir():
            return _digest(path, [path])
        files = sorted(path.glob(_FILES_IN_0_2))
        if not any(part.name.lower() in TRAIN for part in path.iterdir()):  # Not of images.
            return _digest(path, files)
        try:
            return _digest_of_images(path, files)
        except InputError:
            return _digest(path, filter(Path.is_file, files), b"refused")
    except OSError:
        return None


def array_digest(arrays: Iterable[Any]) -> str:
    """Return the SHA-256 of the arrays' shapes and values."""
    digest = hashlib.sha256()
    for array in map(np.ascontiguousarray, arrays):
        digest.update(repr(array.shape).encode())
        digest.update(array.data)
    return digest.hexdigest()


def _digest_of_images(root: Path, files: list[Path]) -> str:
    """Keep the digest that release 0.2.0 gave a folder, unless that release misread the folder."""
    images = list_images(root).images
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
